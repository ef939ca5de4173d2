"""The gated delta rule, a chunk of tokens at a time (Yang et al., 2024, "Gated Delta Networks").

Each head has a float32 state S. A token decays it, corrects what it holds for the token's key, and reads it:

    S ← exp(log_decay) · S
    S ← S + k · beta · (v - Sᵀk)ᵀ
    out = Sᵀq

Queries and keys are first scaled to length 1, and queries are then divided by √key_dim.
"""

import functools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels import chunks, gate, jla
from jengine.kernels.matmul import EXPENSIVE

logger = logging.getLogger(__name__)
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
    suits = not jla.delta_rule_obstacle(inputs.v.dtype, key_dim, value_dim)
    if suits and gate.allows(jla.DELTA_RULE, key_heads, heads, key_dim, value_dim):
        return checkpoint_name(jla.delta_rule(starts, inputs), EXPENSIVE)
    return scan(jnp.zeros((heads, key_dim, value_dim), jnp.float32), starts, inputs)[0]


def log_kernel(key_dim: int, value_dim: int, device: Any, dtype: jnp.dtype, *_: Any) -> None:
    if not (obstacle := jla.delta_rule_obstacle(dtype, key_dim, value_dim, device)):
        logger.info("Gated DeltaNet runs on jax-linear-attention's kernels")
    elif device.platform == "gpu":
        logger.warning("Gated DeltaNet runs on the slow portable kernel: the fast one %s", obstacle)


def scan(state: jax.Array, starts: jax.Array, inputs: DeltaInputs) -> tuple[jax.Array, jax.Array]:
    """The [tokens, heads, value_dim] outputs, and the [heads, key_dim, value_dim] state after the last token."""
    return chunks.scan(_block, state, starts, inputs)


def _block(state: jax.Array, inputs: DeltaInputs) -> tuple[jax.Array, jax.Array]:
    """Axes: chunk c, head h, tokens i and j of a chunk, key feature k, value feature v."""
    dtype, group = inputs.v.dtype, inputs.v.shape[2] // inputs.k.shape[2]
    product = functools.partial(chunks.product, dtype)

    q, k, v, log_decay, beta = (x.swapaxes(1, 2) for x in inputs)
    q, k = (jnp.repeat(_unit(x), group, axis=1) for x in (q, k))
    q, beta = q * q.shape[-1] ** -0.5, beta[..., None]
    from_start = jnp.exp(jnp.cumsum(log_decay, axis=-1))[..., None]  # [c, h, i, 1]
    between = chunks.decay_between(log_decay)  # [c, h, i, j]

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
