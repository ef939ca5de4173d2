"""What the text formats share: compression, encodings, the size limit and line numbers."""

import array
import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from jengine.data.readers.records import Records, Row, Spool
from jengine.errors import DatumError

MAX_ROW_BYTES = 2**24
# Joining files leaves a byte-order mark at the start of a line, and DOS ends a file with Ctrl-Z.
BLANK = " \t\r\n\ufeff\x1a"


class TextRows:
    def __init__(
        self, path: Path, home: Spool | Path, found: Iterable[tuple[int, bytes, int]], parse: Callable[[str], Row]
    ) -> None:
        """`found` has each row's line, bytes and offset."""
        self.name, self._parse = str(path), parse
        self._records, self._lines, self._by_line = Records(home), array.array("q"), True
        last = 0
        for line, record, offset in found:
            if len(record) > MAX_ROW_BYTES:
                raise too_long(path, line)
            self._records.add(record, offset)
            self._lines.append(line)
            self._by_line &= line != last  # A whole array may be on one line.
            last = line
        self.size, self.checksum = self._records.totals()

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Row:
        try:
            text = self._records[index].decode()
        except UnicodeError:
            raise DatumError("not valid UTF-8; save the file as UTF-8") from None
        return self._parse(text)

    def place(self, index: int) -> tuple[str, int]:
        return ("line", self._lines[index]) if self._by_line else ("row", index + 1)


@contextlib.contextmanager
def open_text(path: Path, *, newline: str | None = None) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 are kept as escapes, so that an error can name their line."""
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


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    """Never reads far into a line that is too long."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 3), ""), 1):
        if len(line) > MAX_ROW_BYTES + 2:
            raise too_long(path, number)
        yield line


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def too_long(path: Path, line: int) -> DatumError:
    return DatumError(f"{path}, line {line}: longer than the limit of {MAX_ROW_BYTES:,} bytes for a row")
