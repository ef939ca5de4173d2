"""Losses of whole sequences, for `forward_backward_custom`.

JAX compiles every operation again for a new shape. So all work on arrays of a Datum's own length is done here in
NumPy, forwards and backwards, and the loss sees only shapes that do not follow the lengths.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jengine.batching.shared import SharedDatums, read_datums
from jengine.datum import Datum
from jengine.errors import ConfigError, DatumError

Rows = Sequence[np.ndarray]  # For each Datum, a value for each token.
# What has a gradient: the sums, and the padded values if the loss wants them.
Primals = tuple[jax.Array, jax.Array | None]
_LEAST_WIDTH = 4096


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scores:
    """The model's scores of a call's Datums. The width is 4,096, or the power of two that holds the longest Datum."""

    sums: jax.Array  # [Datums]: Σ weight · log-probability.
    weight_sums: jax.Array  # [Datums]
    logprobs: jax.Array | None  # [Datums, width], with 0 after a Datum's end. None with `padded=False`.
    weights: jax.Array | None  # The same.

    @classmethod
    def of(cls, weights: Rows, values: Rows, *, padded: bool) -> "Scores":
        return _scores(weights, _primals(weights, values, padded))

    def pad(self, rows: Sequence[Any]) -> jax.Array:
        """An array for each Datum, such as one of its per-token inputs, padded as `weights` is."""
        if self.weights is None:
            raise ConfigError("scores.pad needs over_sequences(fn, padded=True)")
        count, width = self.weights.shape
        arrays = [np.asarray(row, np.float32) for row in rows]
        if len(arrays) != count or any(x.ndim == 0 or len(x) > width for x in arrays):
            raise DatumError(f"scores.pad: expected an array with a value a token for each of the {count} Datum(s)")
        return jax.device_put(_padded(arrays, width))


class SequenceLoss(abc.ABC):
    """A function of `(datums, logprobs)` that works through the Datums' `Scores`."""

    compares_datums = True  # So that `forward_backward` refuses it.
    padded = False

    @abc.abstractmethod
    def of_scores(self, scores: Scores, datums: Any) -> Any:
        """`(loss_sum, weight_sum)`, and optionally a dict of sums to report."""

    def __call__(self, datums: Any, logprobs: Sequence[jax.Array]) -> Any:
        """For a call from another loss. The engine takes `gradient`, which needs no JAX array for each Datum."""
        weights = [np.asarray(datum.loss_fn_inputs["weights"], np.float32) for datum in every_datum(datums)]
        if len(logprobs) != len(weights):
            raise DatumError(f"expected log-probabilities for each of {len(weights)} Datum(s), got {len(logprobs)}")
        for index, (own, shape) in enumerate(zip(weights, map(np.shape, logprobs), strict=True)):
            if shape[: own.ndim] != own.shape:
                raise DatumError(f"Datum {index}: expected log-probabilities of shape {own.shape}, got {shape}")

        def forward(logprobs: list[jax.Array]) -> Primals:
            return _primals(weights, jax.device_get(logprobs), self.padded)

        def backward(_: None, cotangents: Primals) -> tuple[list[jax.Array]]:
            return (jax.device_put(_pull_back(weights, cotangents)),)

        primals = jax.custom_vjp(forward)
        primals.defvjp(lambda logprobs: (forward(logprobs), None), backward)
        return self.of_scores(_scores(weights, primals(list(logprobs))), datums)

    def gradient(
        self, loss: Callable[[Scores], tuple[jax.Array, Any]], weights: Rows, values: Rows
    ) -> tuple[list[np.ndarray], Any]:
        """The gradient of `loss`'s first result for each Datum's values, and its second result."""
        differentiated = jax.grad(lambda primals: loss(_scores(weights, primals)), has_aux=True)
        cotangents, rest = differentiated(_primals(weights, values, self.padded))
        return _pull_back(weights, cotangents), rest


@dataclasses.dataclass(frozen=True)
class OverSequences(SequenceLoss):
    func: Callable[[Scores, Any], Any]
    padded: bool = True

    def of_scores(self, scores: Scores, datums: Any) -> Any:
        return self.func(scores, datums)


def over_sequences(fn: Callable[[Scores, Any], Any], *, padded: bool = True) -> SequenceLoss:
    """A loss of whole sequences for `forward_backward_custom`, for which new lengths compile nothing.

    Args:
        fn: `(scores, datums)` to `(loss_sum, weight_sum)`, and optionally a dict of sums to report. It runs without
            `jit`, and gets the Datums as they were passed. `scores.sums` (Σ weight · log-probability) and
            `scores.weight_sums` have an entry for each Datum. `scores.logprobs` and `scores.weights` have a row for
            each, padded with 0.
        padded: False leaves out the padded arrays, which saves their memory and time.
    """
    if not callable(fn):
        raise ConfigError(f"over_sequences: expected a function of (scores, datums), got {fn!r}")
    return OverSequences(fn, bool(padded))


def weighted_sums(weights: Rows, values: Rows) -> np.ndarray:
    """Σ weight · value for each Datum. A token of weight 0 may hold anything, even NaN."""
    sums = [np.tensordot(w[w > 0].astype(np.float64), x[w > 0], 1) for w, x in zip(weights, values, strict=True)]
    return np.array(sums, np.float32)


def every_datum(datums: Sequence[Datum] | SharedDatums) -> Sequence[Datum]:
    return read_datums(datums, list(range(len(datums)))) if isinstance(datums, SharedDatums) else datums


def _primals(weights: Rows, values: Rows, padded: bool) -> Primals:
    width = max(_LEAST_WIDTH, 1 << (max(map(len, weights), default=1) - 1).bit_length())
    return jax.device_put((weighted_sums(weights, values), _padded(values, width) if padded else None))


def _scores(weights: Rows, primals: Primals) -> Scores:
    sums, values = primals
    weight_sums = np.array([w.sum(dtype=np.float64) for w in weights], np.float32)
    padded = None if values is None else jax.device_put(_padded(weights, values.shape[1]))
    return Scores(sums, jax.device_put(weight_sums), values, padded)


def _pull_back(weights: Rows, cotangents: Primals) -> list[np.ndarray]:
    d_sums, d_values = jax.device_get(cotangents)
    rows = []
    for index, w in enumerate(weights):
        row = np.zeros((len(w), *d_sums.shape[1:]), np.float32)
        # Only where there is weight: the mean of a Datum without any has a gradient of NaN.
        row[w > 0] = np.multiply.outer(w[w > 0], d_sums[index])
        rows.append(row if d_values is None else row + d_values[index, : len(w)])
    return rows


def _padded(rows: Rows, width: int) -> np.ndarray:
    each = rows[0].shape[1:] if rows else ()
    padded = np.zeros((len(rows), width, *each), np.float32)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return padded
