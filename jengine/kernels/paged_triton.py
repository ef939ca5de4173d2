"""Paged attention for NVIDIA cards, in Pallas on Triton.

A block takes one key head of one row, with a tile of the queries that share it. A long row's pages are split among
several blocks, whose results are then merged (as in Flash-Decoding, Dao et al., 2023).
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

Ref = Any
# Rows are split until tokens x key heads x splits reach this. Most rows may be idle, so it is far above a card's size.
_ENOUGH_BLOCKS = 8192
_MOST_SPLITS = 16
_FEWEST_PAGES = 4  # Of a split, so that a short row stays in one block.
_SMALLEST_TILE = 16  # That the tensor cores take.
_TILE_CELLS = 64 * 128  # Of a block's float32 sums, which must stay in registers.
# Triton shares its stages between the table and the pages, so 5 keep two pages in flight. Wide pages leave no room.
_STAGES = {256: 3, 512: 1}
_UNSEEN = -1e30


@jax.jit(static_argnames="scale")
def attention(
    q: jax.Array, keys: jax.Array, values: jax.Array, table: jax.Array, first: jax.Array, last: jax.Array, scale: float
) -> tuple[jax.Array, jax.Array]:
    """See `paged.paged_attention`."""
    rows, new, heads, _ = q.shape
    key_heads, value_width = keys.shape[1], values.shape[3]
    queries, widest = new * heads // key_heads, _padded(max(q.shape[3], value_width))
    tile = min(_padded(queries), 64, _TILE_CELLS // widest)
    splits = min(max(_ENOUGH_BLOCKS // (rows * new * key_heads), 1), _MOST_SPLITS)
    outs, log_sums = pl.pallas_call(
        functools.partial(_kernel, scale * math.log2(math.e), tile),
        out_shape=(
            jax.ShapeDtypeStruct((splits, rows * new * heads, value_width), jnp.float32),
            jax.ShapeDtypeStruct((splits, rows * new * heads), jnp.float32),
        ),
        # Neighbouring rows run together, so the pages of their prompt come from the card's cache.
        grid=(rows, key_heads * pl.cdiv(queries, tile), splits),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=_STAGES.get(widest, 5)),
        name="paged_attention",
    )(q.reshape(-1, q.shape[3]), keys, values, table, first, last)

    peak = log_sums.max(axis=0)
    weights = jnp.exp2(log_sums - peak[None])
    total = weights.sum(axis=0)
    out = (outs * (weights / total[None])[..., None]).sum(axis=0).astype(q.dtype)
    logsumexp = jnp.where(peak > _UNSEEN, (peak + jnp.log2(total)) * math.log(2), 0)
    return out.reshape(rows, new, heads, value_width), logsumexp.reshape(rows, new, heads)


def _padded(size: int) -> int:
    return max(pl.next_power_of_2(size), _SMALLEST_TILE)


def _kernel(
    scale: float, tile: int, q: Ref, keys: Ref, values: Ref, table: Ref, first: Ref, last: Ref, outs: Ref, log_sums: Ref
) -> None:
    """Writes a split's softmax over its own pages, and the base-2 logarithm of its denominator."""
    (rows, new), (_, key_heads, page_size, _) = first.shape, keys.shape
    group = q.shape[0] // (rows * new * key_heads)
    row, split = pl.program_id(0), pl.program_id(2)
    head = lax.rem(pl.program_id(1), key_heads)
    query = lax.div(pl.program_id(1), key_heads) * tile + jnp.arange(tile)
    token, real = lax.div(query, group), query < new * group
    lines = ((row * new + token) * key_heads + head) * group + lax.rem(query, group)

    low = jnp.maximum(triton.load(first.at[row, token], mask=real, other=0), 0)
    high = jnp.minimum(triton.load(last.at[row, token], mask=real, other=-1), table.shape[1] * page_size - 1)
    highest = jnp.where(high >= low, high, -1).max()
    lowest = jnp.where(high >= low, low, highest + 1).min()
    begin, end = lax.div(lowest, page_size), lax.div(highest + page_size, page_size)
    share = jnp.maximum(lax.div(end - begin + outs.shape[0] - 1, outs.shape[0]), _FEWEST_PAGES)
    begin += split * share

    at, mask = _tile_of(q, lines, real)
    own_queries = triton.load(at, mask=mask, other=0)

    def read_page(column: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, total, peak = carry
        page, offsets = jnp.minimum(table[row, column], keys.shape[0] - 1), jnp.arange(page_size)
        places = column * page_size + offsets

        def load(pool: Ref) -> jax.Array:
            # A stale value may be NaN, which a weight of zero would not remove.
            at, mask = _tile_of(pool, offsets, (lowest <= places) & (places <= highest), page, head)
            return triton.load(at, mask=mask, other=0)

        k, v = load(keys), load(values)
        scores = lax.dot_general(own_queries, k, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
        seen = (low[:, None] <= places[None, :]) & (places[None, :] <= high[:, None])
        scores = jnp.where(seen, scores * scale, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, kept = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
        out = out * kept[:, None] + jnp.dot(weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return out, total * kept + weights.sum(axis=1), new_peak

    nothing = jnp.zeros((tile, _padded(values.shape[3])), jnp.float32), jnp.zeros(tile, jnp.float32)
    start = (*nothing, jnp.full(tile, _UNSEEN, jnp.float32))
    out, total, peak = lax.fori_loop(begin, jnp.minimum(begin + share, end), read_page, start)
    total = jnp.where(total == 0, 1, total)
    at, mask = _tile_of(outs, lines, real, split)
    triton.store(at, out / total[:, None], mask=mask)
    triton.store(log_sums.at[split, lines], peak + jnp.log2(total), mask=real)


def _tile_of(ref: Ref, lines: jax.Array, wanted: jax.Array, *leading: jax.Array) -> tuple[Ref, jax.Array]:
    """Some lines of a matrix, padded to a width that Triton takes, and the mask of the cells that count."""
    columns = jnp.arange(_padded(ref.shape[-1]))[None, :]
    return ref.at[*leading, lines[:, None], columns], wanted[:, None] & (columns < ref.shape[-1])
