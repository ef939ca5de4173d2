"""Finish saves in the background, one at a time.

Each holds a copy of the state in host memory, and all processes must finish them in one order.
"""

import concurrent.futures.thread
import logging
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)
Saving = concurrent.futures.Future[None]
_THREAD = "jengine-save"


def start(finish: Callable[[], None]) -> Saving:
    """Call `wait` first."""
    pool = concurrent.futures.ThreadPoolExecutor(1, _THREAD)
    saving = pool.submit(finish)
    pool.shutdown(wait=False)
    return saving


def wait() -> None:
    for thread in threading.enumerate():
        if thread.name.startswith(_THREAD) and thread is not threading.current_thread():
            thread.join()


def log_failure(saving: Saving) -> None:
    if error := saving.exception():
        logger.error("a save failed: %s", error)


# Orbax needs thread pools, which close before `atexit` runs. These hooks run earlier, the last one first.
getattr(threading, "_register_atexit", lambda _: None)(wait)
