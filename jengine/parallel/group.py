"""Messages between the processes of a mesh, over the coordinator's key-value store.

They pass from host to host: a device collective in a prefetch thread could deadlock against the step.
"""

import dataclasses
import itertools
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import serialization
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jengine import errors
from jengine.private_jax import coordinator

Result = TypeVar("Result")
# Long enough for a model's download. A process that dies is noticed much sooner, by JAX's heartbeats.
_PATIENCE_MS = 4 * 3600 * 1000


@dataclasses.dataclass
class _Channel:
    """One Group's keys in the store, on one lane."""

    prefix: str
    rounds: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    last_published: str | None = None

    def next_key(self) -> str:
        return f"{self.prefix}/{next(self.rounds)}"


@dataclasses.dataclass(frozen=True)
class Group:
    """Every member makes the same calls in the same order. Messages are dicts, lists, numbers, text and arrays."""

    members: tuple[int, ...]
    own: int
    lane: str | None = None
    _channels: dict[str, _Channel] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, mesh: Mesh) -> "Group":
        if jax.process_count() == 1:
            return cls((0,), 0)
        return cls(tuple(sorted({device.process_index for device in mesh.devices.flat})), jax.process_index())

    @property
    def alone(self) -> bool:
        return len(self.members) == 1

    @property
    def first(self) -> bool:
        return self.own == self.members[0]

    def on_lane(self, lane: str) -> "Group":
        """The same members, for calls that keep their order among themselves but not with the others."""
        return dataclasses.replace(self, lane=lane)

    def share_of(self, items: list[Result]) -> list[Result]:
        """This process's part of a list that all hold."""
        return items[self.members.index(self.own) :: len(self.members)]

    def gather(self, function: Callable[[], Any]) -> list[Any]:
        """What `function` returns on each member. If it raises on one, all raise."""
        if self.alone:
            return [function()]
        try:
            message, failure = {"value": function()}, None
        except Exception as error:
            message, failure = (
                {"error": type(error).__name__, "text": str(error).encode(errors="backslashreplace").decode()},
                error,
            )
        messages = self._all_gather(message)
        if failure is not None and not isinstance(failure, errors.JengineError):
            raise failure
        for member, message in zip(self.members, messages, strict=True):
            if "error" in message:
                raise _rebuild(member, message) from failure
        return [message["value"] for message in messages]

    def together(self, function: Callable[[], Result]) -> Result:
        """What `function` returns here. If it raises on one member, all raise."""
        kept: list[Result] = []
        self.gather(lambda: kept.append(function()))
        return kept[0]

    def on_first(self, function: Callable[[], Result]) -> Result:
        """Run `function` on the first member only. All get its result or its error."""
        return self.gather(function if self.first else lambda: None)[0]

    def exchange(self, outgoing: Mapping[int, Any], senders: Iterable[int]) -> list[Any]:
        """Send each member its message, and take one from each of `senders`."""
        prefix = self._channel.next_key()
        for receiver, message in outgoing.items():
            _put(f"{prefix}/{self.own}-{receiver}", message)
        return [_get(f"{prefix}/{sender}-{self.own}", delete=True) for sender in senders]

    def _all_gather(self, message: Any) -> list[Any]:
        """Through the first member, so that the store's work grows with the members and not with their square."""
        first, others = self.members[0], self.members[1:]
        received = self.exchange({}, others) if self.first else self.exchange({first: message}, ())
        channel = self._channel
        key = channel.next_key()
        if not self.first:
            return _get(key, delete=False)
        # Every member has sent a new message, so it has read the last list.
        if channel.last_published is not None:
            coordinator().key_value_delete(channel.last_published)
        _put(key, [message, *received])
        channel.last_published = key
        return [message, *received]

    @property
    def _channel(self) -> _Channel:
        """The main thread and one other may talk at once, since the order of their calls differs between processes."""
        main = threading.current_thread() is threading.main_thread()
        lane = f"jengine/{zlib.crc32(repr(self.members).encode())}/{self.lane or ('main' if main else 'other')}"
        if lane not in self._channels:
            # The store numbers each member's Groups as they first talk, which all do in the same order.
            number = coordinator().key_value_increment(f"{lane}/groups/{self.own}", 1)
            self._channels[lane] = _Channel(f"{lane}/{number}")
        return self._channels[lane]


def place(tree: Any, shardings: Any) -> Any:
    """Put host arrays on the mesh. Each process reads only the parts that its own devices hold."""
    if jax.process_count() == 1:
        return jax.device_put(tree, shardings)

    def put(sharding: NamedSharding, x: Any) -> jax.Array:
        # `device_put` would compare the processes' arrays in a device collective.
        x = np.asarray(x)
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(lambda sharding, part: jax.tree.map(lambda x: put(sharding, x), part), shardings, tree)


def to_host(x: jax.Array) -> np.ndarray:
    """A copy, read through a throwaway handle, because an array keeps its host copy for as long as it lives.

    Where other processes hold a part of it, they must all call this.
    """
    if not x.is_fully_addressable:
        x = jax.device_put(x, NamedSharding(x.sharding.mesh, PartitionSpec()))  # type: ignore[attr-defined]
    shards = [shard.data for shard in x.addressable_shards]
    return np.array(jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards))


def _rebuild(member: int, message: Mapping[str, str]) -> Exception:
    kinds = {x.__name__: x for kind in errors.JengineError.__subclasses__() for x in (kind, *kind.__subclasses__())}
    if message["error"] in kinds:
        return kinds[message["error"]](f"process {member}: {message['text']}")
    return errors.JengineError(f"process {member} failed with {message['error']}: {message['text']}")


def _put(key: str, message: Any) -> None:
    coordinator().key_value_set_bytes(key, serialization.msgpack_serialize(message))


def _get(key: str, *, delete: bool) -> Any:
    content = coordinator().blocking_key_value_get_bytes(key, _PATIENCE_MS)
    if delete:
        coordinator().key_value_delete(key)
    return serialization.msgpack_restore(content)
