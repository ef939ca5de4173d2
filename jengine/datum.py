"""One training sample."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, Literal, TypeGuard

import numpy as np

from jengine.errors import DatumError, require_choice

Weighting = Literal["token", "sample", "sqrt"]
_WEIGHTING_EXPONENTS = {"token": 0.0, "sample": 1.0, "sqrt": 0.5}


class Layout(enum.Enum):
    """How a loss input relates to the tokens of its Datum."""

    PER_TOKEN = "per_token"
    PER_DATUM = "per_datum"
    REPLICATED = "replicated"


@dataclasses.dataclass(frozen=True, eq=False)
class Datum:
    """A sample: what the model sees, and what only the loss sees.

    Its contents are checked when it reaches the engine, where an error can say which Datum is at fault.

    Args:
        model_inputs: `input_ids`, and for some models images or recorded routes.
        loss_fn_inputs: `weights`, with a number for each token, and whatever the loss reads, such as `target_tokens`.
        loss_fn_input_layouts: The Layout of each loss input whose shape does not tell it.
        loss_fn_input_pad_values: What a per-token input holds on padding, where that is not 0.
    """

    model_inputs: Mapping[str, Any]
    loss_fn_inputs: Mapping[str, Any]
    loss_fn_input_layouts: Mapping[str, Layout] | None = None
    loss_fn_input_pad_values: Mapping[str, bool | int | float] | None = None

    def __post_init__(self) -> None:
        for field in ("model_inputs", "loss_fn_inputs"):
            if isinstance(values := getattr(self, field), Mapping):
                object.__setattr__(self, field, {name: try_array(value) for name, value in values.items()})

    @classmethod
    def from_tokens(cls, tokens: Any, weights: Any = None) -> "Datum":
        """A sample that predicts each token from those before it.

        Args:
            tokens: At least two ids. All but the last are the inputs, and all but the first the targets.
            weights: How much each token counts as a target. It may leave out the first token. By default, all 1.
        """
        tokens = try_array(tokens)
        if not _is_vector(tokens) or len(tokens) < 2:
            raise DatumError(f"tokens: expected a flat sequence of at least 2 ids, got {_describe(tokens)}")
        count = len(tokens) - 1
        weights = np.ones(count, np.float32) if weights is None else try_array(weights)
        if not _is_vector(weights) or len(weights) not in (count, count + 1):
            raise DatumError(
                f"weights: expected {count + 1} values (one a token) or {count} (one a target), "
                f"got {_describe(weights)}"
            )
        return cls({"input_ids": tokens[:-1]}, {"target_tokens": tokens[1:], "weights": weights[-count:]})

    def weighted(self, by: Weighting) -> "Datum":
        """Divide the weights by 1 ("token"), n ("sample") or √n ("sqrt"), for n targets of non-zero weight."""
        require_choice("weighting", by, _WEIGHTING_EXPONENTS)
        weights = self.loss_fn_inputs.get("weights")
        if not _is_vector(weights):
            raise DatumError(f"weights: expected one number a token, got {_describe(weights)}")
        divisor = max(int(np.count_nonzero(weights)), 1) ** _WEIGHTING_EXPONENTS[by]
        scaled = (weights / divisor).astype(np.float32)
        return dataclasses.replace(self, loss_fn_inputs={**self.loss_fn_inputs, "weights": scaled})


def try_array(value: Any) -> Any:
    try:
        return np.asarray(value)
    except (TypeError, ValueError):
        return value


def _is_vector(value: Any) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind not in "OSU"


def _describe(value: Any) -> str:
    return f"{value.dtype} of shape {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__
