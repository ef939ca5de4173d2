"""Byte strings that lie on disk, and the index that finds them."""

import array
import contextlib
import functools
import itertools
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

from jengine.errors import ConfigError

Row = dict[str, Any]


class Rows(Protocol):
    """The rows of one file. Any thread may read them."""

    name: str
    size: int  # In bytes, uncompressed.
    checksum: int

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row:
        """A DatumError gives the cause, and leaves the place to the caller."""

    def location(self, index: int) -> tuple[str, int]:
        """Such as ("line", 3)."""


class Spool:
    """A temporary file for the rows that cannot be read where they lie. It has no name, so a kill leaves nothing."""

    def __init__(self) -> None:
        self._size = 0

    def append(self, record: bytes) -> int:
        try:
            self._file.write(record)
        except OSError as error:
            raise _no_room(error) from None
        self._size += len(record)
        return self._size - len(record)

    def flush(self) -> None:
        try:
            if self._size:
                self._file.flush()
        except OSError as error:
            raise _no_room(error) from None

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file: Any = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115
        weakref.finalize(self, file.raw.close)  # Without a flush, which a full disk would fail.
        return file


class Records:
    """Records in a spool, or in the user's own file. The index takes 16 bytes for each."""

    def __init__(self, home: Spool | Path) -> None:
        self._home = home.absolute() if isinstance(home, Path) else home
        self._offsets, self._sizes, self._checksums = array.array("q"), array.array("I"), array.array("I")

    def extend(self, records: Sequence[bytes], offsets: Sequence[int] = ()) -> None:
        """`offsets` are where they lie in the user's file."""
        sizes = list(map(len, records))
        if isinstance(self._home, Spool):
            offsets = list(itertools.accumulate(sizes, initial=self._home.append(b"".join(records))))[:-1]
        self._offsets.extend(offsets)
        self._sizes.extend(sizes)
        self._checksums.extend(map(zlib.crc32, records))

    def totals(self) -> tuple[int, int]:
        """The size and the checksum of them all."""
        return sum(self._sizes), zlib.crc32(self._checksums)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> bytes:
        if isinstance(self._home, Spool):
            return self._home.read(self._offsets[index], self._sizes[index])
        # Opened for each record, as a glob may match more files than a process can hold open.
        with reading(self._home), self._home.open("rb", buffering=0) as file:
            record = os.pread(file.fileno(), self._sizes[index], self._offsets[index])
        if zlib.crc32(record) != self._checksums[index]:
            raise ConfigError(f"{self._home}: the file has changed since it was opened")
        return record


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror or error}") from None


def _no_room(error: OSError) -> ConfigError:
    return ConfigError(f"cannot unpack the data into a temporary file: {error.strerror}; set TMPDIR to a larger disk")
