"""CSV, with any usual delimiter."""

import ast
import collections
import contextlib
import csv
import functools
import itertools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from jengine.data.messages import LIST_OF_MESSAGES
from jengine.data.readers.rows import MAX_ROW_BYTES, TOO_LONG, Row, Spool
from jengine.data.readers.text_rows import BLANK, BOM, TextRows, numbered_lines, open_text, to_bytes
from jengine.errors import DatumError

logger = logging.getLogger(__name__)
_DELIMITERS = ",;\t|"
_SEPARATOR = "\r"  # Between cells in the spool. No cell has one, because every line ending is read as \n.
_QUOTING = 'put quotes around a cell that holds the delimiter, a line break or a quote, and write a quote in it as ""'


def read_csv(path: Path, spool: Spool) -> TextRows:
    # This limit holds for the whole process, so restore it. Rows are split only here, and spooled as their cells.
    previous_limit = csv.field_size_limit(MAX_ROW_BYTES)
    try:
        with open_text(path) as file:
            records = _records(path, file)
            header_line, header_text, names = next(records, (1, "", list[str]()))
            header = [name.strip(BLANK) for name in names]
            if repeated := [name for name, count in collections.Counter(header).items() if name and count > 1]:
                raise DatumError(
                    f"{path}, line {header_line}: expected a header, but {repeated[0]!r:.80} appears twice"
                )
            rows = TextRows(path, spool, functools.partial(_parse, header, header_line))
            for line, text, cells in records:
                if text.removeprefix(BOM) != header_text:  # Concatenated files repeat the header.
                    rows.add(line, to_bytes(text), stored=to_bytes(_SEPARATOR.join(cells)))
            return rows
    finally:
        csv.field_size_limit(previous_limit)


def _records(path: Path, file: TextIO) -> Iterator[tuple[int, str, list[str]]]:
    """The first line, the text and the cells of each row that is not blank."""
    numbered = numbered_lines(path, file)
    first_line, first = next(((number, line) for number, line in numbered if line.strip(BLANK)), (1, ""))
    first = first.lstrip(BOM)
    if hint := re.fullmatch(r'"?sep=([^"\n])"?\n?', first):  # Excel's way to name the delimiter.
        delimiter = hint[1]
        first = "\n"
    else:
        delimiter = max(_DELIMITERS, key=re.sub('"[^"]*"', "", first).count)
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and _is_plain_tsv(path) else csv.QUOTE_MINIMAL
    lines, raw_lines = itertools.tee(itertools.chain([first], (line for _, line in numbered)))
    # A space that begins a cell belongs to it, unless the header also has spaces after its delimiters.
    spaced = f"{delimiter} " in first
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
    lines_read = 0
    try:
        for cells in reader:
            text = "".join(itertools.islice(raw_lines, reader.line_num - lines_read))
            if text.strip(BLANK + delimiter + '"'):
                yield first_line + lines_read, text.removesuffix("\n"), cells
            lines_read = reader.line_num
    except csv.Error as error:
        cause = TOO_LONG if "field limit" in str(error) else f"not valid CSV: {error}; {_QUOTING}"
        raise DatumError(f"{path}, line {first_line + lines_read}: {cause}") from None


def _is_plain_tsv(path: Path) -> bool:
    """Whether a quote is only a character. A TSV's name does not tell, and both kinds are common."""

    def lines() -> Iterator[str]:
        with open_text(path) as file:
            yield from (line for _, line in numbered_lines(path, file) if line.strip(BLANK))

    widths = collections.Counter(line.count("\t") + 1 for line in lines())
    if len(widths) > 1:
        return False
    try:
        quoted_widths = collections.Counter(map(len, csv.reader(lines(), delimiter="\t", strict=True)))
    except csv.Error:
        return True
    if quoted_widths == widths or quoted_widths.keys() != widths.keys():
        return quoted_widths != widths
    # Both readings fit, and give different rows. Only the quoted kind has doubled quotes or indented lines.
    is_plain = not any('""' in line or line.startswith("\t") for line in lines())
    reading = "each line is read as a row" if is_plain else "a cell in quotes is read over several lines"
    logger.warning("%s: its quotes can be read in two ways, and %s; JSONL leaves no doubt", path, reading)
    return is_plain


def _parse(header: list[str], header_line: int, stored: str) -> Row:
    cells = stored.split(_SEPARATOR)
    # Spreadsheets add empty columns after the last named one.
    width = max((number for number, name in enumerate(header, 1) if name), default=0)
    if len(cells) < width or any(cell.strip(BLANK) for cell in cells[width:]):
        raise DatumError(
            f"expected {width} cell(s), as in the header {header!r:.200} on line {header_line}, "
            f"got {len(cells)}; begin the file with the columns' names, {_QUOTING}"
        )
    return {name: _cell_value(cell) for name, cell in zip(header, cells, strict=False) if name}


def _cell_value(cell: str) -> Any:
    """A cell is text, unless it is a list of messages in JSON, or in Python's syntax as pandas writes it."""
    if LIST_OF_MESSAGES.match(cell):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                messages = parse(cell)
                if all(isinstance(message, dict) and message.keys() & {"role", "from"} for message in messages):
                    return messages
    return cell or None
