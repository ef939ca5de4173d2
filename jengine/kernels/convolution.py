"""A short causal convolution of each feature, followed by SiLU. It sees no token of an earlier Datum."""

import jax
import jax.numpy as jnp

from jengine.kernels.recompute import keeping_inputs


def scan(earlier: jax.Array, starts: jax.Array, x: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The outputs for [tokens, heads, features], and the next call's `earlier`.

    `weight` is [heads, features, taps], and its last tap meets the token itself. `earlier` is the float32
    [heads, taps - 1, features] inputs before the first token.
    """
    earlier = earlier.swapaxes(0, 1)
    # Which Datum each token is in. The one that goes on from the last call is 0.
    datums = jnp.pad(jnp.cumsum(starts), (len(earlier), 0))
    tail = jnp.concatenate([earlier, x])[len(x) :]
    tail = jnp.where((datums[len(x) :] == datums[-1])[:, None, None], tail, 0)
    return keeping_inputs(_convolve)(earlier, datums, x, weight), tail.swapaxes(0, 1)


def over_datums(starts: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
    """The outputs of packed Datums, each of which begins at one of the `starts`."""
    heads, features, taps = weight.shape
    return scan(jnp.zeros((heads, taps - 1, features), jnp.float32), starts, x, weight)[0]


def _convolve(earlier: jax.Array, datums: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
    tokens, joined = len(x), jnp.concatenate([earlier, x])
    total = jnp.zeros(x.shape, jnp.float32)
    for tap in range(weight.shape[-1]):
        visible = datums[tap : tap + tokens] == datums[-tokens:]
        total += jnp.where(visible[:, None, None], joined[tap : tap + tokens], 0) * weight[None, ..., tap]
    return jax.nn.silu(total).astype(x.dtype)
