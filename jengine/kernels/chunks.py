"""Run a recurrence whose state decays, a chunk of tokens at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels.matmul import EXPENSIVE, einsum

CHUNK = 64
# The backward pass makes the intermediate values again, for this many chunks at a time.
_CHUNKS_AT_ONCE = 32
# A Datum's first token forgets the state through this decay, whose exponential is exactly 0.
_FORGET = -1e4


def scan(
    block: Callable[[jax.Array, Any], tuple[jax.Array, jax.Array]], state: jax.Array, starts: jax.Array, inputs: Any
) -> tuple[jax.Array, jax.Array]:
    """The outputs, and the state after the last token. `inputs` is a NamedTuple with a [tokens, heads] `log_decay`.

    `block(state, inputs)` takes [chunks, tokens of a chunk, ...] inputs, and gives the next state and the outputs.
    """
    tokens = len(starts)
    chunk = min(CHUNK, tokens)
    blocks = math.ceil(tokens / (chunk * _CHUNKS_AT_ONCE))
    chunks = math.ceil(tokens / (chunk * blocks))

    def by_block(x: jax.Array) -> jax.Array:
        # A token of zeros leaves the state as it is.
        x = jnp.pad(x, [(0, blocks * chunks * chunk - tokens)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(blocks, chunks, chunk, *x.shape[1:])

    def advance(state: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        return jax.checkpoint(block, prevent_cse=False)(checkpoint_name(state, EXPENSIVE), inputs)

    inputs = inputs._replace(log_decay=jnp.where(starts[:, None], _FORGET, inputs.log_decay))
    state, out = lax.scan(advance, state, jax.tree.map(by_block, inputs))
    return checkpoint_name(out.reshape(-1, *out.shape[3:])[:tokens], EXPENSIVE), state


def product(dtype: jnp.dtype, equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Of operands that are rounded to the compute type, in float32."""
    return einsum(equation, a.astype(dtype), b.astype(dtype), jnp.float32)


def decay_between(log_decay: jax.Array) -> jax.Array:
    """[chunks, heads, i, j]: how much of what token j wrote is left at token i.

    Each entry sums its own terms. A difference of two running sums would round by the size of all that came before,
    and so make a Datum's result depend on its place in the chunk.
    """
    i, j = jnp.indices((log_decay.shape[-1],) * 2)[:, None, None]
    sums = jnp.cumsum(jnp.where(i > j, log_decay[..., None], 0.0), axis=-2)
    return jnp.where(i >= j, jnp.exp(sums), 0.0)
