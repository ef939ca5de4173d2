"""What all readers share."""

import abc
import functools
import os
import tempfile
import weakref
from typing import IO, Any, NamedTuple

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
