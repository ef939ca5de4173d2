"""JSONL, and JSON arrays."""

import functools
import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from jengine.data.readers.rows import MAX_ROW_BYTES, TOO_LONG, Row, Spool
from jengine.data.readers.text_rows import BLANK, BOM, TextRows, numbered_lines, open_text, to_bytes
from jengine.errors import DatumError

_CHUNK = 2**18
_BLANKS = re.compile(f"[{BLANK}]*")
# The start of an array, or of objects that are each printed over several lines.
_NOT_JSONL = re.compile(f"[{BLANK}]*" r"(\[|\{[ \t]*\n)")


def read_json(path: Path, spool: Spool) -> TextRows:
    with open_text(path) as file:
        if _NOT_JSONL.match(start := file.read(_CHUNK)):
            rows = TextRows(path, spool, functools.partial(_parse, "a JSON object for each row"))
            for line, text in _Scanner(path, file, start).values():
                rows.add(line, to_bytes(text))
            return rows
    return _read_jsonl(path, spool)


def _read_jsonl(path: Path, spool: Spool) -> TextRows:
    trailing = BLANK.removesuffix(BOM)
    with open_text(path, newline="") as file:
        in_place = file.encoding == "utf-8" and not isinstance(file.buffer, gzip.GzipFile)
        rows = TextRows(path, None if in_place else spool, functools.partial(_parse, "one JSON object a line (JSONL)"))
        offset = 0
        for number, line in numbered_lines(path, file):
            if text := line.rstrip(trailing).removeprefix(BOM):
                start = offset + len(to_bytes(BOM)) if line.startswith(BOM) else offset
                rows.add(number, to_bytes(text), offset=start)
            offset += len(to_bytes(line))
    return rows


class _Scanner:
    """Splits a file into the values of its arrays, and holds only a chunk of it in memory."""

    def __init__(self, path: Path, file: TextIO, start: str) -> None:
        self._path = path
        self._file = file
        self._text = start
        self._position = 0
        self._line = 1
        self._decoder = json.JSONDecoder()

    def values(self) -> Iterator[tuple[int, str]]:
        """The first line and the text of each value."""
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise self._error("expected ',' or ']'" if self._peek() else "the file ends inside its array")

    def _value(self) -> tuple[int, str]:
        while True:
            try:
                _, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # The chunk may have ended inside a string, a number or a keyword.
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_off and self._read_more():
                    continue
                self._advance(error.pos)
                raise self._error(error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError) as error:
                raise self._error(str(error)) from None
            value = self._line, self._text[self._position : end]
            self._advance(end)
            return value

    def _peek(self) -> str:
        """The next character that is not blank, or "" at the end of the file."""
        while True:
            self._advance(_BLANKS.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        if self._peek() != character:
            return False
        self._position += 1
        return True

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        unread = self._text[self._position :]
        if len(unread) > MAX_ROW_BYTES:
            raise DatumError(f"{self._path}, line {self._line}: {TOO_LONG}")
        if more := self._file.read(max(_CHUNK, len(unread))):
            self._text = unread + more
            self._position = 0
        return bool(more)

    def _error(self, cause: str) -> DatumError:
        if near := self._text[self._position : self._position + 40]:
            cause += f", at {near!r}"
        return DatumError(f"{self._path}, line {self._line}: not valid JSON: {cause}")


def _parse(expected: str, text: str) -> Row:
    try:
        row = _ROW_DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise DatumError(f"expected {expected}: {error.msg.removesuffix(' at')} at column {error.colno}") from None
    except (ValueError, RecursionError) as error:
        raise DatumError(f"expected {expected}: {error}") from None
    if not isinstance(row, dict):
        raise DatumError(f"expected {expected}, got a {type(row).__name__}")
    return row


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r:.80} appears twice")
        result[key] = value
    return result


_ROW_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)
