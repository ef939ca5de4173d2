"""Count the rows that were cut or skipped, in constant memory."""

import dataclasses
import logging
from collections.abc import Iterable

from jengine.data.readers.rows import RowLocation
from jengine.data.samples import Note

logger = logging.getLogger(__name__)
_ROWS_NAMED = 10


@dataclasses.dataclass
class _Count:
    first_cause: str
    numbers: list[int] = dataclasses.field(default_factory=list)
    rows: int = 0
    lost_targets: int = 0


class SkipCounts:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, str, str], _Count] = {}

    def add(self, location: RowLocation, notes: Iterable[Note]) -> None:
        for note in notes:
            count = self._counts.setdefault((location.file, location.unit, note.what), _Count(note.cause))
            count.rows += 1
            count.lost_targets += note.lost_targets
            if len(count.numbers) < _ROWS_NAMED:
                count.numbers.append(location.number)

    def lines(self) -> list[str]:
        return [_describe(*key, count) for key, count in self._counts.items()]

    def log(self, prefix: str = "") -> None:
        for line in self.lines():
            logger.warning("%s%s", prefix, line)


def merged(notes: Iterable[Note]) -> list[Note]:
    """The notes of one row's samples, with one of each kind."""
    by_kind: dict[str, Note] = {}
    for note in notes:
        first = by_kind.get(note.what)
        by_kind[note.what] = (
            note if first is None else first._replace(lost_targets=first.lost_targets + note.lost_targets)
        )
    return list(by_kind.values())


def _describe(file: str, unit: str, what: str, count: _Count) -> str:
    numbers = ", ".join(map(str, count.numbers))
    if count.rows > _ROWS_NAMED:
        numbers += f" and {count.rows - _ROWS_NAMED} more"
    if count.lost_targets:
        what += f", which loses {count.lost_targets} target token(s)"
    if count.rows == 1:
        cause = f": {count.first_cause}" if count.first_cause else ""
        return f"{file}, {unit} {numbers}: {what}{cause}"
    cause = f"; the first: {count.first_cause}" if count.first_cause else ""
    return f"{file}, {unit}s {numbers}: {what} ({count.rows} rows){cause}"
