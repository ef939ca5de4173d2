"""Mamba-2's state space, a chunk of tokens at a time (Dao and Gu, 2024, "Transformers are SSMs").

It is linear attention with a decay. The paper's C, B and Δ·x are the queries, keys and values. Each head has a
float32 state S, which a token decays, adds to and reads:

    S ← exp(log_decay) · S + k · vᵀ
    out = Sᵀq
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


class StateSpaceInputs(NamedTuple):
    """Each group serves a run of heads."""

    q: jax.Array  # [tokens, groups, state_size]
    k: jax.Array  # [tokens, groups, state_size]
    v: jax.Array  # [tokens, heads, head_dim]
    log_decay: jax.Array  # [tokens, heads], float32 and at most 0.


def over_datums(starts: jax.Array, inputs: StateSpaceInputs) -> jax.Array:
    """The outputs of packed Datums, each of which begins at one of the `starts`."""
    (groups, state_size), (heads, head_dim) = inputs.k.shape[1:], inputs.v.shape[1:]
    suits = not jla.state_space_obstacle(inputs.v.dtype, state_size, head_dim)
    if suits and gate.allows(jla.STATE_SPACE, groups, heads, state_size, head_dim):
        return checkpoint_name(jla.state_space(starts, inputs), EXPENSIVE)
    return scan(jnp.zeros((heads, state_size, head_dim), jnp.float32), starts, inputs)[0]


def log_kernel(state_size: int, head_dim: int, device: Any, dtype: jnp.dtype, *_: Any) -> None:
    if not (obstacle := jla.state_space_obstacle(dtype, state_size, head_dim, device)):
        logger.info("Mamba-2 runs on jax-linear-attention's kernels")
    elif device.platform == "gpu":
        logger.warning("Mamba-2 runs on the slow portable kernel: the fast one %s", obstacle)


def scan(state: jax.Array, starts: jax.Array, inputs: StateSpaceInputs) -> tuple[jax.Array, jax.Array]:
    """The [tokens, heads, head_dim] outputs, and the [heads, state_size, head_dim] state after the last token."""
    return chunks.scan(_block, state, starts, inputs)


def _block(state: jax.Array, inputs: StateSpaceInputs) -> tuple[jax.Array, jax.Array]:
    """Axes: chunk c, group g, head h, tokens i and j of a chunk, key feature k, value feature v."""
    product = functools.partial(chunks.product, inputs.v.dtype)
    for_each_head = functools.partial(jnp.repeat, repeats=inputs.v.shape[2] // inputs.k.shape[2], axis=1)

    q, k, v, log_decay = (x.swapaxes(1, 2) for x in inputs)
    from_start = jnp.exp(jnp.cumsum(log_decay, axis=-1))[..., None]  # [c, h, i, 1]
    between = chunks.decay_between(log_decay)  # [c, h, i, j]

    def advance(state: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
        written, whole_decay = chunk
        return whole_decay * state + written, state

    written = product("chjk,chjv->chkv", for_each_head(k), between[:, :, -1, :, None] * v)
    state, before = lax.scan(advance, state, (written, from_start[:, :, -1:]))
    scores = between * for_each_head(product("cgik,cgjk->cgij", q, k))
    out = from_start * product("chik,chkv->chiv", for_each_head(q), before) + product("chij,chjv->chiv", scores, v)
    return state, out.astype(inputs.v.dtype).swapaxes(1, 2)
