"""Trace chosen steps."""

import contextlib
import logging
from collections.abc import Collection

import jax

from jengine.errors import CheckpointError
from jengine.io.folders import hand_over, local_side
from jengine.io.locations import Location

logger = logging.getLogger(__name__)


class Profiler:
    """Consecutive steps share a trace. If the profiler fails, the run goes on with a warning."""

    def __init__(self, steps: Collection[int], folder: Location) -> None:
        self._steps = frozenset(steps)
        self._folder = folder
        self._tracing = False
        self._ending = contextlib.ExitStack()

    def before(self, step: int) -> None:
        """Call it with the device idle."""
        if step not in self._steps:
            self.close()
        elif not self._tracing:
            try:
                with contextlib.ExitStack() as stack:
                    local = stack.enter_context(local_side(self._folder))
                    jax.profiler.start_trace(local / f"step-{step}")
                    stack.callback(hand_over, local, self._folder)
                    self._ending = stack.pop_all()
                self._tracing = True
            except (RuntimeError, OSError) as error:
                logger.warning("step %d is not profiled: %s", step, error)

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            try:
                with self._ending:
                    jax.profiler.stop_trace()
                logger.info("wrote a profile to %s", self._folder)
            except (RuntimeError, OSError, CheckpointError) as error:
                logger.warning("the profile was not written: %s", error)
