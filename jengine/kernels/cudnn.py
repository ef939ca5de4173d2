"""Causal attention on cuDNN, over a micro-batch's table of segments.

A table with one slot lists equal rows, and one with `PACKED_SLOTS` packed Datums. One with `BUCKET_SLOTS` lists equal
rows too, but each micro-batch has its own length for them, one of `bucket_lengths`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels.cudnn_graph import Graph, consecutive_starts
from jengine.kernels.matmul import EXPENSIVE

PACKED_SLOTS, BUCKET_SLOTS = (4, 16, 32), 64
# cuDNN's time and workspace grow with the slots times a device's tokens, so a long micro-batch has fewer slots.
MOST_CELLS = 32 * 8192
# Shorter rows would only add graphs to compile.
SHORTEST_ROW = 128


def bucket_lengths(tokens: int, rows: int) -> list[int]:
    """The lengths that the rows of a [rows, BUCKET_SLOTS] table may have, longest first. All are even."""
    lengths = [tokens // rows]
    while lengths[-1] % 4 == 0 and lengths[-1] // 2 >= max(SHORTEST_ROW, lengths[0] / BUCKET_SLOTS):
        lengths.append(lengths[-1] // 2)
    return lengths


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float, window: int | None = None
) -> jax.Array:
    """See `Attention.apply`."""
    return _attention(scale, window, False, q, k, v, segments)[0]


def for_sinks(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float, window: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """See `Attention.apply_for_sinks`."""
    return _attention(scale, window, True, q, k, v, segments)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _attention(scale: float, window: int | None, sinks: bool, *inputs: Any) -> Any:
    return _forward(scale, window, sinks, *inputs)[0]


def _forward(
    scale: float, window: int | None, sinks: bool, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array
) -> tuple[Any, Any]:
    results = _call(Graph.forward, segments, scale, window, q, k, v)
    out, logsumexp = (checkpoint_name(x, EXPENSIVE) for x in results)
    return (out, logsumexp), (q, k, v, segments, out, logsumexp)


def _backward(scale: float, window: int | None, sinks: bool, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    q, k, v, segments, out, logsumexp = saved
    d_out, d_logsumexp = cotangents
    if sinks:
        out = _shifted(out, d_out, d_logsumexp)
    return *_call(Graph.backward, segments, scale, window, q, k, v, logsumexp, out, d_out), None


_attention.defvjp(_forward, _backward)


def _call(method: Callable[..., Any], segments: jax.Array, scale: float, window: int | None, *arrays: jax.Array) -> Any:
    """Call a method of the graph that this micro-batch's table needs."""
    tokens, (rows, slots) = len(arrays[0]), segments.shape
    if slots == 1:
        return method(Graph(rows, scale, True, window), *arrays)
    if slots != BUCKET_SLOTS:
        return method(Graph(rows, scale, True, window, segments, consecutive_starts(segments)), *arrays)
    lengths = bucket_lengths(tokens, rows)
    branches = [functools.partial(method, Graph(tokens // length, scale, True, window)) for length in lengths]
    return lax.switch(jnp.argmax(jnp.array(lengths) == segments[0, 0]), branches, *arrays)


def _shifted(out: jax.Array, d_out: jax.Array, d_logsumexp: jax.Array) -> jax.Array:
    """An output with which cuDNN's backward pass also gives the gradient through the log-sum-exp.

    A score's gradient is p · (dp - d_out · out + d_logsumexp), and cuDNN reads `out` only for that dot product.
    So `out` moves along `d_out` until the product has fallen by `d_logsumexp`. With a sink it moves less than its size.
    """
    # Scaled to at most 1, so that the squares of a tiny gradient do not vanish.
    largest = jnp.abs(d_out).max(axis=2, keepdims=True).astype(jnp.float32)
    largest = jnp.where(largest > 0, largest, 1)
    direction = d_out / largest
    squares = jnp.maximum(jnp.square(direction).sum(axis=2, keepdims=True), 1)
    return (out - d_logsumexp[..., None] / largest / squares * direction).astype(out.dtype)
