"""Attention in plain JAX, a block at a time: for CPUs, float32, and GPUs that no faster kernel serves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels import indexer
from jengine.kernels.matmul import EXPENSIVE, einsum
from jengine.kernels.spans import Spans

# Finite, so that a query which sees nothing in a block gives no NaN.
_MASKED = -1e30


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float, selection: Any = None, *, block: int
) -> jax.Array:
    """See `Attention.over_spans` and `Attention.over_selection`."""
    return with_logsumexp(q, k, v, spans, scale, selection, block=block)[0]


def with_logsumexp(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float, selection: Any = None, *, block: int
) -> tuple[jax.Array, jax.Array]:
    """Visits only the blocks in which some query sees some key."""
    tokens, heads, _ = q.shape
    block = min(block, tokens)
    q, k, v = (jnp.pad(x, ((0, -len(x) % block), (0, 0), (0, 0))) for x in (q, k, v))
    grouped = q.reshape(len(q), k.shape[1], heads // k.shape[1], -1)
    selection = None if selection is None else indexer.padded(selection, len(k), len(q))
    out, logsumexp = _attention(scale, block, grouped, k, v, spans.padded(len(q) - tokens), selection)
    return out[:tokens].reshape(tokens, heads, -1), logsumexp[:tokens].reshape(tokens, heads)


# Axes below: q and k tokens, n key heads, g query heads of one key head, d features.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(scale: float, block: int, *inputs: Any) -> Any:
    return _forward(scale, block, *inputs)[0]


def _forward(
    scale: float, block: int, q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, selection: Any
) -> tuple[Any, tuple[Any, ...]]:
    def visit(rows: "_Block", columns: "_Block", carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, top, total = map(rows.read, carry)
        scores = _scores(scale, q, k, spans, selection, rows, columns)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        p, kept = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        new_total = kept * total + p.sum(axis=-1, keepdims=True)
        added = einsum("qngk,knd->qngd", (p / new_total).astype(v.dtype), columns.read(v), out.dtype)
        return tuple(map(rows.write, carry, (kept * total / new_total * out + added, new_top, new_total)))

    # The largest score and the sum stay apart: real models' scores reach thousands, where one log-sum is too coarse.
    zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    empty = jnp.zeros((*q.shape[:-1], v.shape[-1]), jnp.float32), zeros + _MASKED, zeros
    out, top, total = _over_visible_blocks(block, spans, visit, empty)
    out, top, total = (checkpoint_name(x, EXPENSIVE) for x in (out.astype(q.dtype), top, total))
    return (out, top + jnp.log(total)), (q, k, v, spans, selection, out, top, total)


def _backward(scale: float, block: int, saved: tuple[Any, ...], cotangents: Any) -> tuple[Any, ...]:
    q, k, v, spans, selection, out, top, total = saved
    d_out, d_logsumexp = cotangents
    expected = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1)
    # The softmax of one key is constant. Its gradient is set to 0, because the two terms cancel only within rounding.
    several = (spans.first < spans.last).astype(jnp.float32)[:, None, None, None]

    def visit(rows: "_Block", columns: "_Block", carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        dq, dk, dv = carry
        p = jnp.exp(_scores(scale, q, k, spans, selection, rows, columns) - rows.read(top)) / rows.read(total)
        dp = einsum("qngd,knd->qngk", rows.read(d_out), columns.read(v), jnp.float32)
        through_softmax = (dp - rows.read(expected)[..., None]) * rows.read(several)
        ds = (p * (through_softmax + rows.read(d_logsumexp)) * scale).astype(q.dtype)
        return (
            rows.add(dq, einsum("qngk,knd->qngd", ds, columns.read(k), jnp.float32)),
            columns.add(dk, einsum("qngk,qngd->knd", ds, rows.read(q), jnp.float32)),
            columns.add(dv, einsum("qngk,qngd->knd", p.astype(v.dtype), rows.read(d_out), jnp.float32)),
        )

    gradients = _over_visible_blocks(block, spans, visit, tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k, v)))
    return *(gradient.astype(q.dtype) for gradient in gradients), None, None


_attention.defvjp(_forward, _backward)


class _Block:
    """A run of tokens that starts at a traced position."""

    def __init__(self, start: jax.Array, size: int) -> None:
        self.start, self.size = start, size
        self.tokens = start + jnp.arange(size)

    def read(self, x: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.start, self.size)

    def write(self, x: jax.Array, value: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(x, value, self.start, 0)

    def add(self, x: jax.Array, value: jax.Array) -> jax.Array:
        return self.write(x, self.read(x) + value)


def _scores(
    scale: float, q: jax.Array, k: jax.Array, spans: Spans, selection: Any, rows: _Block, columns: _Block
) -> jax.Array:
    keys = columns.tokens[None, :]
    visible = (rows.read(spans.first)[:, None] <= keys) & (keys <= rows.read(spans.last)[:, None])
    if selection is not None:
        words = lax.dynamic_slice_in_dim(selection, rows.start, rows.size, 1)[columns.tokens // indexer.WORD].T
        visible &= (words >> keys % indexer.WORD) & 1 == 1
    scores = einsum("qngd,knd->qngk", rows.read(q), columns.read(k), jnp.float32) * scale
    return jnp.where(visible[:, None, None, :], scores, _MASKED)


def _over_visible_blocks(
    block: int, spans: Spans, visit: Callable[..., tuple[jax.Array, ...]], carry: tuple[jax.Array, ...]
) -> tuple[jax.Array, ...]:
    """One loop over pairs of blocks, each query block from its last key backwards; nested loops compile slower."""

    def last_column(row: jax.Array | int) -> jax.Array:
        return spans.last.at[row + block - 1].get(mode="clip") // block * block

    def body(state: tuple[Any, ...]) -> tuple[Any, ...]:
        row, column, carry = state
        carry = visit(_Block(row, block), _Block(column, block), carry)
        finished = column <= spans.first[row]
        row = jnp.where(finished, row + block, row)
        return row, jnp.where(finished, last_column(row), column - block), carry

    return lax.while_loop(lambda state: state[0] < len(spans.first), body, (0, last_column(0), carry))[2]
