"""Run the user's optimizer on the trainable tensors alone."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import optax

from jengine.model import Tensors


def on_trainable(
    optimizer: optax.GradientTransformation, names: Collection[str]
) -> optax.GradientTransformationExtraArgs:
    """Other tensors get no moments and no weight decay, and leave with an update of zero."""
    optimizer = optax.with_extra_args_support(optimizer)

    def select(params: Tensors) -> Tensors:
        return {name: params[name] for name in names}

    def update(updates: Tensors, state: Any, params: Tensors, *, value: Any, **_: Any) -> Any:
        updates, state = optimizer.update(updates, state, select(params), value=value)
        return {name: updates[name] if name in updates else jnp.zeros_like(x) for name, x in params.items()}, state

    return optax.GradientTransformationExtraArgs(lambda params: optimizer.init(select(params)), update)
