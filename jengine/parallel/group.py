"""Messages between the processes of a mesh, over the coordinator's key-value store.

They pass from host to host: a device collective in a prefetch thread could deadlock against the step.
"""

import contextlib
import dataclasses
import itertools
import random
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from flax import serialization
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jengine import errors
from jengine.private_jax import coordinator

Result = TypeVar("Result")
# Long enough for a model's download. A process that dies is noticed much sooner, by JAX's heartbeats.
_PATIENCE_SECONDS = 4 * 3600
_LONGEST_PAUSE_SECONDS = 16  # Between two looks for another member's failure.
_GATHERED_BYTES = 2**30  # At a time, on each device.
_CHOOSER = random.Random(0)  # Its own, so as to leave the user's random numbers alone.


class _AbandonedError(errors.JengineError):
    """A message will not come."""


class _TimeoutError(_AbandonedError):
    pass


@dataclasses.dataclass(eq=False)
class _Part:
    """What one call of `gather` or `gather_later` adds to an exchange."""

    message: dict[str, Any]
    failure: Exception | None
    merge: Callable[[list[Any]], Any]
    outcome: dict[str, Any] | None = None

    @classmethod
    def of(cls, function: Callable[[], Any], merge: Callable[[list[Any]], Any]) -> "_Part":
        try:
            return cls({"value": function()}, None, merge)
        except Exception as error:
            if isinstance(error, _AbandonedError):  # No other member will come to this round.
                raise
            return cls(_as_message(error), error, merge)

    def settle(self, members: Sequence[int], messages: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """The outcome, from all the members' messages."""
        for member, message in zip(members, messages, strict=True):
            if "error" in message:
                return {"member": member} | message
        try:
            return {"value": self.merge([message["value"] for message in messages])}
        except Exception as error:
            self.failure = error
            return _as_message(error) | {"member": members[0]}

    def result(self) -> Any:
        if self.failure is not None and not isinstance(self.failure, errors.JengineError):
            raise self.failure
        if self.outcome is None:
            raise _AbandonedError("the processes have not made the same calls")
        if "error" in self.outcome:
            raise _rebuild(self.outcome) from self.failure
        return self.outcome["value"]


@dataclasses.dataclass
class _Channel:
    """One Group's keys in the store, on one lane."""

    prefix: str
    rounds: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    waiting: list[_Part] = dataclasses.field(default_factory=list)  # For the next exchange.
    last_round: str | None = None

    def next_key(self) -> str:
        return f"{self.prefix}/{next(self.rounds)}"


@dataclasses.dataclass(frozen=True)
class Group:
    """Every member makes the same calls in the same order. Messages are dicts, lists, numbers, text and arrays."""

    members: tuple[int, ...]
    own: int
    lane: str | None = None
    _channels: dict[str, _Channel] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    patience: float = dataclasses.field(default=_PATIENCE_SECONDS, compare=False)  # In seconds, for each message.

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

    @contextlib.contextmanager
    def after_failure(self, error: BaseException, patience: float) -> Iterator["Group"]:
        """A Group in which to agree on what to do about an error that the other members may not have met.

        Within the block, a member that waits for a message outside a lane raises, and so can come here too. Their
        calls may then be out of step, so the Groups that they were using must not be used again.
        """
        if self.alone:
            yield self
            return
        key = f"{self._prefix}/failures/{self.own}"
        text = f"process {self.own} failed with {type(error).__name__}: {_text(error)}"
        coordinator().key_value_set(key, text, allow_overwrite=True)
        try:
            yield dataclasses.replace(self, lane="failure", patience=patience)
        finally:
            coordinator().key_value_delete(key)

    def share_of(self, items: list[Result]) -> list[Result]:
        """This process's part of a list that all hold."""
        return items[self.members.index(self.own) :: len(self.members)]

    def gather(self, function: Callable[[], Any], merge: Callable[[list[Any]], Any] = list) -> Any:
        """What `function` returns on each member. If it raises on one, all raise.

        The first member passes that list through `merge`, so that all need be sent only what they use.
        """
        return self.gather_later(function, merge)()

    def gather_later(self, function: Callable[[], Any], merge: Callable[[list[Any]], Any] = list) -> Callable[[], Any]:
        """As `gather`, but the message travels with this Group's next exchange, and so costs none of its own.

        `function` runs at once. What is returned gives the result or raises, and exchanges only if none came between.
        """
        if self.alone:
            value = merge([function()])
            return lambda: value
        part = _Part.of(function, merge)
        channel = self._channel
        channel.waiting.append(part)

        def result() -> Any:
            if part in channel.waiting:
                parts, channel.waiting = channel.waiting[::-1], []
                self._settle(parts)
            return part.result()

        return result

    def together(self, function: Callable[[], Result]) -> Result:
        """What `function` returns here. If it raises on one member, all raise."""
        kept: list[Result] = []
        self.gather(lambda: kept.append(function()), lambda _: None)
        return kept[0]

    def on_first(self, function: Callable[[], Result]) -> Result:
        """Run `function` on the first member only. All get its result or its error."""
        return self.gather(function if self.first else lambda: None, lambda values: values[0])

    def exchange(self, outgoing: Mapping[int, Any], senders: Iterable[int]) -> list[Any]:
        """Send each member its message, and take one from each of `senders`."""
        prefix = self._channel.next_key()
        for receiver, message in outgoing.items():
            _put(f"{prefix}/{self.own}-{receiver}", message)
        return [self._get(f"{prefix}/{sender}-{self.own}", delete=True) for sender in senders]

    def _settle(self, parts: list[_Part]) -> None:
        """One exchange. The newest part leads, so that it gets through even if a member lacks an earlier one."""

        def outcomes(messages: list[Any]) -> list[Any]:
            columns = zip(*messages, strict=False)
            return [part.settle(self.members, column) for part, column in zip(parts, columns, strict=False)]

        for part, outcome in zip(parts, self._all_reduce([part.message for part in parts], outcomes), strict=False):
            part.outcome = outcome

    def _all_reduce(self, message: Any, reduce: Callable[[list[Any]], Any]) -> Any:
        """Through the first member. Each of the others writes one key and reads one."""
        channel = self._channel
        folder = channel.next_key()
        if not self.first:
            _put(f"{folder}/from/{self.own}", message)
            return self._get(f"{folder}/result", delete=False)
        _put(f"{folder}/result", result := reduce([message, *self._from_others(f"{folder}/from")]))
        # Every member has sent a new message, so it has read the last result.
        if channel.last_round is not None:
            coordinator().key_value_delete(channel.last_round)
        channel.last_round = folder
        return result

    def _from_others(self, folder: str) -> list[Any]:
        """One call lists all that have come. Waiting for a random one of the rest about halves them."""
        keys = [f"{folder}/{member}" for member in self.members[1:]]
        missing = keys
        while missing:
            try:
                self._get(_CHOOSER.choice(missing), delete=False)
            except _TimeoutError as error:
                came = dict(coordinator().key_value_dir_get_bytes(folder))
                silent = ", ".join(key.rpartition("/")[2] for key in keys if key not in came)
                raise _AbandonedError(f"process {silent} did not answer within {self.patience:g} seconds") from error
            found = dict(coordinator().key_value_dir_get_bytes(folder))
            missing = [key for key in missing if key not in found]
        return [serialization.msgpack_restore(found[key]) for key in keys]

    def _get(self, key: str, *, delete: bool) -> Any:
        deadline, pause = time.monotonic() + self.patience, 1
        while True:
            try:
                content = coordinator().blocking_key_value_get_bytes(key, 1000 * pause)
                break
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            if self.lane is None and (failures := coordinator().key_value_dir_get(f"{self._prefix}/failures")):
                raise _AbandonedError(failures[0][1])
            if time.monotonic() > deadline:
                raise _TimeoutError(f"another process did not answer within {self.patience:g} seconds")
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if delete:
            coordinator().key_value_delete(key)
        return serialization.msgpack_restore(content)

    @property
    def _prefix(self) -> str:
        return f"jengine/{zlib.crc32(repr(self.members).encode())}"

    @property
    def _channel(self) -> _Channel:
        """The main thread and one other may talk at once, since the order of their calls differs between processes."""
        main = threading.current_thread() is threading.main_thread()
        lane = f"{self._prefix}/{self.lane or ('main' if main else 'other')}"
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
    return _copied(x) if x.is_fully_addressable else gathered(x)


def gathered(x: jax.Array, at_most: int = _GATHERED_BYTES) -> np.ndarray:
    """It passes through every device, so a large one comes a few of each shard's rows at a time."""
    sharding = cast(NamedSharding, x.sharding)
    everywhere = NamedSharding(sharding.mesh, PartitionSpec())
    if x.nbytes <= at_most:
        return _copied(jax.device_put(x, everywhere))
    rows = sharding.shard_shape(x.shape)[0]
    step = max(rows * at_most // x.nbytes, 1)

    @jax.jit
    @jax.shard_map(mesh=sharding.mesh, in_specs=(sharding.spec, PartitionSpec()), out_specs=sharding.spec)
    def rows_from(shard: jax.Array, start: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(shard, start, step)

    by_shard = np.empty((len(x) // rows, rows, *x.shape[1:]), x.dtype)
    for start in [*range(0, rows - step, step), rows - step]:
        piece = _copied(jax.device_put(rows_from(x, np.int32(start)), everywhere))
        by_shard[:, start : start + step] = piece.reshape(-1, step, *x.shape[1:])
    return by_shard.reshape(x.shape)


def _copied(x: jax.Array) -> np.ndarray:
    shards = [shard.data for shard in x.addressable_shards]
    return np.array(jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards))


def _as_message(error: Exception) -> dict[str, Any]:
    """An error that came from a member keeps that member's name when it is passed on."""
    return getattr(error, "_message", None) or {"error": type(error).__name__, "text": _text(error)}


def _rebuild(message: Mapping[str, Any]) -> Exception:
    member = message["member"]
    kinds = {x.__name__: x for kind in errors.JengineError.__subclasses__() for x in (kind, *kind.__subclasses__())}
    if message["error"] in kinds:
        error = kinds[message["error"]](f"process {member}: {message['text']}")
    else:
        error = errors.JengineError(f"process {member} failed with {message['error']}: {message['text']}")
    vars(error)["_message"] = message
    return error


def _put(key: str, message: Any) -> None:
    coordinator().key_value_set_bytes(key, serialization.msgpack_serialize(message))


def _text(error: BaseException) -> str:
    return str(error).encode(errors="backslashreplace").decode()
