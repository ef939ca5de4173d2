"""JSONL, and JSON arrays."""

import contextlib
import gzip
import itertools
import json
import re
from collections.abc import Callable, Iterator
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

_GAP, _COMMA = re.compile(f"[{BLANK}]*"), re.compile(r"[ \t\n]*,[ \t\n]*")
# An array, or objects that are each printed over several lines.
_NOT_BY_LINE = re.compile(f"[{BLANK}]*" r"(\[|\{[ \t]*\n)")
_BLANK_BYTES = BLANK.replace("\ufeff", "").encode()
_MARK = "\ufeff".encode()


def read_json(path: Path, spool: Spool) -> TextRows:
    with open_text(path) as file:
        if _NOT_BY_LINE.match(start := file.read(PIECE)):
            return TextRows(path, spool, _Values(path, file, start).blocks(), _parser("a JSON object for each row"))
    with open_text(path, newline="") as file:
        in_place = file.encoding == "utf-8" and not isinstance(file.buffer, gzip.GzipFile)
        return TextRows(
            path, path if in_place else spool, _lines(path, file), _parser("one JSON object a line (JSONL)")
        )


def _lines(path: Path, file: TextIO) -> Iterator[Block]:
    first, start = 1, 0
    for piece in map(to_bytes, pieces_of(file)):
        lines = piece.splitlines(keepends=True)
        refuse_long(path, itertools.count(first), lines, slack=len("\r\n"))
        records = [line.rstrip(_BLANK_BYTES) for line in lines]
        offsets = list(itertools.accumulate(map(len, lines), initial=start))
        for at, record in enumerate(records):
            if record.startswith(_MARK):
                records[at], offsets[at] = record.removeprefix(_MARK), offsets[at] + len(_MARK)
        numbers = itertools.compress(itertools.count(first), records)  # Of the lines that are not blank.
        yield Block(list(numbers), list(filter(None, records)), list(itertools.compress(offsets, records)))
        first, start = first + len(lines), start + len(piece)


class _Values:
    """Finds where each value of an array ends, with only a piece of the file in memory."""

    def __init__(self, path: Path, file: TextIO, start: str) -> None:
        self._path, self._file, self._text = path, file, start
        self._at, self._line, self._decode = 0, 1, json.JSONDecoder().raw_decode

    def blocks(self) -> Iterator[Block]:
        while self._next():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._next() != "]":
                    raise self._error("expected ',' or ']'" if self._next() else "the file ends inside its array")
                yield self._run()

    def _run(self) -> Block:
        """The quick way, for as long as the piece holds a sound value and its comma."""
        self._next()
        block, text = Block([], [], []), self._text
        with contextlib.suppress(ValueError, RecursionError):
            while comma := _COMMA.match(text, end := self._decode(text, self._at)[1]):
                block.lines.append(self._line)
                block.records.append(to_bytes(text[self._at : end]))
                self._advance(comma.end())
        return block

    def _value(self) -> Block:
        while True:
            try:
                end = self._decode(self._text, self._at)[1]
            except json.JSONDecodeError as error:
                # Only the end of the piece, within a string or a short word, may be at fault.
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if unfinished and self._more():
                    continue
                self._advance(error.pos)
                raise self._error(error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError) as error:
                raise self._error(str(error)) from None
            found = Block([self._line], [to_bytes(self._text[self._at : end])], [])
            self._advance(end)
            return found

    def _next(self) -> str:
        """The next character that is not blank, or nothing at the end of the file."""
        while True:
            self._advance(_GAP.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._next() == character
        self._at += found
        return found

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _more(self) -> bool:
        if (held := len(self._text) - self._at) > MAX_ROW_BYTES:
            raise too_long(self._path, self._line)
        if more := self._file.read(max(PIECE, held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _error(self, cause: str) -> DatumError:
        near = self._text[self._at : self._at + 40]
        return DatumError(f"{self._path}, line {self._line}: not valid JSON: {cause}{f', at {near!r}' * bool(near)}")


def _parser(expected: str) -> Callable[[str], Row]:
    def parse(text: str) -> Row:
        try:
            row = _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise DatumError(f"expected {expected}: {cause}".replace(" at at ", " at ")) from None
        if not isinstance(row, dict):
            raise DatumError(f"expected {expected}, got a {type(row).__name__}")
        return row

    return parse


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.80} appears twice")
        found[key] = value
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
