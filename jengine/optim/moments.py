"""An optimizer's state in half the memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jengine.errors import require_optimizer


class RoundedState(NamedTuple):
    steps: jax.Array
    inner_state: Any


def bfloat16_moments(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, with the matrices of its state held in bfloat16 between steps. It still computes in float32.

    Rounding is stochastic (arXiv:2010.06192). Rounded to nearest, a second moment with b2 = 0.999 would never decay.

    Args:
        optimizer: Any Optax transformation, such as `optax.adamw(1e-5)`.
    """
    require_optimizer(optimizer)
    optimizer = optax.with_extra_args_support(optimizer)

    def init(params: Any) -> RoundedState:
        state = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if _rounds(x) else x, optimizer.init(params))
        return RoundedState(jnp.zeros((), jnp.int32), state)

    def update(updates: Any, state: RoundedState, params: Any = None, **extra_args: Any) -> tuple[Any, RoundedState]:
        wide = jax.tree.map(lambda x: x.astype(jnp.float32) if _rounds(x) else x, state.inner_state)
        updates, wide = optimizer.update(updates, wide, params, **extra_args)
        # One draw a step is enough for each entry to be right on average, and is the same on every mesh.
        noise = jax.random.bits(jax.random.key(state.steps), dtype=jnp.uint32) >> 16
        narrow = jax.tree.map(lambda x: _rounded(x, noise) if _rounds(x) else x, wide)
        return updates, RoundedState(optax.safe_increment(state.steps), narrow)

    return optax.GradientTransformationExtraArgs(init, update)


def _rounds(x: Any) -> bool:
    return jnp.ndim(x) > 1 and jnp.issubdtype(x.dtype, jnp.floating)


def _rounded(x: jax.Array, noise: jax.Array) -> jax.Array:
    """A bfloat16 is the upper half of a float32, so noise in the lower half carries into it by chance."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    bits += jnp.where(jnp.isnan(x), 0, noise)  # A GPU's NaN would carry into the sign, and become 0.
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)
