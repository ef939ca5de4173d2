"""CSV, with any usual delimiter."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jengine.data.readers.records import Row, Spool
from jengine.data.readers.text import BLANK, MAX_ROW_BYTES, TextRows, lines_of, open_text, to_bytes, too_long
from jengine.errors import DatumError

_DELIMITERS = ",;\t|"
_QUOTING = 'put quotes around a cell that holds the delimiter, a line break or a quote, and write a quote in it as ""'
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def read_csv(path: Path, spool: Spool) -> TextRows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with open_text(path) as file:
        table = _table(path, lines_of(file, path))
        line, header = next(table, (1, []))
        header = [name.strip(BLANK) for name in header]
        if repeated := [name for at, name in enumerate(header) if name and name in header[:at]]:
            raise DatumError(f"{path}, line {line}: expected a header, but the name {repeated[0]!r:.80} appears twice")
        # Joining files repeats the header.
        rows = ((number, cells) for number, cells in table if [x.strip(BLANK) for x in cells] != header)
        found = ((number, to_bytes(_encode(cells)), 0) for number, cells in rows)
        return TextRows(path, spool, found, lambda text: _row(header, line, json.loads(text)))


def _table(path: Path, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that has any, with the line on which it begins."""
    before, first = next(((n, x.lstrip("\ufeff")) for n, x in enumerate(lines) if x.strip(BLANK)), (0, ""))
    if declared := re.fullmatch(r'"?sep=([^"\n])"?\n', first):  # A hint for Excel.
        delimiter, first = declared[1], "\n"
    else:
        delimiter = max(_DELIMITERS, key=re.sub('"[^"]*"', "", first).count)
    spaced = f"{delimiter} " in first  # Otherwise a space that begins a cell is a part of it.
    reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = before + 1
    try:
        for cells in reader:
            if any(cell.strip(BLANK) for cell in cells):
                yield line, cells
            line = before + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(path, line) from None
        raise DatumError(f"{path}, line {line}: not valid CSV: {error}; {_QUOTING}") from None


def _row(header: list[str], header_line: int, cells: list[str]) -> Row:
    named = max((at + 1 for at, name in enumerate(header) if name), default=0)
    if len(cells) < named or any(cell.strip(BLANK) for cell in cells[named:]):
        raise DatumError(
            f"expected {named} cell(s), as in the header {header!r:.200} on line {header_line}, got {len(cells)}; "
            f"begin the file with the columns' names, {_QUOTING}"
        )
    return {name: _value(cell) for name, cell in zip(header, cells, strict=False) if name}


def _value(cell: str) -> Any:
    """Text, unless it is a list of messages: in JSON, or as pandas writes one."""
    for parse in (json.loads, ast.literal_eval) if _MESSAGES.match(cell) else ():
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            messages = parse(cell)
            if all(isinstance(x, dict) and x.keys() & {"role", "from"} for x in messages):
                return messages
    return cell or None
