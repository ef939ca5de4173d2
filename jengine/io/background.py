"""Finish saves in the background, one at a time.

Each holds a copy of the state in host memory, and all processes must finish them in one order.
"""

import concurrent.futures.thread
import logging
import os
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)
Saving = concurrent.futures.Future[None]
_latest: list[Saving] = []


def start(finish: Callable[[], None]) -> Saving:
    """Call `wait` first."""
    thread = concurrent.futures.ThreadPoolExecutor(1, "jengine-save")
    _latest[:] = [thread.submit(finish)]
    thread.shutdown(wait=False)
    return _latest[0]


def wait() -> None:
    concurrent.futures.wait(_latest)


def log_failure(saving: Saving) -> None:
    if error := saving.exception():
        logger.error("a save failed: %s", error)


os.register_at_fork(after_in_child=_latest.clear)
# Orbax needs thread pools, which close before `atexit` runs. These hooks run earlier, the last one first.
getattr(threading, "_register_atexit", lambda _: None)(wait)
