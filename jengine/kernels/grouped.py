"""Matrix products in which each group of consecutive rows has its own weights.

Groups are padded to whole tiles, so a tile belongs to one group and the cost follows the rows.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jengine.kernels import batched, gate, hopper
from jengine.kernels.matmul import einsum

HOPPER_TILE, _HOPPER_WIDTH_STEP = 128, 64
BATCHED_CHECK_NAME = "batched-grouped"


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The rows of a tile, and the kernel. With neither flag a portable loop runs, which is the twin of both."""

    rows: int
    on_hopper: bool
    batched: bool = False

    @classmethod
    def choose(cls, rows_a_group: int, widths: tuple[int, ...], dtype: jnp.dtype, device: Any = None) -> "Tiling":
        """Only the Hopper kernel pays nothing for a tile, so the others' tiles grow with the groups."""
        if hopper.serves(dtype, device) and _hopper_takes(widths):
            if gate.allows("hopper-grouped", *widths):
                return cls(HOPPER_TILE, True)
        elif _batches(dtype, device):
            return cls(batched.tile_rows(rows_a_group), False, batched=True)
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
    if groups.tiling.on_hopper and _hopper_takes(weights.shape[1:]):
        return hopper.load("grouped").matmul(x, weights, owners, groups.bounds, transposed=transposed)
    if _runs_batched(groups.tiling, weights.shape[1:], x.dtype):
        return batched.matmul(groups.tiles(x), weights, owners, transposed=transposed).reshape(len(x), -1)

    def visit(number: jax.Array, out: jax.Array) -> jax.Array:
        rows = einsum("ri,oi->ro" if transposed else "ri,io->ro", groups.tile(x, number), weights[owners[number]])
        return lax.dynamic_update_slice_in_dim(out, rows, number * len(rows), 0)

    return lax.fori_loop(0, groups.bounds[-1], visit, jnp.zeros((len(x), weights.shape[2 - transposed]), x.dtype))


def outer(left: jax.Array, right: jax.Array, groups: Groups, total: jax.Array | None = None) -> jax.Array:
    """Each group's leftᵀ · right in float32, which is exactly zero for an empty group. It is added to any `total`."""
    widths = left.shape[1], right.shape[1]
    if groups.tiling.on_hopper and _hopper_takes(widths):
        return hopper.load("grouped").outer(left, right, groups.bounds, total)
    owners = groups.owners(left)
    if _runs_batched(groups.tiling, widths, left.dtype):
        products = batched.outer(groups.tiles(left), groups.tiles(right), owners, groups.bounds)
        return products if total is None else total + products

    def visit(number: jax.Array, out: jax.Array) -> jax.Array:
        term = einsum("rm,rn->mn", groups.tile(left, number), groups.tile(right, number), jnp.float32)
        return lax.dynamic_update_index_in_dim(out, out[owners[number]] + term, owners[number], 0)

    zeros = jnp.zeros((len(groups.bounds) - 1, left.shape[1], right.shape[1]), jnp.float32)
    return lax.fori_loop(0, groups.bounds[-1], visit, zeros if total is None else total)


def sums(x: jax.Array, groups: Groups) -> jax.Array:
    """Each group's sum of rows, in float32."""
    by_tile = groups.tiles(x).sum(axis=1, dtype=jnp.float32)
    defined = jnp.arange(len(by_tile)) < groups.bounds[-1]
    owners = jax.nn.one_hot(groups.owners(x), len(groups.bounds) - 1)
    return einsum("tg,tw->gw", owners, jnp.where(defined[:, None], by_tile, 0))


def _hopper_takes(widths: tuple[int, ...]) -> bool:
    return all(x >= HOPPER_TILE and x % _HOPPER_WIDTH_STEP == 0 for x in widths)


def _batches(dtype: jnp.dtype, device: Any = None) -> bool:
    """A CPU does better with the loop, which skips the tiles that are not in use."""
    device = device or jax.sharding.get_abstract_mesh().abstract_device
    return getattr(device, "platform", None) == "gpu" and dtype == jnp.bfloat16


def _runs_batched(tiling: Tiling, widths: tuple[int, ...], dtype: jnp.dtype) -> bool:
    """Also for a narrow product, such as an adapter's, among those of the Hopper kernel.

    One check covers a matrix's three products, so that a trace of the forward pass asks for all of them.
    """
    suits = tiling.batched or (_batches(dtype) and not _hopper_takes(widths))
    return suits and gate.allows(BATCHED_CHECK_NAME, *sorted(widths))
