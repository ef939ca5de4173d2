"""Turn the accumulator's summed gradient into the gradient of its weighted mean."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jengine.model import Tensors


def divide(gradients: Tensors, weight_sum: jax.Array) -> Tensors:
    divisor = jnp.where(weight_sum > 0, weight_sum, 1.0)
    return {name: gradient / divisor for name, gradient in gradients.items()}


def divide_by_weight_sum() -> optax.GradientTransformationExtraArgs:
    def update(updates: Tensors, state: Any, params: Any = None, *, weight_sum: jax.Array, **_: Any) -> Any:
        return divide(updates, weight_sum), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)
