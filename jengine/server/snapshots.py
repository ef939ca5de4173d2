"""Which frozen weights the devices hold for sampling. Tinker's SDK never says that it is done with any."""

import collections
from collections.abc import Collection
from typing import NamedTuple

from jengine.server.refusal import Refusal

# A client keeps as many as fit these bytes, within these numbers, and more only while they are sampled from.
KEPT_BYTES, FEWEST, MOST = 2**31, 2, 16
MOST_IN_USE = 32
FROM_FILES = 4  # These are read again when they are needed.


class Weights(NamedTuple):
    """A snapshot's name and, if it comes from a checkpoint, what the Worker needs to read it."""

    name: str
    kind: list[int | float | bool] | None = None
    folder: str | None = None


class Snapshots:
    """Their names by owner, the least recently used first. Those from files have no owner."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._names: dict[str | None, dict[str, None]] = collections.defaultdict(dict)
        self._kept: dict[str | None, int] = {None: FROM_FILES}

    @property
    def names(self) -> list[str]:
        return [name for names in self._names.values() for name in names]

    def holds(self, owner: str, name: str) -> bool:
        return name in self._names.get(owner, ())

    def use(self, owner: str | None, name: str) -> None:
        self._names[owner].pop(name, None)
        self._names[owner][name] = None

    def check_room(self, owner: str) -> None:
        if len(self._names.get(owner, ())) >= MOST_IN_USE + (self._limit or 0):
            raise Refusal("too many of this model's samplers have open requests; wait for some of those to end")

    def note_size(self, owner: str, size: int) -> None:
        self._kept[owner] = self._limit or min(max(KEPT_BYTES // max(size, 1), FEWEST), MOST)

    def forget(self, owner: str, name: str) -> None:
        self._names.get(owner, {}).pop(name, None)

    def trim(self, owners: Collection[str], in_use: Collection[str | None]) -> None:
        """Drop those of other owners, and each owner's oldest."""
        for owner, names in list(self._names.items()):
            kept = self._kept.get(owner, len(names)) if owner is None or owner in owners else 0
            for name in [x for x in list(names)[: max(len(names) - kept, 0)] if x not in in_use]:
                del names[name]
            if owner is not None and owner not in owners and not names:
                del self._names[owner]
                self._kept.pop(owner, None)
