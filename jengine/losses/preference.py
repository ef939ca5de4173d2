"""Direct preference optimisation, for `forward_backward_custom`."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jengine.datum import Datum
from jengine.errors import DatumError
from jengine.losses.settings import Settings

Rows = Sequence[np.ndarray]  # For each Datum, a value for each token.


@dataclasses.dataclass(frozen=True)
class Dpo(Settings):
    """-log sigmoid(β · (chosen's gain - rejected's gain)) for each pair; a gain is Σ w · (logprob - reference's).

    Datums alternate between chosen and rejected, and each has the input `reference_logprobs`.
    A pair without any weight does not count.
    """

    __name__ = "dpo"
    compares_datums = True  # So that `forward_backward` refuses it.
    beta: float = 0.1

    def __call__(
        self, datums: Sequence[Datum], logprobs: Sequence[jax.Array]
    ) -> tuple[jax.Array, int, dict[str, jax.Array]]:
        if len(datums) % 2:
            raise DatumError(f"expected pairs of a chosen and a rejected Datum, got {len(datums)} Datum(s)")
        for index, (datum, found) in enumerate(zip(datums, logprobs, strict=True)):
            given = np.shape(datum.loss_fn_inputs["reference_logprobs"])
            if given != found.shape or found.ndim != 1:
                raise DatumError(f"Datum {index}: reference_logprobs: expected shape {found.shape[:1]}, got {given}")
        weights = [np.asarray(datum.loss_fn_inputs["weights"], np.float32) for datum in datums]
        references, counted = [datum.loss_fn_inputs["reference_logprobs"] for datum in datums], _counted(weights)
        loss, statistics = _loss(_traced_gains(weights, references, logprobs), counted, self.beta)
        return loss, int(counted.sum()), statistics


def differentiate_dpo(
    beta: float, weights: Rows, references: Rows, logprobs: Rows
) -> tuple[list[np.ndarray], tuple[jax.Array, int, dict[str, jax.Array]]]:
    """The gradient of `Dpo`'s loss and what it returns, without a JAX array for each Datum."""
    gains, counted = _gains(weights, references, logprobs), _counted(weights)
    (loss, statistics), d_gains = jax.value_and_grad(_loss, has_aux=True)(gains, counted, beta)
    return _cotangents(weights, d_gains), (loss, int(counted.sum()), statistics)


@jax.jit
def _loss(gains: jax.Array, counted: np.ndarray, beta: float) -> tuple[jax.Array, dict[str, jax.Array]]:
    margins = beta * (gains[::2] - gains[1::2])
    statistics = {"reward_margin": margins.sum(), "reward_accuracy": (margins > 0).sum()}
    return -jax.nn.log_sigmoid(margins).sum(where=counted), statistics


def _counted(weights: Rows) -> np.ndarray:
    weighted = np.array([w.any() for w in weights], bool)
    return weighted[::2] | weighted[1::2]


def _gains(weights: Rows, references: Rows, logprobs: Rows) -> jax.Array:
    """In NumPy, where JAX would compile for every new length."""
    rows = zip(weights, logprobs, references, strict=True)
    gains = [np.sum(w * np.where(w > 0, p - q, 0), dtype=np.float64) for w, p, q in rows]
    return jnp.asarray(np.array(gains, np.float32))


def _cotangents(weights: Rows, d_gains: jax.Array) -> list[np.ndarray]:
    return [w * d for w, d in zip(weights, np.asarray(d_gains), strict=True)]


def _traced_gains(weights: Rows, references: Rows, logprobs: Sequence[jax.Array]) -> jax.Array:
    def forward(logprobs: list[jax.Array]) -> jax.Array:
        return _gains(weights, references, jax.device_get(logprobs))

    def backward(_: None, d_gains: jax.Array) -> tuple[list[jax.Array]]:
        return ([jax.device_put(x) for x in _cotangents(weights, d_gains)],)

    gains = jax.custom_vjp(forward)
    gains.defvjp(lambda logprobs: (forward(logprobs), None), backward)
    return gains(list(logprobs))


dpo = Dpo()
