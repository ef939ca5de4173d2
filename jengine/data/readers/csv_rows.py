"""CSV, with any usual delimiter."""

import ast
import collections
import contextlib
import csv
import functools
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from jengine.data.readers.records import Row, Spool
from jengine.data.readers.text import (
    BLANK,
    MAX_ROW_BYTES,
    PIECE,
    Block,
    TextRows,
    open_text,
    pieces_of,
    refuse_long,
    to_bytes,
    too_long,
)
from jengine.errors import DatumError

_DELIMITERS = ",;\t|"
_QUOTING = 'put quotes around a cell that holds the delimiter, a line break or a quote, and write a quote in it as ""'
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")


def read_csv(path: Path, spool: Spool) -> TextRows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with open_text(path) as file:
        table = _Table(path, file)
        return TextRows(path, spool, table.blocks(), table.parse)


class _Table:
    """A row is kept as its own text, and split into cells again when it is read."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, lines = path, itertools.chain.from_iterable(_lines(path, file))
        before, first = next(((n, x.lstrip("\ufeff")) for n, x in enumerate(lines) if x.strip(BLANK)), (0, ""))
        if declared := re.fullmatch(r'"?sep=([^"\n])"?\n', first):  # A hint for Excel.
            delimiter, first = declared[1], "\n"
        else:
            delimiter = max(_DELIMITERS, key=re.sub('"[^"]*"', "", first).count)
        spaced = f"{delimiter} " in first  # Otherwise a space that begins a cell is a part of it.
        self._split = functools.partial(csv.reader, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        self._rows = self._find_rows(itertools.chain([first], lines), before, BLANK + delimiter + '"')
        self._header_line, self._header_text = next(self._rows, (1, ""))
        self._header = names = [name.strip(BLANK) for name in next(self._split([self._header_text]))]
        for name in (name for name, count in collections.Counter(names).items() if name and count > 1):
            raise DatumError(f"{path}, line {self._header_line}: expected a header, but {name!r:.80} appears twice")

    def blocks(self) -> Iterator[Block]:
        block, size = Block([], [], []), 0
        for line, text in self._rows:
            if text.removeprefix("\ufeff") == self._header_text:  # Joining files repeats it.
                continue
            block.lines.append(line)
            block.records.append(to_bytes(text))
            if (size := size + len(text)) > PIECE:
                yield block
                block, size = Block([], [], []), 0
        yield block

    def parse(self, text: str) -> Row:
        cells, header = next(self._split([text])), self._header
        named = max((at + 1 for at, name in enumerate(header) if name), default=0)
        if len(cells) < named or any(cell.strip(BLANK) for cell in cells[named:]):
            raise DatumError(
                f"expected {named} cell(s), as in the header {header!r:.200} on line {self._header_line}, "
                f"got {len(cells)}; begin the file with the columns' names, {_QUOTING}"
            )
        return {name: _value(cell) for name, cell in zip(header, cells, strict=False) if name}

    def _find_rows(self, lines: Iterator[str], before: int, blank: str) -> Iterator[tuple[int, str]]:
        """The text of each row that has any, with the line on which it begins."""
        lines, taken = itertools.tee(lines)
        reader, done = self._split(lines), 0
        try:
            for _ in reader:
                text = "".join(itertools.islice(taken, reader.line_num - done))
                if text.strip(blank):
                    yield before + done + 1, text.removesuffix("\n")
                done = reader.line_num
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(self._path, before + done + 1) from None
            raise DatumError(f"{self._path}, line {before + done + 1}: not valid CSV: {error}; {_QUOTING}") from None


def _lines(path: Path, file: TextIO) -> Iterator[list[str]]:
    first = 1
    for piece in pieces_of(file):
        lines = [line + "\n" for line in piece.removesuffix("\n").split("\n")]
        refuse_long(path, itertools.count(first), lines, slack=1)
        first += len(lines)
        yield lines


def _value(cell: str) -> Any:
    """Text, unless it is a list of messages: in JSON, or as pandas writes one."""
    for parse in (json.loads, ast.literal_eval) if _MESSAGES.match(cell) else ():
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            messages = parse(cell)
            if all(isinstance(x, dict) and x.keys() & {"role", "from"} for x in messages):
                return messages
    return cell or None
