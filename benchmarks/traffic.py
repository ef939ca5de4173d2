"""Count what a process sends to the coordinator's key-value store, and what it gets from it."""

import collections
import functools
import threading
from typing import Any

from jax._src import distributed  # noqa: TID251  At the source, so that no caller is missed.


class Traffic:
    """Stands in for JAX's client of the store. Install it after the devices are up, which need the real one."""

    def __init__(self) -> None:
        self.counts = collections.Counter[str]()
        self._lock = threading.Lock()
        self._client = distributed.global_state.client
        distributed.global_state.client = self  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, name)

    def _call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            self.counts.update(calls=1, writes=name.startswith("key_value_set"), sent=_size(arguments))
        result = getattr(self._client, name)(*arguments, **keywords)
        with self._lock:
            self.counts.update(received=_size(result))
        return result


def _size(x: Any) -> int:
    """Of the keys and the values, before gRPC compresses them."""
    if isinstance(x, list | tuple):
        return sum(map(_size, x))
    return len(x) if isinstance(x, str | bytes) else 0
