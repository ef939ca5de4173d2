"""Prepare data on background threads, in order."""

import collections
import itertools
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
# Chat templates hold the GIL, so more threads would only slow the training loop.
_THREADS, _AHEAD = 2, 4
# Pillow and NumPy release the GIL. Pixels are large, so fewer batches of them are kept ready.
_IMAGE_THREADS, _IMAGES_AHEAD = 16, 2


def prefetch(
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int = _AHEAD
) -> Generator[Future[Result], None, None]:
    """A future for each item. An error stays in its own future, so the results before it can still be used."""
    pool = ThreadPoolExecutor(_THREADS, "jengine-data")
    try:
        futures = (pool.submit(function, item) for item in items)
        waiting = collections.deque(itertools.islice(futures, ahead))
        while waiting:
            waiting.extend(itertools.islice(futures, 1))
            yield waiting.popleft()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_threads(function: Callable[[Item], Result], items: list[Item], *, images: bool) -> list[Result]:
    """For items that are needed at once."""
    with ThreadPoolExecutor(_image_threads() if images else _THREADS, "jengine-data") as pool:
        return list(pool.map(function, items))


def prefetch_batches(
    function: Callable[[Item], Result], batches: Iterable[list[Item]], *, images: bool
) -> Generator[Future[list[Result]], None, None]:
    """A future for each batch. With `images`, a batch's items are also processed in parallel."""
    if not images:
        yield from prefetch(lambda batch: list(map(function, batch)), batches)
        return
    pool = ThreadPoolExecutor(_image_threads(), "jengine-images")
    try:
        yield from prefetch(lambda batch: list(pool.map(function, batch)), batches, _IMAGES_AHEAD)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _image_threads() -> int:
    return min(os.cpu_count() or 1, _IMAGE_THREADS)
