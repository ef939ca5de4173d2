"""What the text formats share: gzip, encodings, and an index of the rows with their line numbers."""

import array
import contextlib
import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from jengine.data.readers.rows import MAX_ROW_BYTES, TOO_LONG, Row, RowLocation, Rows, Spool
from jengine.errors import ConfigError, DatumError

# Concatenated files have a byte-order mark at the start of a line, and DOS ends a file with Ctrl-Z.
BOM = "\ufeff"
BLANK = " \t\r\n\x1a" + BOM


class TextRows(Rows):
    """Rows are read from `spool`, or from the file itself if there is none. The index takes 24 bytes a row."""

    def __init__(self, path: Path, spool: Spool | None, parse: Callable[[str], Row]) -> None:
        self.name = str(path)
        self.size = 0
        self.checksum = 0
        self._path = path.absolute()
        self._spool = spool
        self._parse = parse
        self._lines, self._offsets = array.array("q"), array.array("q")
        self._sizes, self._checksums = array.array("I"), array.array("I")
        self._rows_share_lines = False

    def add(self, line: int, text: bytes, *, offset: int = 0, stored: bytes | None = None) -> None:
        """Index a row whose `text` is at `offset` in the file. A spool may hold another form of it, `stored`."""
        if len(text) > MAX_ROW_BYTES:
            raise DatumError(f"{self.name}, line {line}: {TOO_LONG}")
        if self._lines and self._lines[-1] == line:
            self._rows_share_lines = True
        checksum = zlib.crc32(text)
        self.checksum = zlib.crc32(checksum.to_bytes(4, "little"), self.checksum)
        self.size += len(text)
        if self._spool is not None:
            offset = self._spool.size
            self._spool.append(stored or text)
        self._lines.append(line)
        self._offsets.append(offset)
        self._sizes.append(len(stored or text))
        self._checksums.append(checksum)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        try:
            text = self._read(index).decode()
        except UnicodeError:
            raise DatumError("not valid UTF-8; save the file as UTF-8") from None
        return self._parse(text)

    def location(self, index: int) -> RowLocation:
        return super().location(index) if self._rows_share_lines else RowLocation(self.name, "line", self._lines[index])

    def _read(self, index: int) -> bytes:
        if self._spool is not None:
            return self._spool.read(self._offsets[index], self._sizes[index])
        try:
            # Open the file for each row, because a glob may match more files than a process can keep open.
            with self._path.open("rb", buffering=0) as file:
                text = os.pread(file.fileno(), self._sizes[index], self._offsets[index])
        except OSError as error:
            raise ConfigError(f"{self._path}: {error.strerror}") from None
        if zlib.crc32(text) != self._checksums[index]:
            raise ConfigError(f"{self._path}: the file has changed since it was opened")
        return text


@contextlib.contextmanager
def open_text(path: Path, *, newline: str | None = None) -> Iterator[TextIO]:
    """Bytes that are not valid UTF-8 are kept as escapes, so that the error can name their row."""
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            encoding = json.detect_encoding(file.read(4)).removesuffix("-sig")
            file.seek(0)
            with io.TextIOWrapper(file, encoding, "surrogateescape" if encoding == "utf-8" else None, newline) as text:
                yield text
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DatumError(f"{path}: a damaged or unfinished gzip file: {error}") from None
        except UnicodeDecodeError as error:
            raise DatumError(f"{path}: not valid {error.encoding}: {error.reason}") from None


def numbered_lines(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    """Refuses a line that is too long without reading all of it."""
    limit = MAX_ROW_BYTES + len("\r\n")
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise DatumError(f"{path}, line {number}: {TOO_LONG}")
        yield number, line


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
