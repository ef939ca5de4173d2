"""Clip by a global norm that is already known, which saves a pass over the gradients."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jengine.model import Tensors


def clip_by_known_norm(max_norm: float | None) -> optax.GradientTransformationExtraArgs:
    def update(updates: Tensors, state: Any, params: Any = None, *, grad_norm: jax.Array, **_: Any) -> Any:
        if max_norm is None:
            return updates, state
        factor = max_norm / jnp.maximum(grad_norm, max_norm)
        return {name: update * factor for name, update in updates.items()}, state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)
