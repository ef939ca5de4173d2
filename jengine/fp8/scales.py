"""The scales: the Optax link that advances them, and the cast of the weights by them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jengine.kernels.fp8 import E4M3, E5M2, GRADIENT, INPUT, WEIGHT, cast, largest, scale_for
from jengine.model import Tensors

# How far a step may exceed the history before it saturates. e5m2 has range to spare, and gradients have spikes.
INPUT_HEADROOM, GRADIENT_HEADROOM = 2, 16


class Names(NamedTuple):
    """One layer's tensors."""

    scales: str
    history: str | None
    weights: dict[str, str]  # By path in the layer, in the order of the rows.


def scales_for(maxima: jax.Array) -> jax.Array:
    inputs, gradients = INPUT_HEADROOM * maxima[:, INPUT], GRADIENT_HEADROOM * maxima[:, GRADIENT]
    return jnp.stack([scale_for(inputs, E4M3), scale_for(maxima[:, WEIGHT], E4M3), scale_for(gradients, E5M2)], axis=1)


def advance_scales(layers: Sequence[Names]) -> optax.GradientTransformationExtraArgs:
    """Scale each weight as this step leaves it, and inputs and gradients by their largest values in recent steps."""

    def update(updates: Tensors, state: Any, params: Tensors, *, maxima: Tensors, **_: Any) -> Any:
        new = {}
        for names in layers:
            recent = jnp.zeros_like(params[names.scales])
            if names.history is not None:
                history = jnp.concatenate([maxima[names.scales][..., None], params[names.history][..., :-1]], axis=-1)
                new[names.history], recent = history, history.max(axis=-1)
            weights = [largest(params[x] + updates[x]) if x in params else 0.0 for x in names.weights.values()]
            recent = recent.at[:, WEIGHT].set(jnp.array(weights))
            # What was not seen, or was all zeros, tells nothing.
            new[names.scales] = jnp.where(recent > 0, scales_for(recent), params[names.scales])
        return updates | new, state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)


def cast_weight(scales: str, row: int, name: str, masters: Tensors) -> jax.Array:
    return cast(masters[name], masters[scales][row, WEIGHT], E4M3)
