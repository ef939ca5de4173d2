"""The requests that a client collects later, by `retrieve_future`."""

import asyncio
import functools
import json
from collections.abc import Coroutine
from typing import Any, NamedTuple

import cachetools

from jengine.errors import JengineError
from jengine.server import wire
from jengine.server.refusal import describe

UNREAD_SECONDS = 600
READ_SECONDS = 120  # An answer may be lost on its way, and the SDK then asks again within 75 seconds.
KEPT_BYTES = 2**29  # Of each of the two kinds.
_OVERHEAD_BYTES = 512  # Of an entry, beside its content.


class Result(NamedTuple):
    content: bytes
    media_type: str = "application/json"


def _cache(seconds: float) -> cachetools.TTLCache:
    return cachetools.TTLCache(KEPT_BYTES, seconds, getsizeof=lambda result: len(result.content) + _OVERHEAD_BYTES)


class Futures:
    def __init__(self) -> None:
        self._open: dict[str, asyncio.Task[Any]] = {}
        self._unread, self._read = _cache(UNREAD_SECONDS), _cache(READ_SECONDS)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._open or request_id in self._unread or request_id in self._read

    def start(self, request_id: str, work: Coroutine[Any, Any, bytes | dict[str, Any]]) -> asyncio.Task[Any]:
        """`work` gives a protobuf message, or a dict for JSON. A task that is cancelled leaves no result."""
        self._open[request_id] = task = asyncio.create_task(work)
        task.add_done_callback(functools.partial(self._settle, request_id))
        return task

    def cancel(self, request_id: str) -> None:
        if request_id in self._open:
            self._open[request_id].cancel()

    async def wait(self, request_id: str, seconds: float) -> Result | None:
        if request_id in self._open:
            await asyncio.wait([self._open[request_id]], timeout=seconds)
        if result := self._unread.pop(request_id, None):
            self._read[request_id] = result
        return self._read.get(request_id)

    def expire(self) -> None:
        self._unread.expire()
        self._read.expire()

    def _settle(self, request_id: str, task: asyncio.Task[Any]) -> None:
        del self._open[request_id]
        if task.cancelled():
            return
        if (error := task.exception()) is None:
            found = task.result()
        else:
            found = {"error": describe(error), "category": "user" if isinstance(error, JengineError) else "server"}
        is_protobuf = isinstance(found, bytes)
        self._unread[request_id] = Result(found, wire.MEDIA_TYPE) if is_protobuf else Result(json.dumps(found).encode())
