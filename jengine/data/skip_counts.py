"""Count the rows that were cut or skipped, in memory that does not grow with them."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import NamedTuple

from jengine.data.samples import Note

logger = logging.getLogger(__name__)
_ROWS_NAMED = 10


class RowLocation(NamedTuple):
    file: str
    unit: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


@dataclasses.dataclass
class _Count:
    first: str  # The cause, where there is one.
    numbers: list[int] = dataclasses.field(default_factory=list)
    rows: int = 0
    lost_targets: int = 0


class SkipCounts:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, str, str], _Count] = {}

    def add(self, place: RowLocation, notes: Iterable[Note]) -> None:
        for note in notes:
            count = self._counts.setdefault((place.file, place.unit, note.what), _Count(note.cause))
            count.rows += 1
            count.lost_targets += note.lost_targets
            if len(count.numbers) < _ROWS_NAMED:
                count.numbers.append(place.number)

    def lines(self) -> list[str]:
        return [_describe(*key, count) for key, count in self._counts.items()]

    def log(self, scope: str = "") -> None:
        for line in self.lines():
            logger.warning("%s%s", scope, line)


def _describe(file: str, unit: str, what: str, count: _Count) -> str:
    more = f" and {count.rows - _ROWS_NAMED} more" * (count.rows > _ROWS_NAMED)
    lost = f", which loses {count.lost_targets} target token(s)" * (count.lost_targets > 0)
    total = f" ({count.rows} rows)" * (count.rows > 1)
    cause = f"{'; the first' * (count.rows > 1)}: {count.first}" * bool(count.first)
    numbers = ", ".join(map(str, count.numbers))
    return f"{file}, {unit}{'s' * (count.rows > 1)} {numbers}{more}: {what}{lost}{total}{cause}"
