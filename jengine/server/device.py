"""Carry commands from the server's event loop to the Worker, on the main thread of every process."""

import asyncio
import concurrent.futures
import contextlib
import logging
import queue
import traceback
from collections.abc import Callable
from typing import Any

from jengine.errors import JengineError, memory_advice
from jengine.server.worker import Later, Worker

logger = logging.getLogger(__name__)
_IDLE, _STOP = "idle", "stop"
_IDLE_SECONDS = 0.5  # The other processes hear from the first this often, and tell it of their signals.
_READERS = 4
_Command = tuple[str, dict[str, Any], concurrent.futures.Future[Any]]


class Device:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._readers = concurrent.futures.ThreadPoolExecutor(_READERS, "jengine-read")
        self.signalled = False  # On any process.

    def send(self, method: str, **arguments: Any) -> concurrent.futures.Future[Any]:
        """Commands run in the order in which they are sent."""
        self._commands.put((method, arguments, outcome := concurrent.futures.Future[Any]()))
        return outcome

    async def call(self, method: str, **arguments: Any) -> Any:
        result = await asyncio.wrap_future(self.send(method, **arguments))
        return await asyncio.wrap_future(self._readers.submit(result.read)) if isinstance(result, Later) else result

    def close(self) -> None:
        self.send(_STOP)

    def run(self, signalled: Callable[[], bool]) -> None:
        """Until the first process calls `close`."""
        while self._run_next(signalled):
            pass

    def _run_next(self, signalled: Callable[[], bool]) -> bool:
        group = self._worker.group
        method, arguments, outcome = _IDLE, dict[str, Any](), concurrent.futures.Future[Any]()
        if group.first:
            with contextlib.suppress(queue.Empty):
                method, arguments, outcome = self._commands.get(timeout=_IDLE_SECONDS)
        # The command itself joins in the merge, which runs on the first process.
        method, arguments, self.signalled = group.gather(signalled, lambda flags: [method, arguments, any(flags)])
        if method in (_IDLE, _STOP):
            return method == _IDLE
        outcome.set_running_or_notify_cancel()
        try:
            outcome.set_result(getattr(self._worker, method)(**arguments))
        except JengineError as error:
            outcome.set_exception(error.with_traceback(None))
        except Exception as error:
            if not group.alone:  # The others may not have met it, and would wait in a collective.
                raise
            logger.error("%s failed: %s", method, traceback.format_exc())
            advice = memory_advice(error)
            outcome.set_exception(MemoryError(advice) if advice else error.with_traceback(None))
        return True
