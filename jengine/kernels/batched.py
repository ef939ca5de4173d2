"""Grouped matrix products as batched ones, in which each tile of rows meets a copy of its group's weights.

Every tile is multiplied, in use or not, so no loop's length depends on the routing and the host never waits for it.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jengine.kernels.matmul import einsum

# What the copies of one batch of tiles may take.
_BATCH_BYTES = 2**28
# Copying a tile's weights takes as long as multiplying about this many rows: a GPU's ratio of FLOPs to bytes.
_COPY_ROWS = 256


def tile_rows(rows_a_group: int) -> int:
    """Each tile costs a copy and each group a tile of padding. Their sum is least at the geometric mean."""
    return min(1 << (math.isqrt(_COPY_ROWS * max(rows_a_group, 1)).bit_length() - 1), 1024)


def matmul(tiles: jax.Array, weights: jax.Array, owners: jax.Array, *, transposed: bool) -> jax.Array:
    """See `grouped.matmul`. `tiles` is [tiles, rows, in], and the result [tiles, rows, out]."""

    def visit(start: jax.Array, _: jax.Array, size: int, out: jax.Array) -> jax.Array:
        rows, groups = (lax.dynamic_slice_in_dim(x, start, size) for x in (tiles, owners))
        copies = weights.at[groups].get(mode="promise_in_bounds", indices_are_sorted=True)
        product = einsum("tri,toi->tro" if transposed else "tri,tio->tro", rows, copies, out.dtype)
        return lax.dynamic_update_slice_in_dim(out, product, start, 0)

    out = jnp.zeros((*tiles.shape[:2], weights.shape[1 if transposed else 2]), tiles.dtype)
    return _in_batches(visit, out, _bytes_each(weights), (tiles, out))


def outer(left: jax.Array, right: jax.Array, owners: jax.Array, bounds: jax.Array) -> jax.Array:
    """See `grouped.outer`. `left` and `right` are [tiles, rows, width]."""
    count = len(bounds) - 1

    def visit(start: jax.Array, first_new: jax.Array, size: int, out: jax.Array) -> jax.Array:
        lefts, rights, groups = (lax.dynamic_slice_in_dim(x, start, size) for x in (left, right, owners))
        # An index outside the groups drops a tile: one that is not in use may hold NaN.
        numbers = start + jnp.arange(size)
        groups = jnp.where(numbers < first_new, -1, jnp.where(numbers < bounds[-1], groups, count))
        terms = einsum("trm,trn->tmn", lefts, rights, jnp.float32)
        return out.at[groups].add(terms, mode="drop", indices_are_sorted=True, wrap_negative_indices=False)

    out = jnp.zeros((count, left.shape[2], right.shape[2]), jnp.float32)
    return _in_batches(visit, out, _bytes_each(out), (left, right))


def _in_batches(
    visit: Callable[..., jax.Array], out: jax.Array, matrix_bytes: int, tiled: tuple[jax.Array, ...]
) -> jax.Array:
    """Call `visit(start, first new tile, size, out)` on equal batches. The last is moved back to end at the edge."""
    count = len(tiled[0])
    if count * matrix_bytes <= _BATCH_BYTES:
        return visit(0, 0, count, out)
    most = max(_BATCH_BYTES // (matrix_bytes + sum(map(_bytes_each, tiled))), 1)
    batches = math.ceil(count / most)
    size = math.ceil(count / batches)
    return lax.fori_loop(
        0, batches, lambda n, out: visit(jnp.minimum(n * size, count - size), n * size, size, out), out
    )


def _bytes_each(x: jax.Array) -> int:
    return math.prod(x.shape[1:]) * x.dtype.itemsize
