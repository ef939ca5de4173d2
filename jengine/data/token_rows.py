"""A row that is already tokenised. Its ids are trained on exactly as they are."""

from typing import Any

import numpy as np

from jengine.data.messages import parse_json_text
from jengine.data.readers.rows import Row
from jengine.datum import try_array
from jengine.errors import DatumError

_MASKS = ("weights", "loss_mask", "completion_mask", "assistant_masks")
TOKEN_COLUMNS = ("input_ids", "target_tokens", "labels", "attention_mask", *_MASKS)
_IGNORED = -100


def as_tokens(row: Row) -> Row:
    """`tokens` and `weights`, each with an entry for every token."""
    if row.get("side") == "rejected":  # As `jengine inspect --json` marks it.
        raise DatumError("these ids are the rejected side of a preference pair; train on the file that it came from")
    ids = _numbers(row, "input_ids", None)
    given = {key: _numbers(row, key, len(ids)) for key in TOKEN_COLUMNS[1:] if row.get(key) is not None}
    targets = given.get("target_tokens", ids)
    weights = np.ones(len(ids), np.float32)
    for key in _MASKS:
        if (mask := given.get(key)) is not None:
            _require(key, mask, (mask >= 0) & (mask < 1e18), "a finite weight that is not negative")
            weights *= mask
    if (labels := given.get("labels")) is not None:
        _require("labels", labels, (labels == targets) | (labels == _IGNORED), f"the token, not shifted, or {_IGNORED}")
        weights *= labels != _IGNORED
    real = given.get("attention_mask", np.ones(len(ids))) != 0
    ids, targets, weights = ids[real], targets[real], weights[real]
    if "target_tokens" in given:  # A Datum, as `jengine inspect --json` prints it.
        _require("target_tokens", targets, targets[:-1] == ids[1:], "the next of input_ids")
        ids = np.append(ids, targets[-1:])
        weights = np.append(np.float32(0), weights)
    _require("input_ids", ids, (ids >= 0) & (ids < 2**31), "a token id")
    return {"tokens": ids.astype(np.int32), "weights": weights}


def _numbers(row: Row, key: str, length: int | None) -> np.ndarray:
    values = try_array(parse_json_text(row[key], key))
    if _is_whole(values):
        values = values.astype(int)  # Such as 7.0, from a table.
    kinds, name = ("biuf", "numbers") if key in (*_MASKS, "attention_mask") else ("iu", "integers")
    if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype.kind not in kinds:
        raise DatumError(f"{key}: expected a list of {name}, got {row[key]!r:.80}")
    if length not in (None, len(values)):
        raise DatumError(f"{key}: expected {length} values, like input_ids, got {len(values)}")
    return values


def _is_whole(values: Any) -> bool:
    is_float = isinstance(values, np.ndarray) and values.dtype.kind == "f"
    return is_float and bool(np.all((abs(values) < 2**31) & (values == values.round())))


def _require(key: str, values: np.ndarray, valid: np.ndarray, expected: str) -> None:
    if not valid.all():
        raise DatumError(f"{key}[{valid.argmin()}]: expected {expected}, got {values[valid.argmin()]}")
