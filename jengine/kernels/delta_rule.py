"""The gated delta rule, a chunk of tokens at a time (Yang et al., 2024, "Gated Delta Networks").

Each head has a float32 state S. A token decays it, corrects what it holds for the token's key, and reads it:

    S ← exp(log_decay) · S
    S ← S + k · beta · (v - Sᵀk)ᵀ
    out = Sᵀq

Queries and keys are first scaled to length 1, and queries are then divided by √key_dim.
"""

import logging
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels import gate, jla
from jengine.kernels.matmul import EXPENSIVE, einsum

logger = logging.getLogger(__name__)
CHUNK = 64
# The backward pass makes the intermediate values again, for this many chunks at a time.
_CHUNKS_AT_ONCE = 32
# A Datum's first token forgets the state through this decay, whose exponential is exactly 0.
_FORGET = -1e4
L2_EPS = 1e-6


class DeltaInputs(NamedTuple):
    """Each key head serves a run of value heads."""

    q: jax.Array  # [tokens, key heads, key_dim]
    k: jax.Array  # [tokens, key heads, key_dim]
    v: jax.Array  # [tokens, heads, value_dim]
    log_decay: jax.Array  # [tokens, heads], float32 and at most 0.
    beta: jax.Array  # [tokens, heads], float32.


def over_datums(starts: jax.Array, inputs: DeltaInputs) -> jax.Array:
    """The outputs of packed Datums, each of which begins at one of the `starts`."""
    (key_heads, key_dim), (heads, value_dim) = inputs.k.shape[1:], inputs.v.shape[1:]
    suits = not jla.obstacle(inputs.v.dtype, key_dim, value_dim)
    if suits and gate.allows(jla.CHECK_NAME, key_heads, heads, key_dim, value_dim):
        return checkpoint_name(jla.delta_rule(starts, inputs), EXPENSIVE)
    return scan(jnp.zeros((heads, key_dim, value_dim), jnp.float32), starts, inputs)[0]


def log_kernel(key_dim: int, value_dim: int, device: Any, dtype: jnp.dtype, *_: Any) -> None:
    if not (obstacle := jla.obstacle(dtype, key_dim, value_dim, device)):
        logger.info("Gated DeltaNet runs on jax-linear-attention's kernels")
    elif device.platform == "gpu":
        logger.warning("Gated DeltaNet runs on the slow portable kernel: the fast one %s", obstacle)


def scan(state: jax.Array, starts: jax.Array, inputs: DeltaInputs) -> tuple[jax.Array, jax.Array]:
    """The [tokens, heads, value_dim] outputs, and the [heads, key_dim, value_dim] state after the last token."""
    tokens = len(starts)
    chunk = min(CHUNK, tokens)
    blocks = math.ceil(tokens / (chunk * _CHUNKS_AT_ONCE))
    chunks = math.ceil(tokens / (chunk * blocks))

    def by_block(x: jax.Array) -> jax.Array:
        # A token of zeros leaves the state as it is.
        x = jnp.pad(x, [(0, blocks * chunks * chunk - tokens)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(blocks, chunks, chunk, *x.shape[1:])

    def advance(state: jax.Array, block: DeltaInputs) -> tuple[jax.Array, jax.Array]:
        return jax.checkpoint(_block, prevent_cse=False)(checkpoint_name(state, EXPENSIVE), block)

    inputs = inputs._replace(log_decay=jnp.where(starts[:, None], _FORGET, inputs.log_decay))
    state, out = lax.scan(advance, state, jax.tree.map(by_block, inputs))
    return checkpoint_name(out.reshape(-1, *out.shape[3:])[:tokens], EXPENSIVE), state


def _block(state: jax.Array, inputs: DeltaInputs) -> tuple[jax.Array, jax.Array]:
    """Axes: chunk c, head h, tokens i and j of a chunk, key feature k, value feature v."""
    dtype, group = inputs.v.dtype, inputs.v.shape[2] // inputs.k.shape[2]

    def product(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return einsum(equation, a.astype(dtype), b.astype(dtype), jnp.float32)

    q, k, v, log_decay, beta = (x.swapaxes(1, 2) for x in inputs)
    q, k = (jnp.repeat(_unit(x), group, axis=1) for x in (q, k))
    q, beta = q * q.shape[-1] ** -0.5, beta[..., None]
    from_start = jnp.exp(jnp.cumsum(log_decay, axis=-1))[..., None]  # [c, h, i, 1]
    between = _decay_between(log_decay)  # [c, h, i, j]

    # A token's correction depends on the earlier ones of its chunk, which is a triangular system.
    inverse = _inverse(beta * between * product("chik,chjk->chij", k, k))
    written = product("chij,chjv->chiv", inverse, beta * v)
    erasing = product("chij,chjk->chik", inverse, beta * from_start * k)

    def advance(state: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        written, erasing, keys_at_end, whole_decay = chunk
        corrections = written - product("hik,hkv->hiv", erasing, state)
        return whole_decay * state + product("hik,hiv->hkv", keys_at_end, corrections), (state, corrections)

    by_chunk = written, erasing, between[:, :, -1, :, None] * k, from_start[:, :, -1:]
    state, (before, corrections) = lax.scan(advance, state, by_chunk)
    scores = between * product("chik,chjk->chij", q, k)
    out = product("chik,chkv->chiv", from_start * q, before) + product("chij,chjv->chiv", scores, corrections)
    return state, out.astype(dtype).swapaxes(1, 2)


@jax.custom_jvp
def _inverse(system: jax.Array) -> jax.Array:
    """Of the identity plus what lies below the diagonal. Each step joins pairs of inverted blocks.

    JAX's own triangular solve hangs on a mesh of CPU devices.
    """
    i, j = jnp.indices(system.shape[-2:])
    inverse = jnp.broadcast_to(jnp.eye(system.shape[-1]), system.shape)
    for step in range((system.shape[-1] - 1).bit_length()):
        joining = (i > j) & ((i ^ j) >> step == 1)
        inverse -= _around(inverse, jnp.where(joining[None, None], system, 0))
    return inverse


_inverse.defjvps(lambda change, inverse, _: -_around(inverse, jnp.tril(change, -1)))


def _around(outer: jax.Array, inner: jax.Array) -> jax.Array:
    return jnp.matmul(jnp.matmul(outer, inner, precision="highest"), outer, precision="highest")


def _unit(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + L2_EPS)


def _decay_between(log_decay: jax.Array) -> jax.Array:
    """[..., i, j]: how much of what token j wrote is left at token i.

    Each entry sums its own terms. A difference of two running sums would round by the size of all that came before,
    and so make a Datum's result depend on its place in the chunk.
    """
    i, j = jnp.indices((log_decay.shape[-1],) * 2)[:, None, None]
    sums = jnp.cumsum(jnp.where(i > j, log_decay[..., None], 0.0), axis=-2)
    return jnp.where(i >= j, jnp.exp(sums), 0.0)
