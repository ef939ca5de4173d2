"""One training client's requests, in the order of their `seq_id`."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from jengine.server.futures import Futures
from jengine.server.records import Run
from jengine.server.refusal import Refusal
from jengine.server.turns import Lane

logger = logging.getLogger(__name__)
MAX_WAITING, MAX_WAITING_BYTES = 1024, 2**28
# A request that never reached the queue has used up its number all the same. The SDK sends them in order.
GAP_SECONDS = 10
# It must send its command to the Device before it first waits, or a later request would overtake it.
Work = Callable[[], Awaitable[bytes | dict[str, Any]]]


class _Waiting(NamedTuple):
    turn: asyncio.Future[None]
    task: asyncio.Task[Any]
    size: int
    needs_disk: bool


class Trainer(Lane):
    """Number 0 is the request that creates the model."""

    def __init__(self, run: Run, futures: Futures) -> None:
        self.run, self._futures = run, futures
        self.closing = False  # It takes no more requests, and is unloaded when those that it has are done.
        self._waiting: dict[int, _Waiting] = {}
        self._unfinished = self._next = 0
        self._since = time.monotonic()  # When a request last started, or came to an empty queue.

    @property
    def idle(self) -> bool:
        return not self._unfinished

    def submit(self, seq_id: int, work: Work, size: int, *, needs_disk: bool) -> None:
        if seq_id < self._next:
            raise Refusal(f"seq_id {seq_id} has been run or passed over, and no result of it is held")
        waiting_bytes = sum(x.size for x in self._waiting.values())
        is_full = len(self._waiting) >= MAX_WAITING or waiting_bytes + size > MAX_WAITING_BYTES
        if is_full and seq_id != self._next:
            raise Refusal(f"this model has {MAX_WAITING} requests or {MAX_WAITING_BYTES >> 20} MiB waiting", 429)
        if not self._waiting:
            self._since = time.monotonic()
        turn = asyncio.get_running_loop().create_future()
        self._unfinished += 1
        task = self._futures.start(request_id(self.run.id, seq_id), self._in_turn(turn, work))
        self._waiting[seq_id] = _Waiting(turn, task, size, needs_disk)

    def abandon(self, reason: str) -> None:
        """Fail the requests that have not started."""
        self.closing = True
        while self._waiting:
            self._waiting.popitem()[1].turn.set_exception(Refusal(reason))

    def wants_turn(self) -> bool:
        return self._next in self._waiting or (bool(self._waiting) and time.monotonic() - self._since > GAP_SECONDS)

    def needs_disk(self) -> bool:
        return self._waiting[min(self._waiting)].needs_disk

    def take_turn(self) -> asyncio.Future:
        if (seq_id := min(self._waiting)) != self._next:
            logger.warning("%s: seq_id %d did not come, so %d runs next", self.run.id, self._next, seq_id)
        turn, task, *_ = self._waiting.pop(seq_id)
        self._next, self._since = seq_id + 1, time.monotonic()
        turn.set_result(None)
        return task

    async def _in_turn(self, turn: asyncio.Future[None], work: Work) -> bytes | dict[str, Any]:
        try:
            await turn
            return await work()
        finally:
            self._unfinished -= 1


def request_id(model_id: str, seq_id: int) -> str:
    return f"{model_id}/{seq_id}"
