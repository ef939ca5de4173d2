"""What the text formats share: compression, encodings, the size limit and line numbers."""

import array
import contextlib
import gzip
import io
import itertools
import json
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jengine.data.readers.records import Records, Row, Spool
from jengine.errors import DatumError

MAX_ROW_BYTES, PIECE = 2**24, 2**18
# Joining files leaves a byte-order mark at the start of a line, and DOS ends a file with Ctrl-Z.
BLANK = " \t\r\n\ufeff\x1a"


class Block(NamedTuple):
    """Rows are indexed many at a time, as a million of them leave Python only microseconds for each."""

    lines: list[int]
    records: list[bytes]
    offsets: list[int]  # In the user's file; needed only where rows are read from there.


class TextRows:
    def __init__(self, path: Path, home: Spool | Path, blocks: Iterable[Block], parse: Callable[[str], Row]) -> None:
        self.name, self._parse, self._records, self._lines = str(path), parse, Records(home), array.array("q")
        for block in blocks:
            refuse_long(path, block.lines, block.records)
            self._records.extend(block.records, block.offsets)
            self._lines.extend(block.lines)
        # A whole array may be on one line.
        self._by_line = not any(itertools.starmap(operator.eq, itertools.pairwise(self._lines)))
        self.size, self.checksum = self._records.totals()

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Row:
        try:
            text = self._records[index].decode()
        except UnicodeError:
            raise DatumError("not valid UTF-8; save the file as UTF-8") from None
        return self._parse(text)

    def location(self, index: int) -> tuple[str, int]:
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


def pieces_of(file: TextIO) -> Iterator[str]:
    """Runs of whole lines. A line that is too long is read only as far as it takes to tell."""
    while piece := file.read(PIECE):
        yield piece + file.readline(MAX_ROW_BYTES + 3)


def refuse_long(path: Path, lines: Iterable[int], texts: list[bytes] | list[str], slack: int = 0) -> None:
    if max(map(len, texts), default=0) > MAX_ROW_BYTES + slack:
        raise too_long(path, next(n for n, x in zip(lines, texts, strict=False) if len(x) > MAX_ROW_BYTES + slack))


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def too_long(path: Path, line: int) -> DatumError:
    return DatumError(f"{path}, line {line}: longer than the limit of {MAX_ROW_BYTES:,} bytes for a row")
