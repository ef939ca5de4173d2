"""A data file as a list of Datums."""

import collections
import logging
from pathlib import Path

from jengine.data.chat import Renderer
from jengine.data.rows import read_rows
from jengine.datum import Datum, Weighting
from jengine.errors import DatumError

logger = logging.getLogger(__name__)
DEFAULT_MAX_LENGTH = 2048
_LINES_NAMED = 10


def load_datums(
    path: Path, renderer: Renderer, *, max_length: int, weighting: Weighting = "token", vocab_size: int | None = None
) -> dict[int, Datum]:
    """Datums by line number, cut to `max_length` tokens. A sample with no target is reported and dropped."""
    datums: dict[int, Datum] = {}
    notes: dict[str, list[int]] = collections.defaultdict(list)
    cut, lost = [], 0
    for line, row in read_rows(path):
        try:
            tokens, trained, dropped = renderer(row)
            if vocab_size is not None and (highest := tokens.max(initial=0)) >= vocab_size:
                raise DatumError(f"the tokenizer gives id {highest}, outside the model's vocabulary of {vocab_size}")
        except DatumError as error:
            raise DatumError(f"{path}, line {line}: {error}") from None
        for part in dropped:
            notes[f"the chat template drops some {part}"].append(line)
        if not trained[1:].any():
            notes["skipped, with no assistant turn or text to train on"].append(line)
        elif not trained[1:max_length].any():
            notes[f"skipped, with no target within max_length={max_length}"].append(line)
        else:
            datums[line] = Datum.from_tokens(tokens[:max_length], trained[:max_length]).weighted(weighting)
            if trained[max_length:].any():
                cut.append(line)
                lost += int(trained[max_length:].sum())
    notes[f"cut to max_length={max_length}, which loses {lost} target token(s)"] = cut
    problems = [f"{path}, {_lines(lines)}: {note}" for note, lines in notes.items() if lines]
    if not datums:
        raise DatumError("; ".join([f"{path}: no usable row", *problems]))
    for problem in problems:
        logger.warning("%s", problem)
    return datums


def _lines(lines: list[int]) -> str:
    more = f" and {len(lines) - _LINES_NAMED} more" if len(lines) > _LINES_NAMED else ""
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:_LINES_NAMED]))}{more}"
