"""What all readers share."""

import abc
import functools
import os
import tempfile
import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from jengine.errors import DatumError

Row = dict[str, Any]
MAX_ROW_BYTES = 2**24
TOO_LONG = f"longer than the limit of {MAX_ROW_BYTES:,} bytes for a row"


class RowLocation(NamedTuple):
    file: str
    unit: str  # "line" or "row"
    number: int

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


class Rows(abc.ABC):
    """The rows of one file. Any thread may read them."""

    name: str
    # A run's identity depends on these two. If a reader changes how it computes them, older runs cannot resume.
    size: int  # In bytes, uncompressed.
    checksum: int

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Row:
        """Raises a DatumError for a broken row. The caller adds the row's location."""

    def location(self, index: int) -> RowLocation:
        return RowLocation(self.name, "row", index + 1)


class GivenRows(Rows):
    """Rows that are already in memory. No run resumes from them, so they need no size or checksum."""

    name, size, checksum = "rows", 0, 0

    def __init__(self, rows: Sequence[Any]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        row = self._rows[index]
        if not isinstance(row, Mapping) or not all(isinstance(key, str) for key in row):
            raise DatumError(f"expected a dict such as {{'messages': [...]}}, got {row!r:.80}")
        return _as_builtins(row)


def _as_builtins(value: Any) -> Any:
    """As JSON would give it. pandas gives NumPy's arrays and numbers."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _as_builtins(item) for key, item in value.items()}
    return list(map(_as_builtins, value)) if isinstance(value, list | tuple) else value


class ChosenRows(Rows):
    """Some of a file's rows. They keep their locations."""

    def __init__(self, rows: Rows, indices: np.ndarray) -> None:
        self.name = rows.name
        self.size = rows.size * len(indices) // max(len(rows), 1)
        self.checksum = zlib.crc32(indices.astype("<i8").tobytes(), rows.checksum)
        self._rows = rows
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Row:
        return self._rows[int(self._indices[index])]

    def location(self, index: int) -> RowLocation:
        return self._rows.location(int(self._indices[index]))


class Spool:
    """A temporary file for rows that cannot be read in place. It has no name, so a killed run leaves nothing behind."""

    def __init__(self) -> None:
        self.size = 0

    def append(self, content: bytes) -> None:
        self.size += self._file.write(content)

    def flush(self) -> None:
        if self.size:
            self._file.flush()

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file: Any = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115
        weakref.finalize(self, file.raw.close)  # Closing the buffer would flush it, which fails on a full disk.
        return file
