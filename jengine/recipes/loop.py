"""The training loop, the same for every model."""

import contextlib
import dataclasses
import logging
import math
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
from tqdm import tqdm

from jengine.engine.engine import Engine
from jengine.engine.results import OptimStepResult
from jengine.engine.state import TrainState
from jengine.errors import JengineError
from jengine.optim.skip import SkipReason
from jengine.parallel.group import Group
from jengine.recipes.batches import Batches
from jengine.recipes.config.schema import Config
from jengine.recipes.evaluation import Figures, describe, evaluate, main_figure
from jengine.recipes.hooks import Hooks
from jengine.recipes.loader import DataLoader
from jengine.recipes.monitoring import usage
from jengine.recipes.monitoring.compile_timer import CompileTimer
from jengine.recipes.monitoring.generations import Generations
from jengine.recipes.monitoring.profiler import Profiler
from jengine.recipes.objectives import Objective
from jengine.recipes.output.checkpoints import RunCheckpoints
from jengine.recipes.output.folder import RunFolder
from jengine.recipes.precompile import Precompiler
from jengine.recipes.progress import Progress
from jengine.recipes.rescue import Rescue
from jengine.recipes.rl.grpo import Grpo
from jengine.recipes.signals import StopSignals, stop_for
from jengine.recipes.step_info import TrainStepInfo, held_out_cost
from jengine.recipes.watchdog import Watchdog

logger = logging.getLogger(__name__)
_SKIP_CAUSES = {
    SkipReason.NON_FINITE: "the gradient or the update is not finite; try a lower optimizer.learning_rate",
    SkipReason.GRAD_NORM: "the gradient's norm is above optimizer.skip_grad_norm",
    SkipReason.ZERO_WEIGHT: "no token has a weight",
}
_BROKEN_FROM_THE_START = "the loss is not finite before any update; check the weights that the run starts from"


@dataclasses.dataclass
class Loop:
    config: Config
    engine: Engine
    objective: Objective | Grpo
    group: Group
    loader: DataLoader
    folder: RunFolder
    checkpoints: RunCheckpoints
    hooks: Hooks
    precompiler: Precompiler
    generations: Generations | None
    track: Callable[[Mapping[str, Any]], None]
    steps: int
    skipped_in_a_row: int
    watchdog: Watchdog

    def run(self, state: TrainState) -> TrainState:
        """Train from the newest checkpoint's step to the last. Whatever stops it sooner, the last step is saved."""
        done = self.checkpoints.newest
        with contextlib.closing(self.loader.batches(done + 1, self.steps)) as samples:
            self.watchdog.move_on(f"reading the data of step {done + 1}")
            batches = Batches(samples, self.objective)
            self.precompiler.start_forward_backward(self.group.together(batches.take))
            initial = {} if done else self._evaluate(state, 0) or {}
            if self.checkpoints.unfinished is not None:
                self._finish_saved_step(state, self.checkpoints.unfinished)
            self.precompiler.wait()
            return self._train(state, done, batches, initial)

    def _train(self, state: TrainState, done: int, batches: Batches, initial: Figures) -> TrainState:
        profiler = Profiler(self.config.log.profile, self.folder.path / "profile")
        rescue = Rescue(self.engine, self.group, self.folder, self.checkpoints, self.hooks, self.track, self.watchdog)
        with StopSignals() as signals:
            with rescue, contextlib.ExitStack() as stack:
                stack.callback(self.loader.report)
                stack.callback(profiler.close)
                hidden = None if self.group.first else True  # With None, tqdm shows the bar only on a terminal.
                bar = stack.enter_context(tqdm(total=self.steps, initial=done, unit="step", disable=hidden))
                batches.start_clock()
                for step in range(done + 1, self.steps + 1):
                    self.watchdog.move_on(f"step {step}")
                    profiler.before(step)
                    with jax.profiler.StepTraceAnnotation("step", step_num=step):
                        state, info = self._step(state, step, batches)
                    rescue.progress = progress = self._progress(state, info.evaluated(initial if step == 1 else {}))
                    _report(info, self.steps, bar)
                    if self._finish_step(progress, batches, signals):
                        break
                batches.report()
                self._wait_for_save()
            if received := self.group.gather(lambda: signals.received, max):
                name = signal.Signals(received).name
                logger.warning("stopped by %s; the same command resumes after step %d", name, self.checkpoints.newest)
                stop_for(received)
        return state

    def _step(self, state: TrainState, step: int, batches: Batches) -> tuple[TrainState, TrainStepInfo]:
        start = time.perf_counter()
        with CompileTimer(f"step {step}") as compiling:
            state, result, statistics = self._update(state, step, batches.take(), compiling)
        self.watchdog.move_on(f"reading the data of step {step + 1}")
        waited = batches.advance()  # The host prepares the next batch while the device works.
        self.watchdog.move_on(f"step {step}")
        result = jax.device_get(result)
        seconds = time.perf_counter() - start - compiling.seconds

        mesh = self.engine.mesh
        flops = self.engine.model.architecture.flops(result.info.data)
        used = usage.speed(flops / seconds, mesh, self.config.log.peak_tflops) | usage.memory(mesh.local_devices)
        return state, TrainStepInfo.of(step, result, statistics, seconds, data_wait_share=waited / seconds, **used)

    def _update(
        self, state: TrainState, step: int, prepared: Any, compiling: CompileTimer
    ) -> tuple[TrainState, OptimStepResult, dict[str, Any]]:
        if isinstance(self.objective, Grpo):
            return self.objective.step(state, prepared, step)
        state, call = self.objective.backward(state, prepared)
        if compiling.seconds:
            # Otherwise the device would work while optim_step compiles, and that work would not be timed.
            jax.block_until_ready(state)
        return *self.engine.optim_step(state), call.statistics

    def _progress(self, state: TrainState, info: TrainStepInfo) -> Progress:
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if info.skipped else 0
        progress = Progress(state, info, self.skipped_in_a_row, owes_evaluation=self._evaluates(info.step))
        if self._gives_up():
            # Batches without weight say nothing against the weights. Other causes may mean that they are spoilt.
            has_updates = info.step - self.skipped_in_a_row > self.checkpoints.newest
            progress.sound = info.skip_reason is SkipReason.ZERO_WEIGHT and has_updates and info.step < self.steps
        return progress

    def _finish_step(self, progress: Progress, batches: Batches, signals: StopSignals) -> bool:
        """Evaluate, log, call the hooks, and save if it is time. Returns whether to stop, on which all agree."""
        step = progress.info.step
        self._log_rollouts(step)
        if progress.owes_evaluation:
            if step == self.steps and progress.sound:  # The evaluation may take long, and a kill leaves no time.
                self._save(progress)
                self._wait_for_save()
            figures = self._evaluate(progress.state, step, lambda: bool(signals.received))
            if figures is not None:
                progress.info = progress.info.evaluated(figures)
                progress.owes_evaluation = False
        self.watchdog.move_on(f"the metrics of step {step}")
        unlogged = self._log(progress)
        self.watchdog.move_on(f"the hooks of step {step}")
        # Not inside a gather: a process whose hook failed would wait there for others that are still in theirs.
        with self.watchdog.allowing(self.config.train.hook_minutes):
            progress.call_hooks(self.hooks, self.engine)

        def standing() -> list[bool]:
            batches.check()
            if unlogged is not None:
                raise unlogged
            return [self.checkpoints.failed(), bool(signals.received), self.checkpoints.overdue()]

        # The step's one exchange. The loader's sizes for a later batch travel with it.
        save_failed, stop, overdue = self.group.gather(standing, lambda x: list(map(any, zip(*x, strict=True))))
        if self._gives_up():
            raise self._skipped_too_many(progress.info)
        if save_failed:
            self._wait_for_save()  # It raises the save's error, on every process.
        # After a skipped step the weights may be spoilt, and their copies would push out the last good checkpoint.
        if stop or step == self.steps or (not progress.info.skipped and (overdue or self._save_is_due(progress.info))):
            self._save(progress)
            progress.saved = True
        return stop

    def _log(self, progress: Progress) -> JengineError | None:
        """The first process writes the line. An error is returned, to be raised where the others hear of it."""
        try:
            if self.group.first:
                self.folder.on_first_alone().log(progress.line())
        except JengineError as error:
            return error
        progress.logged = True
        self.track(progress.line())
        return None

    def _finish_saved_step(self, state: TrainState, line: dict[str, Any]) -> None:
        """The run ended before this step's evaluation, or before its line was written."""
        step = line["step"]
        self.folder.rewind(step - 1)
        try:
            if self._evaluates(step):
                line = line | (self._evaluate(state, step) or {})
        finally:
            if self.group.first:
                self.folder.on_first_alone().log(line)
        self.track(line)
        with self.watchdog.untimed():
            self.checkpoints.finish(held_out_cost(line))

    def _gives_up(self) -> bool:
        limit = self.config.train.max_skipped_steps
        return limit is not None and self.skipped_in_a_row >= min(limit, self.steps)

    def _skipped_too_many(self, info: TrainStepInfo) -> JengineError:
        cause = _SKIP_CAUSES[info.skip_reason]
        if info.skip_reason is SkipReason.ZERO_WEIGHT and info.statistics.get("truncated_share"):
            cause = "every completion was cut off, and rl.mask_truncated leaves those out; raise rl.max_tokens"
            cause += " or rl.max_turns" if self.config.rl.environment else ""
        if self.skipped_in_a_row == info.step and not math.isfinite(info.loss):
            cause = _BROKEN_FROM_THE_START
        return JengineError(
            f"stopped at step {info.step}, after {self.skipped_in_a_row} skipped step(s) in a row "
            f"(train.max_skipped_steps): {info.skip_reason.name}: {cause}"
        )

    def _save_is_due(self, info: TrainStepInfo) -> bool:
        is_best = self.checkpoints.is_best(held_out_cost(info.evaluation))
        return is_best or _is_multiple(info.step, self.config.checkpoint.every)

    def _save(self, progress: Progress) -> None:
        self.watchdog.move_on(f"the save of step {progress.info.step}")
        user_state = self.group.together(self.hooks.state)
        with self.watchdog.untimed():
            self.checkpoints.save(self.engine, progress, user_state)

    def _wait_for_save(self) -> None:
        self.watchdog.move_on("the last save")
        with self.watchdog.untimed():
            self.checkpoints.wait()

    def _evaluates(self, step: int) -> bool:
        every = self.config.train.eval_every
        if every is None and self.config.checkpoint.keep_best:
            every = self.config.checkpoint.every
        return self.loader.held_out is not None and (step == self.steps or _is_multiple(step, every))

    def _evaluate(self, state: TrainState, step: int, stop: Callable[[], bool] = lambda: False) -> Figures | None:
        """The held-out figures under their names in the metrics, or None without held-out data or after `stop`."""

        def before_batch() -> bool:
            self.watchdog.move_on(f"the evaluation after step {step}")
            return stop()

        if (held_out := self.loader.held_out) is None:
            return None
        self.watchdog.move_on(f"the evaluation after step {step}")
        scores = evaluate(self.objective, state, held_out, before_batch)
        if scores is None:
            return None
        logger.info("held-out %s after %d steps: %s", main_figure(scores.pooled), step, describe(scores.pooled))
        if len(scores.files) > 1:
            for name, figures in scores.files.items():
                logger.info("  %s: %s", name, describe(figures))
        if self.generations is not None:
            with self.watchdog.allowing(self.config.train.hook_minutes):
                self.folder.log_samples(self.generations(self.engine, state, step))
        self._log_rollouts(step)
        return scores.as_metrics("eval_" if step else "initial_eval_")

    def _log_rollouts(self, step: int) -> None:
        if isinstance(self.objective, Grpo) and (lines := self.objective.take_samples(step)):
            self.folder.log_samples(lines)


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _report(info: TrainStepInfo, steps: int, bar: tqdm) -> None:
    figures = f"loss {info.loss:.4f}, grad norm {info.grad_norm:.3f}, {info.tokens_per_second:,.0f} tokens/s"
    if "reward" in info.statistics:
        figures = f"reward {info.statistics['reward']:.4f}, {figures}"
    if info.mfu is not None:
        figures += f", MFU {info.mfu:.1%}"
    bar.set_postfix_str(figures, refresh=False)
    bar.update()
    if bar.disable:
        logger.info("step %d/%d: %s", info.step, steps, figures)
    if info.skipped:
        logger.warning("step %d was skipped: %s", info.step, info.skip_reason.name)
