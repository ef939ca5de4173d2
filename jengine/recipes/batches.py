"""Prepare each step's batch while the device works on the one before."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from jengine.batching.shared import SharedDatums
from jengine.recipes.evaluation import Scorer
from jengine.recipes.objectives import Samples

logger = logging.getLogger(__name__)


class Batches:
    """An error is held back until `check`, so that the step that is running can finish and be saved."""

    def __init__(self, samples: Iterator[Samples], objective: Scorer) -> None:
        self._samples = samples
        self._objective = objective
        self._next: Any = None
        self._error: Exception | None = None
        self.start_clock()
        self.advance()

    def start_clock(self) -> None:
        self._start = time.perf_counter()
        self._waited = 0.0

    def advance(self) -> float:
        """Prepare the next batch. Returns the seconds spent waiting for its samples."""
        before = self._waited
        try:
            samples = self._timed(next, self._samples, None)
            if isinstance(samples, SharedDatums):
                samples = dataclasses.replace(samples, read=functools.partial(self._timed, samples.read))
            self._next = None if samples is None else self._objective.prepare(samples)
        except Exception as error:
            self._error = error
        return self._waited - before

    def _timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        self._waited += time.perf_counter() - start
        return result

    def take(self) -> Any:
        self.check()
        return self._next

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def report(self) -> None:
        if seconds := time.perf_counter() - self._start:
            logger.info("waiting for data took %.1f%% of the time", 100 * self._waited / seconds)
