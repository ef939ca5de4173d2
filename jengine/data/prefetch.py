"""Work ahead of the device, and keep the order."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
# A tokenizer releases the interpreter's lock and a template does not, so more threads would only hold up the step.
_THREADS, _AHEAD = 2, 4


def prefetch(function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Future[Result], None, None]:
    """A future for each item. An error stays in its own future, so it spoils none of the results before it."""
    pool = ThreadPoolExecutor(_THREADS, "jengine-data")
    try:
        futures = (pool.submit(function, item) for item in items)
        waiting = collections.deque(itertools.islice(futures, _AHEAD))
        while waiting:
            waiting.extend(itertools.islice(futures, 1))
            yield waiting.popleft()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
