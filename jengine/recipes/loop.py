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
from jengine.recipes.monitoring.profiler import Profiler
from jengine.recipes.objectives import Objective
from jengine.recipes.output.checkpoints import RunCheckpoints
from jengine.recipes.output.folder import RunFolder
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
    feed: DataLoader
    folder: RunFolder
    checkpoints: RunCheckpoints
    hooks: Hooks
    track: Callable[[Mapping[str, Any]], None]
    steps: int
    skipped: int  # In a row, up to now.

    def run(self, state: TrainState) -> TrainState:
        done, profiler = self.checkpoints.newest, Profiler(self.config.log.profile, self.folder.path / "profile")
        initial = None if done else self._evaluate(state, 0)
        with StopSignals() as signals:
            with contextlib.ExitStack() as stack:
                for last_act in (self.checkpoints.wait, self.feed.report, profiler.close):
                    stack.callback(last_act)
                samples = stack.enter_context(contextlib.closing(self.feed.batches(done + 1, self.steps)))
                batches = _Batches(samples, self.objective)
                hidden = None if self.group.first else True
                bar = stack.enter_context(tqdm(total=self.steps, initial=done, unit="step", disable=hidden))
                for step in range(done + 1, self.steps + 1):
                    profiler.before(step)
                    with jax.profiler.StepTraceAnnotation("step", step_num=step):
                        state, info = self._step(state, step, batches)
                    _report(info, self.steps, bar)
                    loss = self._evaluate(state, step) if self._evaluates(step) else None
                    info = dataclasses.replace(info, eval_loss=loss, initial_eval_loss=initial if step == 1 else None)
                    if self._record(state, info, signals, last=batches.error is not None):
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
        state, call = self.objective.backward(state, batches.take())
        state, result = self.engine.optim_step(state)
        waited = batches.advance()  # While the device works.
        result, mesh = jax.device_get(result), self.engine.mesh
        seconds, flops = time.perf_counter() - start, self.engine.model.architecture.flops(result.info.data)
        used = usage.speed(flops / seconds, mesh, self.config.log.peak_tflops) | usage.memory(mesh.local_devices)
        return state, TrainStepInfo.of(step, result, call.statistics, seconds, data_wait_share=waited / seconds, **used)

    def _record(self, state: TrainState, info: TrainStepInfo, signals: StopSignals, *, last: bool) -> bool:
        """Log the step, call the hooks, and save if it is time. Returns whether to stop, on which all agree."""
        # Arrays are for hooks: one count for each expert of each layer would be most of the file.
        figures = {name: value for name, value in info.as_dict().items() if not isinstance(value, list)}
        self.folder.log(figures)
        self.track(figures)
        self.skipped = self.skipped + 1 if info.skipped else 0
        # Not while steps are skipped, lest copies of spoilt weights push out the good ones.
        due = not info.skipped and (
            _multiple(info.step, self.config.checkpoint.every) or self.checkpoints.is_best(info)
        )
        limit = self.config.train.max_skipped_steps
        failed = limit is not None and self.skipped >= min(limit, self.steps)
        due |= info.step == self.steps and not failed

        def poll() -> list[bool]:
            self.checkpoints.check()
            return [bool(signals.received), self.checkpoints.overdue() and not info.skipped]

        try:
            self.group.together(lambda: self.hooks(info))
        except Exception:
            if due:
                self._save(state, info)
            raise
        if failed:
            raise JengineError(
                f"stopped at step {info.step}, after {self.skipped} skipped step(s) in a row "
                f"(train.max_skipped_steps): {info.skip_reason.name}: {_SKIP_CAUSES[info.skip_reason]}"
            )
        signalled, overdue = map(any, zip(*self.group.gather(poll), strict=True))
        if due or overdue or signalled or last:
            self._save(state, info)
        return signalled or last

    def _save(self, state: TrainState, info: TrainStepInfo) -> None:
        self.checkpoints.save(self.engine, state, info, self.skipped, self.group.together(self.hooks.state))

    def _evaluates(self, step: int) -> bool:
        saves = self.config.checkpoint
        every = self.config.train.eval_every or (saves.every if saves.keep_best else None)
        return step == self.steps or _multiple(step, every)

    def _evaluate(self, state: TrainState, step: int) -> float | None:
        sums = [self.objective.score(state, self.objective.prepare(call)) for call in self.feed.held_out()]
        if not sums:
            return None
        loss = sum(float(loss_sum) for loss_sum, _ in sums) / sum(float(weight_sum) for _, weight_sum in sums)
        logger.info("held-out loss after %d steps: %.4f", step, loss)
        return loss


class _Batches:
    """One batch ahead. A broken row is kept back, so that the step before it can be saved."""

    def __init__(self, samples: Iterator[list[Sample]], objective: Objective) -> None:
        self._samples, self._objective = samples, objective
        self._next: Any = None
        self._start, self._waited = time.perf_counter(), 0.0
        self.error: DatumError | None = None
        self.advance()

    def advance(self) -> float:
        """Returns the seconds spent waiting for the samples."""
        start, waited = time.perf_counter(), 0.0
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
        logger.info(
            "waiting for data took %.1f%% of the time", 100 * self._waited / (time.perf_counter() - self._start)
        )


def _multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _report(info: TrainStepInfo, steps: int, bar: tqdm) -> None:
    figures = f"loss {info.loss:.4f}, grad norm {info.grad_norm:.3f}, {info.tokens_per_second:,.0f} tokens/s"
    figures += "" if info.mfu is None else f", MFU {info.mfu:.1%}"
    bar.set_postfix_str(figures, refresh=False)
    bar.update()
    if bar.disable:  # No terminal.
        logger.info("step %d/%d: %s", info.step, steps, figures)
    if info.skipped:
        logger.warning("step %d was skipped: %s", info.step, info.skip_reason.name)
