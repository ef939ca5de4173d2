"""Flash attention's forward pass over spans of keys.

Each multiprocessor takes tiles of queries in turn. Its two workers alternate on the tensor cores, and each overlaps the
softmax of one block of keys with the product of the block before (as in FlashAttention-3, Shah et al., 2024).
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jengine.kernels.hopper import common
from jengine.kernels.hopper.attention_plan import TILE, USUAL_SPAN, Plan, Walk, mask
from jengine.kernels.hopper.common import BY_ROW, ROWS, WORKERS, Ref, Ring, along_rows, div, plgpu, rem

BLOCK = 128
_KEY_STAGES, _VALUE_STAGES = 2, 3


def forward(q: jax.Array, k: jax.Array, v: jax.Array, plan: Plan, scale: float) -> tuple[jax.Array, jax.Array]:
    """The output, and [heads, queries] base-2 logarithms of each softmax's denominator."""
    tokens, heads, width = q.shape
    flops = 4 * q.size * USUAL_SPAN
    grid = min(common.blocks_for(flops), tokens // TILE * heads)
    scratch = {
        "q_tile": common.tiles((WORKERS, ROWS, width), q.dtype),
        "out_tile": common.tiles((WORKERS, ROWS, width), q.dtype),
        "k_tiles": common.tiles((_KEY_STAGES, BLOCK, width), q.dtype),
        "v_tiles": common.tiles((_VALUE_STAGES, BLOCK, width), q.dtype),
        "rings": (common.ring_barriers(1, copies=WORKERS), *map(common.ring_barriers, (_KEY_STAGES, _VALUE_STAGES))),
        "turns": plgpu.Barrier(num_barriers=WORKERS),
    }
    out_type = jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((heads, tokens), jnp.float32)
    kernel = functools.partial(_kernel, scale * math.log2(math.e), grid)
    return common.launch("attention_forward", kernel, out_type, scratch, flops=flops, grid=(grid,), grid_names=("sm",))(
        q, k, v, plan
    )


def _kernel(
    scale: float,
    grid: int,
    q: Ref,
    k: Ref,
    v: Ref,
    plan: Plan,
    out: Ref,
    log_sums: Ref,
    *,
    q_tile: Ref,
    out_tile: Ref,
    k_tiles: Ref,
    v_tiles: Ref,
    rings: Any,
    turns: Ref,
) -> None:
    tokens, heads, width = q.shape
    q_ring, k_ring, v_ring = (Ring(*barriers) for barriers in rings)

    def for_each_job(body: Callable[[jax.Array, Walk, jax.Array, jax.Array], None]) -> tuple[jax.Array, jax.Array]:
        """Deal the jobs out back and forth, longest first, which evens the load. Gives the jobs and steps done."""
        jobs, sm = tokens // TILE * heads, lax.axis_index("sm")

        def job(number: Any) -> jax.Array:
            return number * grid + jnp.where(rem(number, 2) == 0, sm, grid - 1 - sm)

        def run(number: jax.Array, done: jax.Array) -> jax.Array:
            walk = plan.walk(div(job(number), heads))
            body(number, walk, rem(job(number), heads), done)
            return done + walk.steps

        count = jobs // grid + jnp.where(job(jobs // grid) < jobs, 1, 0)
        return count, lax.fori_loop(0, count, run, jnp.int32(0))

    def load_job(number: jax.Array, walk: Walk, head: jax.Array, done: jax.Array) -> None:
        _, arrived = q_ring.claim(number)
        for worker in range(WORKERS):
            rows = pl.ds(walk.tile * TILE + worker * ROWS, ROWS)
            plgpu.copy_gmem_to_smem(q.at[rows, head], q_tile.at[worker], arrived)

        @pl.loop(0, walk.steps)
        def load_step(step: jax.Array) -> None:
            block = pl.ds((walk.start + step) * BLOCK, BLOCK), div(head, heads // k.shape[1])
            for ring, source, buffers in ((k_ring, k, k_tiles), (v_ring, v, v_tiles)):
                slot, arrived = ring.claim(done + step)
                plgpu.copy_gmem_to_smem(source.at[block], buffers.at[slot], arrived)

    def load() -> None:
        jobs, steps = for_each_job(load_job)
        for ring, count in ((q_ring, jobs), (k_ring, steps), (v_ring, steps)):
            ring.drain(count)

    def work_job(worker: jax.Array, number: jax.Array, walk: Walk, head: jax.Array, done: jax.Array) -> None:
        row = walk.tile * TILE + worker * ROWS
        spans = plan.spans(row)

        def softmax_step(step: Any, top: jax.Array, meanwhile: Callable[[], None] | None) -> tuple[jax.Array, ...]:
            """The block's exponentials and the new row maxima. `meanwhile` starts one more product."""

            def multiply(acc: Ref) -> jax.Array:
                plgpu.barrier_wait(turns.at[worker])
                plgpu.wgmma(acc, q_tile.at[worker], k_tiles.at[k_ring.slot(done + step)].transpose((1, 0)))
                if meanwhile is not None:
                    meanwhile()
                plgpu.barrier_arrive(turns.at[1 - worker])
                return plgpu.wgmma_accumulator_load(acc, wait_n=int(meanwhile is not None))

            scores = pl.run_scoped(multiply, plgpu.ACC((ROWS, BLOCK), jnp.float32))
            k_ring.release(done + step)
            pl.when(step == walk.steps - 1)(lambda: q_ring.release(number))
            scores = mask(scores, walk.start + step, walk, spans)
            top = jnp.maximum(top, scores.max(axis=1) * scale)
            return jnp.exp2(scores * scale - along_rows(top, scores.shape)), top

        def attend(acc: Ref) -> tuple[jax.Array, ...]:
            def add_values(step: jax.Array, p: jax.Array) -> None:
                plgpu.wgmma(acc, p, v_tiles.at[v_ring.wait(done + step)])

            def advance(step: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
                previous, old_top, total = carry
                p, top = softmax_step(step, old_top, lambda: add_values(step - 1, previous))
                decay = jnp.exp2(old_top - top)
                p, total = lax.optimization_barrier((p, total * decay + p.sum(axis=1)))
                await_keys(step + 1)
                values = acc[...]
                v_ring.release(done + step - 1)
                acc[...] = values * along_rows(decay, values.shape)
                return p.astype(q.dtype), top, total

            def await_keys(step: Any) -> None:
                # The branch also stops the assembler from moving the wait for the product ahead of the softmax.
                pl.when(step < walk.steps)(lambda: plgpu.barrier_wait(k_ring.full.at[k_ring.slot(done + step)]))

            q_ring.wait(number)
            await_keys(0)
            # Finite, so that a row which sees nothing in its first blocks gives no NaN.
            p, top = softmax_step(0, plgpu.layout_cast(jnp.full(ROWS, -1e30, jnp.float32), BY_ROW), None)
            await_keys(1)
            p, top, total = lax.fori_loop(1, walk.steps, advance, (p.astype(q.dtype), top, p.sum(axis=1)))
            add_values(walk.steps - 1, p)
            return acc[...], top, total

        values, top, total = pl.run_scoped(attend, plgpu.ACC((ROWS, width), jnp.float32))
        v_ring.release(done + walk.steps - 1)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        out_tile[worker] = (values * along_rows(1 / total, values.shape)).astype(q.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_tile.at[worker], out.at[pl.ds(row, ROWS), head])
        log_sums[head, pl.ds(row, ROWS)] = top + jnp.log2(total)

    def work(worker: jax.Array) -> None:
        pl.when(worker == 1)(lambda: plgpu.barrier_arrive(turns.at[0]))
        for_each_job(functools.partial(work_job, worker))
        pl.when(worker == 0)(lambda: plgpu.barrier_wait(turns.at[0]))
        plgpu.wait_smem_to_gmem(0)

    common.specialize(load, work)
