"""The training loop, the same for every model."""

import contextlib
import dataclasses
import logging
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from tqdm import tqdm

from jengine.data.samples import Sample
from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.errors import DatumError, JengineError
from jengine.optim.skip import SkipReason
from jengine.parallel.group import Group
from jengine.recipes.config.schema import Config
from jengine.recipes.hooks import Hooks
from jengine.recipes.loader import DataLoader
from jengine.recipes.monitoring import usage
from jengine.recipes.monitoring.compile_timer import CompileTimer
from jengine.recipes.monitoring.profiler import Profiler
from jengine.recipes.objectives import Objective
from jengine.recipes.output.checkpoints import RunCheckpoints
from jengine.recipes.output.folder import RunFolder
from jengine.recipes.precompile import Precompiler
from jengine.recipes.signals import StopSignals, stop_for
from jengine.recipes.step_info import TrainStepInfo

logger = logging.getLogger(__name__)
_SKIP_CAUSES = {
    SkipReason.NON_FINITE: "the gradient or the update is not finite; try a lower optimizer.learning_rate",
    SkipReason.GRAD_NORM: "the gradient's norm is above optimizer.skip_grad_norm",
    SkipReason.ZERO_WEIGHT: "no token has a weight",
}


@dataclasses.dataclass
class Loop:
    config: Config
    engine: Engine
    objective: Objective
    group: Group
    loader: DataLoader
    folder: RunFolder
    checkpoints: RunCheckpoints
    hooks: Hooks
    precompiler: Precompiler
    track: Callable[[Mapping[str, Any]], None]
    steps: int
    skipped_in_a_row: int

    def run(self, state: TrainState) -> TrainState:
        """Train from the newest checkpoint's step to the last, or until a signal or a broken row stops the run."""
        done = self.checkpoints.newest
        with contextlib.closing(self.loader.batches(done + 1, self.steps)) as samples:
            batches = _Batches(samples, self.objective)
            self.precompiler.start_forward_backward(batches.take())
            initial_loss = None if done else self._evaluate(state, 0)
            self.precompiler.wait()
            return self._train(state, done, batches, initial_loss)

    def _train(self, state: TrainState, done: int, batches: "_Batches", initial_loss: float | None) -> TrainState:
        profiler = Profiler(self.config.log.profile, self.folder.path / "profile")
        with StopSignals() as signals:
            with contextlib.ExitStack() as stack:
                stack.callback(self.checkpoints.wait)
                stack.callback(self.loader.report)
                stack.callback(profiler.close)
                hidden = None if self.group.first else True  # With None, tqdm shows the bar only on a terminal.
                bar = stack.enter_context(tqdm(total=self.steps, initial=done, unit="step", disable=hidden))
                for step in range(done + 1, self.steps + 1):
                    profiler.before(step)
                    with jax.profiler.StepTraceAnnotation("step", step_num=step):
                        state, info = self._step(state, step, batches)
                    _report(info, self.steps, bar)
                    if step == 1:
                        info = dataclasses.replace(info, initial_eval_loss=initial_loss)
                    if self._evaluates(step):
                        info = dataclasses.replace(info, eval_loss=self._evaluate(state, step))
                    self._log(info)
                    if self._finish_step(state, info, signals, out_of_data=batches.error is not None):
                        break
                batches.report()
            if received := max(self.group.gather(lambda: signals.received)):
                name = signal.Signals(received).name
                logger.warning("stopped by %s; the same command resumes after step %d", name, self.checkpoints.newest)
                stop_for(received)
        batches.check()
        return state

    def _step(self, state: TrainState, step: int, batches: "_Batches") -> tuple[TrainState, TrainStepInfo]:
        start = time.perf_counter()
        with CompileTimer(f"step {step}") as compiling:
            state, call = self.objective.backward(state, batches.take())
            if compiling.seconds:
                # Otherwise the device would work while optim_step compiles, and that work would not be timed.
                jax.block_until_ready(state)
            state, result = self.engine.optim_step(state)
        waited = batches.advance()  # The host prepares the next batch while the device works.
        result = jax.device_get(result)
        seconds = time.perf_counter() - start - compiling.seconds

        mesh = self.engine.mesh
        flops = self.engine.model.architecture.flops(result.info.data)
        used = usage.speed(flops / seconds, mesh, self.config.log.peak_tflops) | usage.memory(mesh.local_devices)
        return state, TrainStepInfo.of(step, result, call.statistics, seconds, data_wait_share=waited / seconds, **used)

    def _log(self, info: TrainStepInfo) -> None:
        # Only hooks get the arrays. A count for each expert of each layer would be most of the file.
        figures = {name: value for name, value in info.as_dict().items() if not isinstance(value, list)}
        self.folder.log(figures)
        self.track(figures)

    def _finish_step(self, state: TrainState, info: TrainStepInfo, signals: StopSignals, *, out_of_data: bool) -> bool:
        """Call the hooks, and save if it is time. Returns whether to stop, on which all processes agree."""
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if info.skipped else 0
        limit = self.config.train.max_skipped_steps
        gives_up = limit is not None and self.skipped_in_a_row >= min(limit, self.steps)
        due = self._save_is_due(info) and not gives_up

        def call_hooks_and_poll() -> list[bool]:
            self.hooks(info)
            return [self.checkpoints.failed(), bool(signals.received), self.checkpoints.overdue()]

        try:
            answers = self.group.gather(call_hooks_and_poll)
        except Exception:
            if due:
                self._save(state, info)
            raise
        if gives_up:
            raise JengineError(
                f"stopped at step {info.step}, after {self.skipped_in_a_row} skipped step(s) in a row "
                f"(train.max_skipped_steps): {info.skip_reason.name}: {_SKIP_CAUSES[info.skip_reason]}"
            )
        save_failed, signalled, overdue = map(any, zip(*answers, strict=True))
        if save_failed:
            self.checkpoints.wait()  # It raises the save's error, on every process.
        stop = signalled or out_of_data
        if due or stop or (overdue and not info.skipped):
            self._save(state, info)
        return stop

    def _save_is_due(self, info: TrainStepInfo) -> bool:
        if info.step == self.steps:
            return True
        if info.skipped:  # The weights may be spoilt, and their copies would push out the last good checkpoint.
            return False
        return _is_multiple(info.step, self.config.checkpoint.every) or self.checkpoints.is_best(info)

    def _save(self, state: TrainState, info: TrainStepInfo) -> None:
        self.checkpoints.save(self.engine, state, info, self.skipped_in_a_row, self.group.together(self.hooks.state))

    def _evaluates(self, step: int) -> bool:
        every = self.config.train.eval_every
        if every is None and self.config.checkpoint.keep_best:
            every = self.config.checkpoint.every
        return step == self.steps or _is_multiple(step, every)

    def _evaluate(self, state: TrainState, step: int) -> float | None:
        with CompileTimer("the held-out loss"):
            sums = [self.objective.score(state, self.objective.prepare(call)) for call in self.loader.held_out()]
        if not sums:
            return None
        loss = sum(float(loss_sum) for loss_sum, _ in sums) / sum(float(weight_sum) for _, weight_sum in sums)
        logger.info("held-out loss after %d steps: %.4f", step, loss)
        return loss


class _Batches:
    """Prepares one batch ahead. A broken row's error is held back, so that the step before it can be saved."""

    def __init__(self, samples: Iterator[list[Sample]], objective: Objective) -> None:
        self._samples = samples
        self._objective = objective
        self._next: Any = None
        self._start = time.perf_counter()
        self._waited = 0.0
        self.error: DatumError | None = None
        self.advance()

    def advance(self) -> float:
        """Prepare the next batch. Returns the seconds spent waiting for its samples."""
        start = time.perf_counter()
        waited = 0.0
        try:
            samples = next(self._samples, None)
            waited = time.perf_counter() - start
            self._next = None if samples is None else self._objective.prepare(samples)
        except DatumError as error:
            self.error = error
        self._waited += waited
        return waited

    def take(self) -> Any:
        self.check()
        return self._next

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def report(self) -> None:
        share = self._waited / (time.perf_counter() - self._start)
        logger.info("waiting for data took %.1f%% of the time", 100 * share)


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _report(info: TrainStepInfo, steps: int, bar: tqdm) -> None:
    figures = f"loss {info.loss:.4f}, grad norm {info.grad_norm:.3f}, {info.tokens_per_second:,.0f} tokens/s"
    if info.mfu is not None:
        figures += f", MFU {info.mfu:.1%}"
    bar.set_postfix_str(figures, refresh=False)
    bar.update()
    if bar.disable:
        logger.info("step %d/%d: %s", info.step, steps, figures)
    if info.skipped:
        logger.warning("step %d was skipped: %s", info.step, info.skip_reason.name)
