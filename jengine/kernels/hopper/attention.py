"""Attention over spans of keys on Hopper, in bfloat16. It needs no workspace, however many Datums are packed."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels.hopper import attention_backward, attention_forward
from jengine.kernels.hopper.attention_plan import TILE, Plan
from jengine.kernels.matmul import EXPENSIVE
from jengine.kernels.spans import Spans


def attention(q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float) -> tuple[jax.Array, jax.Array]:
    """See `Attention.with_logsumexp`. Heads are at most 128 wide."""
    tokens, width = len(q), v.shape[-1]
    q, k, v = (jnp.pad(x, ((0, -len(x) % TILE), (0, 0), (0, -x.shape[-1] % 64))) for x in (q, k, v))
    spans = spans.padded(len(q) - tokens)
    plans = Plan.of(spans, attention_forward.BLOCK), Plan.of(spans.transposed(len(k)), attention_backward.BLOCK)
    # Kept, so that XLA sees that every layer makes the same plans and makes them once.
    plans = jax.tree.map(lambda x: checkpoint_name(x, EXPENSIVE), plans)
    out, logsumexp = _attention(scale, q, k, v, plans)
    return out[:tokens, :, :width], logsumexp.T[:tokens]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(scale: float, q: jax.Array, k: jax.Array, v: jax.Array, plans: tuple[Plan, Plan]) -> Any:
    return _forward(scale, q, k, v, plans)[0]


def _forward(scale: float, q: jax.Array, k: jax.Array, v: jax.Array, plans: tuple[Plan, Plan]) -> tuple[Any, Any]:
    out, log_sums = (checkpoint_name(x, EXPENSIVE) for x in attention_forward.forward(q, k, v, plans[0], scale))
    # The kernel's logarithm has base 2.
    return (out, log_sums * math.log(2)), (q, k, v, out, log_sums, plans[1])


def _backward(scale: float, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    q, k, v, out, log_sums, plan = saved
    d_out, d_logsumexp = cotangents
    return *attention_backward.backward(q, k, v, out, log_sums, d_out, d_logsumexp, plan, scale), None


_attention.defvjp(_forward, _backward)
