"""Files with a JSON line for each step, which a kill, a full disk or an editor may have damaged."""

import json
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jengine.io.folders import staging, sync
from jengine.parallel.group import Group

logger = logging.getLogger(__name__)
# Damage may take a line's end with it, so a line is also cut where another begins.
_START = re.compile(rb'(?=\{"step": )')


def append(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(as_json(line)) + "\n" for line in lines)


def as_json(line: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in line.items()}


def read(path: Path) -> Iterator[dict[str, Any]]:
    return (line for _, _, line in _pieces(path) if line is not None)


def keep_up_to(path: Path, last: int) -> None:
    """Remove the lines of later steps, and damaged ones."""
    if not path.is_file():
        return
    size = offset = 0
    in_place = True  # Whether what stays is the file's start. Truncating needs no free space, and `tail -f` goes on.
    for number, text, line in _pieces(path):
        if line is None and text.endswith(b"\n") and text.strip():
            logger.warning("%s, line %d is damaged, and was removed", path, number)
        if line is not None and line["step"] <= last:
            in_place &= size == offset and text.endswith(b"\n")
            size += len(text)
        offset += len(text)
    if in_place:
        os.truncate(path, size)
        return
    path = path.resolve()
    with staging(path.parent, Group((0,), 0)) as scratch:
        assert isinstance(scratch, Path)
        with (scratch / path.name).open("wb") as file:
            file.writelines(text.strip() + b"\n" for _, text, line in _pieces(path) if line and line["step"] <= last)
        sync(scratch / path.name)
        (scratch / path.name).replace(path)


def _pieces(path: Path) -> Iterator[tuple[int, bytes, dict[str, Any] | None]]:
    """All of the file's bytes: each line's number, its text, and its content unless it is damaged."""
    if not path.is_file():  # A link to a device may never end.
        return
    with path.open("rb") as file:
        for number, whole in enumerate(file, 1):
            if (line := _parse(whole)) is not None:
                yield number, whole, line
            else:
                yield from ((number, text, _parse(text)) for text in _START.split(whole) if text)


def _parse(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None
