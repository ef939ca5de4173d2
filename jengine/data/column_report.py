"""Name, once, whatever a source's rows hold that is not read."""

import dataclasses
import logging
from collections.abc import Iterable

logger = logging.getLogger(__name__)
_MOST_NAMES = 50  # Some files use their keys as data.


@dataclasses.dataclass
class ColumnReport:
    """Any thread may add to it."""

    source: str
    read: set[str] = dataclasses.field(default_factory=set)
    passed_over: set[str] = dataclasses.field(default_factory=set)
    _named: set[str] = dataclasses.field(default_factory=set)

    def add(self, read: Iterable[str], passed_over: Iterable[str]) -> None:
        self.read.update(read)
        for name in passed_over:
            if len(self.passed_over) < _MOST_NAMES:
                self.passed_over.add(name)

    def log(self) -> None:
        """It says nothing if nothing new was passed over."""
        if new := self.passed_over.copy() - self._named:
            self._named |= new
            logger.warning("%s: read: %s; passed over: %s", self.source, _listed(self.read.copy()), _listed(new))


def _listed(names: set[str]) -> str:
    return ", ".join(name if name.isprintable() and 0 < len(name) < 80 else f"{name!r:.80}" for name in sorted(names))
