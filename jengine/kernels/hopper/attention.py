"""Attention over spans of keys on Hopper, in bfloat16. It needs no workspace, however many Datums are packed."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels import indexer
from jengine.kernels.hopper import NARROW_HEADS, attention_backward, attention_forward, wide_attention
from jengine.kernels.hopper.attention_plan import TILE, Plan
from jengine.kernels.matmul import EXPENSIVE
from jengine.kernels.spans import Spans


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float, selection: Any = None
) -> tuple[jax.Array, jax.Array]:
    """See `Attention.with_logsumexp`. Heads are at most 512 wide. A `selection` needs the kernel for wide heads."""
    tokens, width = len(q), v.shape[-1]
    step = wide_attention.FEATURES if _is_wide(q) or selection is not None else 64
    q, k, v = (jnp.pad(x, ((0, -len(x) % TILE), (0, 0), (0, -x.shape[-1] % step))) for x in (q, k, v))
    spans = spans.padded(len(q) - tokens)
    if _is_wide(q):
        sizes = wide_attention.BLOCK, wide_attention.tile_rows(q.shape[2])
        plans = Plan.of(spans, *sizes), Plan.of(spans.transposed(len(k)), *sizes)
    else:
        plans = Plan.of(spans, attention_forward.BLOCK), Plan.of(spans.transposed(len(k)), attention_backward.BLOCK)
    # Kept, so that XLA sees that every layer makes the same plans and makes them once.
    plans = jax.tree.map(lambda x: checkpoint_name(x, EXPENSIVE), plans)
    selection = None if selection is None else indexer.padded(selection, len(k), len(q))
    out, logsumexp = _attention(scale, q, k, v, plans, selection)
    return out[:tokens, :, :width], logsumexp.T[:tokens]


def _is_wide(q: jax.Array) -> bool:
    return q.shape[2] > NARROW_HEADS


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(scale: float, *inputs: Any) -> Any:
    return _forward(scale, *inputs)[0]


def _forward(
    scale: float, q: jax.Array, k: jax.Array, v: jax.Array, plans: tuple[Plan, Plan], selection: Any
) -> tuple[Any, Any]:
    if _is_wide(q):
        results = wide_attention.forward(q, k, v, plans[0], selection, scale)
    else:
        results = attention_forward.forward(q, k, v, plans[0], scale)
    out, log_sums = (checkpoint_name(x, EXPENSIVE) for x in results)
    # The kernel's logarithm has base 2.
    return (out, log_sums * math.log(2)), (q, k, v, out, log_sums, plans, selection)


def _backward(scale: float, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    q, k, v, out, log_sums, plans, selection = saved
    d_out, d_logsumexp = cotangents
    # A score's gradient is p · (dp - expected), and the log-sum-exp adds p times its own.
    expected = jnp.sum(out.astype(jnp.float32) * d_out.astype(jnp.float32), axis=-1).T - d_logsumexp
    if _is_wide(q):
        return *wide_attention.backward(q, k, v, d_out, log_sums, expected, plans, selection, scale), None, None
    return *attention_backward.backward(q, k, v, d_out, log_sums, expected, plans[1], scale), None, None


_attention.defvjp(_forward, _backward)
