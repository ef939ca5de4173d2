"""A row that is already tokenised. Its ids are trained on exactly as they are."""

from typing import Any

import numpy as np

from jengine.data.fields import Fields, parse_json_text
from jengine.data.readers.rows import Row
from jengine.data.spellings import TOKEN_MASKS
from jengine.datum import try_array
from jengine.errors import DatumError

TOKEN_COLUMNS = ("input_ids", "target_tokens", "labels", "attention_mask", *TOKEN_MASKS)
_IGNORED = -100


def as_tokens(row: Fields) -> Row:
    """`tokens` and `weights`, each with an entry for every token."""
    if row.peek("side") == "rejected":  # As `jengine inspect --json` marks it.
        raise DatumError("these ids are the rejected side of a preference pair; train on the file that it came from")
    ids = _numbers(row, "input_ids", None)
    given = {key: _numbers(row, key, len(ids)) for key in TOKEN_COLUMNS[1:] if row.find(key)}
    targets = given.get("target_tokens", ids)
    weights = np.ones(len(ids), np.float32)
    for key in TOKEN_MASKS:
        if (mask := given.get(key)) is not None:
            _require(key, mask, (mask >= 0) & (mask < 1e18), "a finite weight that is not negative")
            weights *= mask
    if (labels := given.get("labels")) is not None:
        _require("labels", labels, (labels == targets) | (labels == _IGNORED), f"the token, not shifted, or {_IGNORED}")
        weights *= labels != _IGNORED
    real = given.get("attention_mask", np.ones(len(ids))) != 0
    ids, targets, weights = ids[real], targets[real], weights[real]
    _refuse_packed(row, real)
    if "target_tokens" in given:  # A Datum, as `jengine inspect --json` prints it.
        _require("target_tokens", targets, targets[:-1] == ids[1:], "the next of input_ids")
        ids = np.append(ids, targets[-1:])
        weights = np.append(np.float32(0), weights)
    _require("input_ids", ids, (ids >= 0) & (ids < 2**31), "a token id")
    return {"tokens": ids.astype(np.int32), "weights": weights}


def _refuse_packed(row: Fields, real: np.ndarray) -> None:
    """As one sample, the texts of a packed row would see each other."""
    advice = "the row packs several samples; give each a row of its own, as jengine packs them itself"
    if row.find("position_ids") and (np.diff(_numbers(row, "position_ids", len(real))[real]) <= 0).any():
        raise DatumError(f"position_ids: {advice}")
    if row.find("seq_lengths") and len(_numbers(row, "seq_lengths", None)) > 1:
        raise DatumError(f"seq_lengths: {advice}")


def _numbers(row: Fields, key: str, length: int | None) -> np.ndarray:
    values = try_array(parse_json_text(row.take(key), key))
    if _is_whole(values):
        values = values.astype(int)  # Such as 7.0, from a table.
    kinds, name = ("biuf", "numbers") if key in (*TOKEN_MASKS, "attention_mask") else ("iu", "integers")
    if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype.kind not in kinds:
        raise DatumError(f"{key}: expected a list of {name}, got {row.peek(key)!r:.80}")
    if length not in (None, len(values)):
        raise DatumError(f"{key}: expected {length} values, like input_ids, got {len(values)}")
    return values


def _is_whole(values: Any) -> bool:
    is_float = isinstance(values, np.ndarray) and values.dtype.kind == "f"
    return is_float and bool(np.all((abs(values) < 2**31) & (values == values.round())))


def _require(key: str, values: np.ndarray, valid: np.ndarray, expected: str) -> None:
    if not valid.all():
        raise DatumError(f"{key}[{valid.argmin()}]: expected {expected}, got {values[valid.argmin()]}")
