"""A short causal convolution of each feature, followed by SiLU. It sees no token of an earlier Datum."""

import functools

import jax
import jax.numpy as jnp

from jengine.kernels.recompute import keeping_inputs


def scan(
    earlier: jax.Array,
    starts: jax.Array,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    dilation: int = 1,
) -> tuple[jax.Array, jax.Array]:
    """The outputs for [tokens, heads, features], and the next call's `earlier`.

    `weight` is [heads, features, taps], and its last tap meets the token itself. `bias` is [heads, features].
    `earlier` is the float32 [heads, (taps - 1) · dilation, features] inputs before the first token.
    """
    convolve = keeping_inputs(functools.partial(_convolve, dilation))
    return convolve(earlier, starts, x, weight, bias), _tail(earlier, starts, x)


def over_datums(starts: jax.Array, x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """The outputs of packed Datums, each of which begins at one of the `starts`."""
    heads, features, taps = weight.shape
    return scan(jnp.zeros((heads, taps - 1, features), jnp.float32), starts, x, weight, bias)[0]


def windows(earlier: jax.Array, starts: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `scan`, but it gives the inputs that each tap would meet: [tokens, heads, taps, features] in float32."""
    return jnp.stack(_taps(earlier, starts, x, 1), axis=2), _tail(earlier, starts, x)


def _convolve(
    dilation: int, earlier: jax.Array, starts: jax.Array, x: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> jax.Array:
    total = jnp.zeros(x.shape, jnp.float32) if bias is None else bias[None]
    for tap, met in enumerate(_taps(earlier, starts, x, dilation)):
        total += met * weight[None, ..., tap]
    return jax.nn.silu(total).astype(x.dtype)


def _taps(earlier: jax.Array, starts: jax.Array, x: jax.Array, dilation: int) -> list[jax.Array]:
    joined, datums = _joined(earlier, starts, x)
    runs = (slice(first, first + len(x)) for first in range(0, earlier.shape[1] + 1, dilation))
    return [jnp.where((datums[run] == datums[-len(x) :])[:, None, None], joined[run], 0) for run in runs]


def _tail(earlier: jax.Array, starts: jax.Array, x: jax.Array) -> jax.Array:
    joined, datums = _joined(earlier, starts, x)
    return jnp.where((datums[len(x) :] == datums[-1])[:, None, None], joined[len(x) :], 0).swapaxes(0, 1)


def _joined(earlier: jax.Array, starts: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The earlier and the new inputs, and which Datum each is in. The one that goes on from the last call is 0."""
    return jnp.concatenate([earlier.swapaxes(0, 1), x]), jnp.pad(jnp.cumsum(starts), (earlier.shape[1], 0))
