"""Grouped matrix products of FP8 operands. The tensor cores read both with the summed axis last."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jengine.kernels.hopper import common, grouped, product
from jengine.kernels.hopper.common import ROWS, Ref, div, plgpu, rem
from jengine.kernels.hopper.product import TILE, Buffers, Job

# A step sums as many values as a tile has rows, so a group of rows is a whole number of steps.
_DEPTH = TILE


def takes(widths: tuple[int, ...]) -> bool:
    return all(width % TILE == 0 for width in widths)


def matmul(x: jax.Array, weights: jax.Array, scale: jax.Array, owners: jax.Array, bounds: jax.Array) -> jax.Array:
    """[rows, in] times [groups, out, in], times `scale`, in bfloat16. Tiles past the last bound are left unwritten."""
    width, steps = weights.shape[1], x.shape[1] // _DEPTH
    columns = _columns(width)
    across = width // columns
    flops = 2 * x.size * width // 2  # FP8 takes half the time of as many operations in bfloat16.
    blocks = common.blocks_for(flops)

    def kernel(x: Ref, weights: Ref, scale: Ref, owners: Ref, bounds: Ref, out: Ref, buffers: Buffers) -> None:
        def run(number: jax.Array, step: jax.Array, worker: jax.Array | None) -> Any:
            tile = div(number, across)
            job = Job(tile * TILE, rem(number, across) * columns, step)
            if worker is None:
                _load(buffers, job, x, weights.at[owners[tile]], 0, steps)
            else:
                _multiply_into(buffers, worker, job, steps, scale[0], out)
            return steps

        grouped.share_out(bounds[weights.shape[0]] * across, blocks, buffers, run)

    out_type = jax.ShapeDtypeStruct((len(x), width), jnp.bfloat16)
    buffers = Buffers.of_bytes(columns, x.dtype, weights.dtype, out_type.dtype)
    call = grouped.launch("fp8_grouped_matmul", kernel, out_type, buffers, flops, blocks)
    return call(x, weights, scale[None], owners, bounds)


def outer(left: jax.Array, right: jax.Array, scale: jax.Array, bounds: jax.Array, total: jax.Array | None) -> jax.Array:
    """As `grouped.outer`, times `scale`. The operands come transposed, as [width, rows]."""
    shape = len(bounds) - 1, len(left), len(right)
    columns = _columns(shape[2])
    down, across = shape[1] // TILE, shape[2] // columns
    flops = 2 * left.size * shape[2] // 2
    blocks = common.blocks_for(flops)

    def kernel(left: Ref, right: Ref, scale: Ref, bounds: Ref, out: Ref, buffers: Buffers) -> None:
        def run(number: jax.Array, step: jax.Array, worker: jax.Array | None) -> Any:
            group = div(number, down * across)
            job = Job(rem(div(number, across), down) * TILE, rem(number, across) * columns, step)
            first = bounds[group]
            steps = bounds[group + 1] - first
            if worker is None:
                _load(buffers, job, left, right, first, steps)
            else:
                _multiply_into(buffers, worker, job, steps, scale[0], out.at[group], add=total is not None)
            return steps

        grouped.share_out(shape[0] * down * across, blocks, buffers, run)

    buffers = Buffers.of_bytes(columns, left.dtype, right.dtype, jnp.float32)
    launch = functools.partial(grouped.launch, "fp8_grouped_outer", buffers=buffers, flops=flops, blocks=blocks)
    return grouped.write_or_add(launch, kernel, shape, total, left, right, scale[None], bounds)


def _columns(width: int) -> int:
    return 256 if width % 256 == 0 else 128


def _load(buffers: Buffers, job: Job, left: Ref, right: Ref, first: Any, steps: Any) -> None:
    @pl.loop(0, steps)
    def _(step: jax.Array) -> None:
        slot, arrived = buffers.ring.claim(job.step + step)
        depth, into = pl.ds((first + step) * _DEPTH, _DEPTH), buffers.right[0].at[slot]
        plgpu.copy_gmem_to_smem(left.at[pl.ds(job.row, TILE), depth], buffers.left.at[slot], arrived)
        plgpu.copy_gmem_to_smem(right.at[pl.ds(job.column, into.shape[0]), depth], into, arrived)


def _multiply_into(
    buffers: Buffers, worker: jax.Array, job: Job, steps: Any, scale: jax.Array, out: Ref, *, add: bool = False
) -> None:
    """The tensor cores keep only about 14 bits of an FP8 sum, so each step's sum is added up in float32 outside them.

    That takes a second accumulator, for which the registers have room only at 128 columns.
    """

    def add_step(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        slot = buffers.ring.wait(job.step + step)
        left = buffers.left.at[slot, pl.ds(worker * ROWS, ROWS)]

        def multiply(number: int, acc: Ref) -> jax.Array:
            plgpu.wgmma(acc, left, buffers.right[0].at[slot, pl.ds(number * TILE, TILE)].transpose((1, 0)))
            return acc[...]

        accumulator = plgpu.ACC((ROWS, TILE), jnp.float32)
        totals = [x + pl.run_scoped(functools.partial(multiply, n), accumulator) for n, x in enumerate(totals)]
        buffers.ring.release(job.step + step)
        return totals

    zeros = plgpu.layout_cast(jnp.zeros((ROWS, TILE), jnp.float32), plgpu.Layout.WGMMA)
    totals = lax.fori_loop(0, steps, add_step, [zeros] * (buffers.right[0].shape[1] // TILE))
    size, rows = buffers.staged.shape[-1], pl.ds(job.row + worker * ROWS, ROWS)
    for part, total in enumerate(totals):
        for number, start in enumerate(range(0, TILE, size)):
            target = out.at[rows, pl.ds(job.column + part * TILE + start, size)]
            product.store(buffers, worker, number, total[:, start : start + size] * scale, target, add=add)
