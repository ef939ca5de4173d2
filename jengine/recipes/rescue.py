"""Save the last step, whatever error ends the training loop."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.errors import JengineError
from jengine.parallel.group import Group
from jengine.recipes.hooks import Hooks
from jengine.recipes.output.checkpoints import RunCheckpoints
from jengine.recipes.output.folder import RunFolder
from jengine.recipes.progress import Progress
from jengine.recipes.watchdog import Watchdog

logger = logging.getLogger(__name__)
# A process may be in a long step or compilation. One that waits in a device collective never answers.
PATIENCE_SECONDS = 300


@dataclasses.dataclass
class Rescue:
    """If its block raises, it saves `progress` and lets the error go on. Its own failures are only warnings."""

    engine: Engine
    group: Group
    folder: RunFolder
    checkpoints: RunCheckpoints
    hooks: Hooks
    track: Callable[[Mapping[str, Any]], None]
    watchdog: Watchdog
    progress: Progress | None = None

    def __enter__(self) -> "Rescue":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return
        with (
            self.watchdog.untimed(),
            _only_warning("the last step was not saved"),
            self.group.after_failure(error, PATIENCE_SECONDS) as group,
        ):
            try:
                self._save(group)
            finally:
                self.checkpoints.wait()
            if self.checkpoints.newest and not self.checkpoints.broken:
                logger.info("the same command resumes after step %d", self.checkpoints.newest)

    def _save(self, group: Group) -> None:
        progress = self.progress
        # The error may have reached the processes at different points.
        steps, wanted, usable, hooks_called, logged, owed = zip(*group.gather(self._standing), strict=True)
        if progress is None or not all(wanted):
            return
        if len(set(steps)) > 1 or not all(usable):
            raise JengineError("the error came while the weights were being updated")
        progress.logged, progress.owes_evaluation = logged[0], owed[0]
        if group.first and not progress.logged:
            with contextlib.suppress(JengineError):  # The checkpoint then keeps the line.
                self.folder.on_first_alone().log(progress.line())
                progress.logged = True
            self.track(progress.line())
        if not any(hooks_called):
            with _only_warning("a hook failed"):
                progress.call_hooks(self.hooks, self.engine)
        user_state = {}
        with _only_warning("the hooks' state is not saved"):
            user_state = self.hooks.state()
        progress.state = _without_donated(progress.state)
        self.checkpoints.save(self.engine, progress, user_state)

    def _standing(self) -> list[int]:
        progress = self.progress
        if progress is None:
            return [0] * 6
        wanted = progress.sound and not progress.saved and not self.checkpoints.broken
        state = progress.state
        usable = not any(x.is_deleted() for x in jax.tree.leaves((state.step, state.params, state.opt_state)))
        return [progress.info.step, wanted, usable, progress.hooks_called, progress.logged, progress.owes_evaluation]


def _without_donated(state: TrainState) -> TrainState:
    """A later `forward_backward` may have taken the accumulator. It was empty, so a checkpoint holds none of it."""
    totals = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state.accumulator.totals)
    return dataclasses.replace(state, accumulator=dataclasses.replace(state.accumulator, totals=totals))


@contextlib.contextmanager
def _only_warning(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("%s: %s", what, str(error) or type(error).__name__)
