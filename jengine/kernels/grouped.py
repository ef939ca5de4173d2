"""Matrix products in which each group of consecutive rows has its own weights.

Groups are padded to whole tiles, so a tile belongs to one group and the cost follows the rows.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jengine.kernels import gate, hopper
from jengine.kernels.matmul import einsum

_HOPPER_TILE, _HOPPER_WIDTH_STEP = 128, 64


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    on_hopper: bool

    @classmethod
    def choose(cls, rows_a_group: int, widths: tuple[int, ...], dtype: jnp.dtype, device: Any = None) -> "Tiling":
        """The portable loop pays for every tile, so its tiles grow with the groups."""
        suits = hopper.serves(dtype, device) and all(x >= _HOPPER_TILE and x % _HOPPER_WIDTH_STEP == 0 for x in widths)
        if suits and gate.allows("hopper-grouped", *widths):
            return cls(_HOPPER_TILE, True)
        return cls(min(1 << (max(rows_a_group // 2, 4).bit_length() - 1), 1024), False)

    def pad(self, sizes: jax.Array) -> jax.Array:
        return -(-sizes // self.rows) * self.rows

    def capacity(self, rows: int, groups: int) -> int:
        """The most rows that padding can make of `rows` rows."""
        return (rows + min(groups, rows) * (self.rows - 1)) // self.rows * self.rows


@dataclasses.dataclass(frozen=True)
class Groups:
    """Group g is tiles `bounds[g]` to before `bounds[g + 1]`. Results past the last bound are undefined."""

    bounds: jax.Array
    tiling: Tiling

    @classmethod
    def ending_at(cls, ends: jax.Array, tiling: Tiling) -> "Groups":
        return cls(jnp.pad(ends // tiling.rows, (1, 0)), tiling)

    def owners(self, x: jax.Array) -> jax.Array:
        tiles = jnp.arange(len(x) // self.tiling.rows)
        return (self.bounds[None, 1:-1] <= tiles[:, None]).sum(axis=1, dtype=jnp.int32)

    def tiles(self, x: jax.Array) -> jax.Array:
        return x.reshape(-1, self.tiling.rows, x.shape[1])

    def tile(self, x: jax.Array, number: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, number * self.tiling.rows, self.tiling.rows)


def matmul(x: jax.Array, weights: jax.Array, groups: Groups, *, transposed: bool) -> jax.Array:
    """[rows, in] times [groups, in, out] weights, or `transposed` [groups, out, in] ones."""
    owners = groups.owners(x)
    if groups.tiling.on_hopper:
        return hopper.load("grouped").matmul(x, weights, owners, groups.bounds, transposed=transposed)

    def visit(number: jax.Array, out: jax.Array) -> jax.Array:
        rows = einsum("ri,oi->ro" if transposed else "ri,io->ro", groups.tile(x, number), weights[owners[number]])
        return lax.dynamic_update_slice_in_dim(out, rows, number * len(rows), 0)

    return lax.fori_loop(0, groups.bounds[-1], visit, jnp.zeros((len(x), weights.shape[2 - transposed]), x.dtype))


def outer(left: jax.Array, right: jax.Array, groups: Groups) -> jax.Array:
    """Each group's leftᵀ · right in float32, which is exactly zero for an empty group."""
    if groups.tiling.on_hopper:
        return hopper.load("grouped").outer(left, right, groups.bounds)
    owners = groups.owners(left)

    def visit(number: jax.Array, out: jax.Array) -> jax.Array:
        term = einsum("rm,rn->mn", groups.tile(left, number), groups.tile(right, number), jnp.float32)
        return lax.dynamic_update_index_in_dim(out, out[owners[number]] + term, owners[number], 0)

    zeros = jnp.zeros((len(groups.bounds) - 1, left.shape[1], right.shape[1]), jnp.float32)
    return lax.fori_loop(0, groups.bounds[-1], visit, zeros)


def sums(x: jax.Array, groups: Groups) -> jax.Array:
    """Each group's sum of rows, in float32."""
    by_tile = groups.tiles(x).sum(axis=1, dtype=jnp.float32)
    defined = jnp.arange(len(by_tile)) < groups.bounds[-1]
    owners = jax.nn.one_hot(groups.owners(x), len(groups.bounds) - 1)
    return einsum("tg,tw->gw", owners, jnp.where(defined[:, None], by_tile, 0))
