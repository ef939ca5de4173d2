"""Attention over a cache that is kept in pages, for sampling.

A pool is [pages, heads, PAGE, head_dim]. A row of a table lists the pages of one sequence in order, so the sequence's
place `p` lies in page `table[row, p // PAGE]`, at offset `p % PAGE`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jengine.kernels import gate
from jengine.kernels.matmul import einsum

PAGE = 32
CHECK_NAME = "paged-attention"
_WIDEST = 512  # Of the heads that the fast kernel takes.
# The pages that the twin reads at a time. A CPU's must stay in its cache, and a GPU waits for the host at each turn.
_CPU_LANES, _GPU_LANES = 16, 256
_UNSEEN = -1e30  # Finite, so that a query that sees nothing makes no NaN.


def empty_pages(count: int, heads: int, head_dim: int, dtype: jax.typing.DTypeLike) -> jax.Array:
    return jnp.zeros((count, heads, PAGE, head_dim), dtype)


def write_pages(pool: jax.Array, x: jax.Array, pages: jax.Array, offsets: jax.Array) -> jax.Array:
    """Store [rows, new, heads, head_dim]: one token at an offset of each page, or whole pages.

    A page number past the end of the pool writes nothing.
    """
    x = x.astype(pool.dtype)
    if x.shape[1] == PAGE:
        return pool.at[pages].set(x.swapaxes(1, 2), mode="drop")
    # The heads are indexed too, because XLA transposes the pool to bring the indexed axes together.
    return pool.at[pages[:, None], jnp.arange(pool.shape[1])[None], offsets[:, None]].set(x.squeeze(1), mode="drop")


def read_pages(pool: jax.Array, table: jax.Array) -> jax.Array:
    """Every place of every row, as [rows, width * PAGE, heads, head_dim]."""
    return _take(pool, table).swapaxes(2, 3).reshape(len(table), -1, pool.shape[1], pool.shape[3])


def paged_attention(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    table: jax.Array,
    first: jax.Array,
    last: jax.Array,
    scale: float,
    visible: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The output and the log-sum-exp of [rows, new, heads, head_dim] queries, each over its places `first` to `last`.

    `visible`, [rows, new, width * PAGE], leaves out more places. A query that sees none gets zeros.
    Places before a row's lowest `first` and after its highest `last` may hold anything, NaN too.
    """
    rows, new, heads, _ = q.shape
    key_heads, width = keys.shape[1], values.shape[3]
    if visible is None and _fast(q, keys, values):
        from jengine.kernels import paged_triton  # Importing Pallas takes a second.

        return paged_triton.attention(q, keys, values, table, first, last, scale)
    grouped = q.reshape(rows, new, key_heads, heads // key_heads, -1).transpose(0, 2, 1, 3, 4)
    out, logsumexp = _portable(grouped, keys, values, table, first, last, scale, visible)
    return out.swapaxes(1, 2).reshape(rows, new, heads, width), logsumexp.swapaxes(1, 2).reshape(rows, new, heads)


def _device() -> Any:
    return jax.sharding.get_abstract_mesh().abstract_device


def _fast(q: jax.Array, keys: jax.Array, values: jax.Array) -> bool:
    widths = q.shape[3], values.shape[3]
    suits = q.dtype == keys.dtype == values.dtype == jnp.bfloat16 and max(widths) <= _WIDEST
    on_card = getattr(_device(), "device_kind", "").startswith("NVIDIA")
    return on_card and suits and gate.allows(CHECK_NAME, q.shape[2], keys.shape[1], *widths)


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def _pages_seen(first: jax.Array, last: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first column of the table that each row reads, and how many it reads."""
    active = last >= first
    end = jnp.where(active, last // PAGE + 1, 0).max(axis=1)
    begin = jnp.where(active, jnp.maximum(first, 0) // PAGE, end[:, None]).min(axis=1)
    return begin, end - begin


@jax.jit(static_argnames="scale")
def _portable(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    table: jax.Array,
    first: jax.Array,
    last: jax.Array,
    scale: float,
    visible: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """An online softmax over one page in each of a few lanes at a time. `q` is [rows, key heads, new, group, dim].

    The rows' pages are laid end to end and cut into lanes of equal length, so the work follows their sum.
    No row is longer than a lane, so no two lanes hold the same row at once (McNaughton's rule).
    """
    rows = len(q)
    lanes = min(rows, _GPU_LANES if getattr(_device(), "platform", None) == "gpu" else _CPU_LANES)
    begin, counts = _pages_seen(first, last)
    ends = jnp.cumsum(counts)
    steps = jnp.maximum(counts.max(), -(-ends[-1] // lanes))

    def read_page(step: jax.Array, state: jax.Array) -> jax.Array:
        item = jnp.arange(lanes) * steps + step
        row = (item[:, None] >= ends[None]).sum(axis=1)  # Past the last row in a lane with nothing left.
        column = item + _take(begin + counts - ends, row)
        page = table.at[row, column].get(mode="clip")
        places = column[:, None, None] * PAGE + jnp.arange(PAGE)[None, None]
        seen = (_take(first, row)[..., None] <= places) & (places <= _take(last, row)[..., None])
        if visible is not None:
            seen &= visible.reshape(rows, q.shape[2], -1, PAGE).at[row, :, column].get(mode="clip")
        v = jnp.where(seen.any(axis=1)[:, None, :, None], _take(values, page), 0).astype(q.dtype)
        scores = einsum("lhngd,lhpd->lhngp", _take(q, row), _take(keys, page).astype(q.dtype), jnp.float32)
        scores = jnp.where(seen[:, None, :, None], scores * scale, -jnp.inf)

        out, total, peak = _parts(_take(state, row))
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, kept = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        out = out * kept + einsum("lhngp,lhpd->lhngd", weights.astype(q.dtype), v, jnp.float32)
        total = total * kept + weights.sum(axis=-1, keepdims=True)
        return state.at[row].set(jnp.concatenate([out, total, new_peak], axis=-1), mode="drop")

    empty = jnp.zeros((*q.shape[:-1], values.shape[3] + 2), jnp.float32).at[..., -1].set(_UNSEEN)
    out, total, peak = _parts(jax.lax.fori_loop(0, steps, read_page, empty))
    idle = total == 0
    total = jnp.where(idle, 1, total)
    return (out / total).astype(q.dtype), jnp.where(idle, 0, peak + jnp.log(total))[..., 0]


def _parts(state: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The weighted sum of values, the sum of the weights, and the largest score. One array takes one scatter."""
    return state[..., :-2], state[..., -2:-1], state[..., -1:]
