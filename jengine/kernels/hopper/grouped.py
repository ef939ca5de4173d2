"""Grouped matrix products. Every group is a whole number of tiles, so nothing is masked.

Where tiles do not divide a width, the last one is moved back to end at the edge. It stores only its new part.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jengine.kernels.hopper import common, product
from jengine.kernels.hopper.common import ROWS, WORKERS, Ref, div, plgpu, rem
from jengine.kernels.hopper.product import DEPTH, TILE, Buffers, Job


def matmul(x: jax.Array, weights: jax.Array, owners: jax.Array, bounds: jax.Array, *, transposed: bool) -> jax.Array:
    """See `grouped.matmul`. Tiles past the last bound are left unwritten."""
    width, steps = weights.shape[1 if transposed else 2], x.shape[1] // DEPTH
    columns = _columns(width)
    across = -(-width // columns)
    flops = 2 * x.size * width
    blocks = common.blocks_for(flops)

    def kernel(x: Ref, weights: Ref, owners: Ref, bounds: Ref, out: Ref, buffers: Buffers) -> None:
        def run(number: jax.Array, step: jax.Array, worker: jax.Array | None) -> Any:
            # Neighbouring multiprocessors share their rows, and mostly their group's weights, in the cache.
            tile, column = div(number, across), rem(number, across)
            job = Job(tile * TILE, _start(column, columns, width), step)
            if worker is None:
                load(job, owners[tile])
            else:
                result = product.multiply(buffers, worker, job, steps, turn_right=transposed)
                _store(buffers, worker, job, result, out, tile, column)
            return steps

        def load(job: Job, group: jax.Array) -> None:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                (slot, arrived), depth = buffers.ring.claim(job.step + step), pl.ds(step * DEPTH, DEPTH)
                plgpu.copy_gmem_to_smem(x.at[pl.ds(job.row, TILE), depth], buffers.left.at[slot], arrived)
                place = (pl.ds(job.column, columns), depth)[:: 1 if transposed else -1]
                plgpu.copy_gmem_to_smem(weights.at[group, *place], buffers.right[not transposed].at[slot], arrived)

        share_out(bounds[weights.shape[0]] * across, blocks, buffers, run)

    out_type, buffers = jax.ShapeDtypeStruct((len(x), width), x.dtype), Buffers.of(columns, x.dtype, copies=2)
    return launch("grouped_matmul", kernel, out_type, buffers, flops, blocks)(x, weights, owners, bounds)


def outer(left: jax.Array, right: jax.Array, bounds: jax.Array, total: jax.Array | None) -> jax.Array:
    """See `grouped.outer`."""
    shape = len(bounds) - 1, left.shape[1], right.shape[1]
    columns = _columns(shape[2])
    down, across = -(-shape[1] // TILE), -(-shape[2] // columns)
    flops = 2 * left.size * shape[2]
    blocks = common.blocks_for(flops)

    def kernel(left: Ref, right: Ref, bounds: Ref, out: Ref, buffers: Buffers) -> None:
        def run(number: jax.Array, step: jax.Array, worker: jax.Array | None) -> Any:
            group = div(number, down * across)
            row, column = rem(div(number, across), down), rem(number, across)
            job = Job(_start(row, TILE, shape[1]), _start(column, columns, shape[2]), step)
            first, last = (bounds[group + n] * (TILE // DEPTH) for n in range(2))
            if worker is None:
                load(job, first, last - first)
            else:
                result = product.multiply(buffers, worker, job, last - first, turn_left=True)
                _store(buffers, worker, job, result, out.at[group], row, column, add=total is not None)
            return last - first

        def load(job: Job, first: jax.Array, steps: jax.Array) -> None:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                (slot, arrived), depth = buffers.ring.claim(job.step + step), pl.ds((first + step) * DEPTH, DEPTH)
                for start in range(0, TILE, ROWS):
                    source = left.at[depth, pl.ds(job.row + start, ROWS)]
                    plgpu.copy_gmem_to_smem(source, buffers.left.at[slot, pl.ds(start, ROWS)], arrived)
                plgpu.copy_gmem_to_smem(right.at[depth, pl.ds(job.column, columns)], buffers.right[1].at[slot], arrived)

        share_out(shape[0] * down * across, blocks, buffers, run)

    buffers = Buffers.of(columns, jnp.float32, copies=WORKERS + 1)
    start = functools.partial(launch, "grouped_outer", buffers=buffers, flops=flops, blocks=blocks)
    return write_or_add(start, kernel, shape, total, left, right, bounds)


def write_or_add(start: Any, kernel: Any, shape: tuple[int, ...], total: jax.Array | None, *inputs: Any) -> jax.Array:
    """Run `start(kernel, out_type)` on the inputs. The kernel's `out` is a new float32 array, or else the `total`."""
    if total is None:
        return start(kernel, jax.ShapeDtypeStruct(shape, jnp.float32))(*inputs)
    sums = jax.new_ref(total)
    start(functools.partial(kernel, out=sums), ())(*inputs)
    return jax.freeze(sums)


def _columns(width: int) -> int:
    """Wide tiles are faster, unless the last would repeat over a tenth of the work."""
    return 256 if -width % 256 <= width // 10 and width >= 256 else 128


def _start(number: jax.Array, size: int, total: int) -> jax.Array:
    """Of a tile along an axis."""
    if total % size == 0:
        return number * size
    # As a product, so that Mosaic sees that it is aligned.
    return jnp.minimum(number * (size // DEPTH), (total - size) // DEPTH) * DEPTH


def share_out(
    jobs: Any, blocks: int, buffers: Buffers, run: Callable[[jax.Array, jax.Array, jax.Array | None], Any]
) -> None:
    """Deal jobs to the blocks. `run(job, ring's step, worker)` gives its steps; the loader is worker None."""
    first = lax.axis_index("first")

    def run_all(worker: jax.Array | None) -> jax.Array:
        count = div(jobs - first + blocks - 1, blocks)
        return lax.fori_loop(0, count, lambda n, step: step + run(first + n * blocks, step, worker), jnp.int32(0))

    def work(worker: jax.Array) -> None:
        run_all(worker)
        plgpu.wait_smem_to_gmem(0)

    common.specialize(lambda: buffers.ring.drain(run_all(None)), work)


def _store(
    buffers: Buffers,
    worker: jax.Array,
    job: Job,
    result: jax.Array,
    out: Ref,
    down: jax.Array,
    across: jax.Array,
    *,
    add: bool = False,
) -> None:
    """`down` and `across` number the tile."""
    size, row = buffers.staged.shape[-1], job.row + worker * ROWS
    ragged = out.shape[0] % TILE or out.shape[1] % result.shape[1]
    for number, start in enumerate(range(0, result.shape[1], size)):
        target = out.at[pl.ds(row, ROWS), pl.ds(job.column + start, size)]
        is_new = (row >= down * TILE) & (job.column + start >= across * result.shape[1]) if ragged else None
        product.store(buffers, worker, number, result[:, start : start + size], target, wanted=is_new, add=add)


def launch(name: str, kernel: Any, out_type: Any, buffers: Buffers, flops: float, blocks: int) -> Any:
    grid = {"grid": (blocks,), "grid_names": ("first",)}
    return common.launch(name, kernel, out_type, {"buffers": buffers}, flops=flops, **grid)
