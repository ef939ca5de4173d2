"""Read a JSONL file into rows."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jengine.errors import ConfigError, DatumError

MAX_LINE_CHARACTERS = 2**24


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its line number, counted from 1. Blank lines are passed over."""
    try:
        # Undecodable bytes are kept as escapes, so that the error can name their line.
        with path.open(encoding=(encoding := _encoding(path)), errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                # Joining files leaves a byte-order mark at the start of a line.
                if text := line.lstrip("\ufeff").strip():
                    yield number, _parse(text, len(line), f"{path}, line {number}")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeError as error:
        raise DatumError(f"{path}: not valid {encoding}: {error}") from None


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"


def _parse(text: str, length: int, where: str) -> dict[str, Any]:
    if length > MAX_LINE_CHARACTERS:
        raise DatumError(f"{where}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    try:
        text.encode()
    except UnicodeError:
        raise DatumError(f"{where}: not valid UTF-8; save the file as UTF-8") from None
    try:
        row = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise DatumError(f"{where}: expected one JSON object a line (JSONL): {cause}") from None
    if not isinstance(row, dict):
        raise DatumError(f"{where}: expected one JSON object a line (JSONL), got a {type(row).__name__}")
    return row


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice")
        found[key] = value
    return found
