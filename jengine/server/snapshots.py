"""Which frozen weights the devices hold for sampling. Tinker's SDK never says that it is done with any."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jengine.server.refusal import Refusal

# A client keeps as many as fit these bytes, within these numbers, and more only while they are sampled from.
KEPT_BYTES, FEWEST, MOST = 2**31, 2, 16
MOST_IN_USE = 32
FROM_FILES = 4  # These are read again when they are needed.


class Weights(NamedTuple):
    """A snapshot's name and, if it comes from a checkpoint, what the Worker needs to read it.

    A model's id as the name stands for that model's newest inflight snapshot.
    """

    name: str
    kind: list[int | float | bool] | None = None
    folder: str | None = None


def kept_count(size: int, limit: int | None) -> int:
    return limit or min(max(KEPT_BYTES // max(size, 1), FEWEST), MOST)


@dataclasses.dataclass
class _Shelf:
    room: int
    names: dict[str, None] = dataclasses.field(default_factory=dict)  # The least recently used is first.
    inflight: str | None = None
    newest: str | None = None  # It stays even while older ones are busier, since it may not have been used yet.

    def use(self, name: str) -> None:
        self.names.pop(name, None)
        self.names[name] = None


class Snapshots:
    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._of_models: dict[str, _Shelf] = {}
        self._of_files = _Shelf(FROM_FILES)
        self._being_made: set[str] = set()

    @contextlib.contextmanager
    def making(self, model_id: str, name: str) -> Iterator[None]:
        if (shelf := self._of_models.get(model_id)) and len(shelf.names) >= shelf.room + MOST_IN_USE:
            raise Refusal("too many of this model's samplers have open requests; wait for some of those to end")
        self._being_made.add(name)
        try:
            yield
        finally:
            self._being_made.remove(name)

    def add(self, model_id: str, name: str, size: int, *, inflight: bool) -> None:
        shelf = self._of_models.setdefault(model_id, _Shelf(kept_count(size, self._limit)))
        if inflight:
            shelf.inflight = name
        else:
            shelf.newest = name
            shelf.use(name)

    def find(self, model_id: str, name: str | None) -> Weights | None:
        """The snapshot of that name, or without a name the model's inflight weights. None if they are not held."""
        shelf = self._of_models.get(model_id, _Shelf(0))
        if name is None:
            return Weights(model_id) if shelf.inflight else None
        if name not in shelf.names:
            return None
        shelf.use(name)
        return Weights(name)

    def to_run(self, weights: Weights) -> Weights:
        """What samples that start now read."""
        if weights.folder is not None:
            self._of_files.use(weights.name)
        shelf = self._of_models.get(weights.name)
        return Weights(shelf.inflight) if shelf and shelf.inflight else weights

    def trim(self, models: Collection[str], in_use: set[str]) -> set[str]:
        """Drop those of other models, and each one's oldest. Gives the names of all that must stay."""
        self._of_models = {model_id: shelf for model_id, shelf in self._of_models.items() if model_id in models}
        held = in_use | self._being_made
        for shelf in (self._of_files, *self._of_models.values()):
            for name in set(list(shelf.names)[: -shelf.room]) - in_use - {shelf.newest}:
                del shelf.names[name]
            held.update(shelf.names, filter(None, [shelf.inflight]))
        return held
