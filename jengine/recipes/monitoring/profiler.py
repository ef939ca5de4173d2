"""Trace chosen steps."""

import logging
from collections.abc import Collection
from pathlib import Path

import jax

logger = logging.getLogger(__name__)


class Profiler:
    """Consecutive steps share a trace. If the profiler fails, the run goes on with a warning."""

    def __init__(self, steps: Collection[int], folder: Path) -> None:
        self._steps = frozenset(steps)
        self._folder = folder
        self._tracing = False

    def before(self, step: int) -> None:
        """Call it with the device idle."""
        if step not in self._steps:
            self.close()
        elif not self._tracing:
            try:
                jax.profiler.start_trace(self._folder / f"step-{step}")
                self._tracing = True
            except RuntimeError as error:
                logger.warning("step %d is not profiled: %s", step, error)

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            try:
                jax.profiler.stop_trace()
                logger.info("wrote a profile to %s", self._folder)
            except (RuntimeError, OSError) as error:
                logger.warning("the profile was not written: %s", error)
