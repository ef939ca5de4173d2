"""Flash attention's backward pass over spans of keys.

A multiprocessor holds one tile of keys and its gradients, and walks over the queries of every head that sees it. The
gradient of the queries is added up in global memory, in float32 and in no fixed order. It needs both workers' scores,
so it is taken one step late, and neither worker waits for the other.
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
from jengine.kernels.hopper.attention_plan import TILE, USUAL_SPAN, Plan, mask
from jengine.kernels.hopper.common import BY_COLUMN, ROWS, WORKERS, Ref, Ring, along_columns, div, plgpu, rem
from jengine.kernels.spans import Spans

BLOCK = 64
_STAGES = 3


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    d_out: jax.Array,
    log_sums: jax.Array,
    expected: jax.Array,
    plan: Plan,
    scale: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gradients of q, k and v. In `plan` the rows are keys, and their spans are the queries that see them."""
    keys, kv_heads, width = k.shape
    scratch = {
        "k_tile": common.tiles((TILE, width), q.dtype),
        "v_tile": common.tiles((TILE, width), q.dtype),
        "inputs": (
            *[common.tiles((_STAGES, BLOCK, width), q.dtype)] * 2,
            *[plgpu.SMEM((_STAGES, BLOCK), jnp.float32)] * 2,
        ),
        "ds_tiles": common.tiles((2, TILE, BLOCK), q.dtype),
        "dq_tiles": common.tiles((WORKERS, BLOCK, ROWS), jnp.float32),
        "barriers": common.ring_barriers(_STAGES, copies=4),
        "keys_arrived": plgpu.Barrier(num_arrivals=2),
        "both": plgpu.Barrier(num_arrivals=WORKERS),
    }
    # Plain zeros would be made once for all layers, and then copied for each.
    dq = jax.new_ref(jnp.broadcast_to(0 * expected[0, 0], q.shape))
    like_keys = jax.ShapeDtypeStruct(k.shape, k.dtype)
    dk, dv = common.launch(
        "attention_backward",
        functools.partial(_kernel, scale, dq),
        (like_keys, like_keys),
        scratch,
        flops=10 * q.size * USUAL_SPAN,
        grid=(keys // TILE * kv_heads,),
        grid_names=("job",),
    )(q, k, v, d_out, log_sums, expected, plan)
    return (jax.freeze(dq) * scale).astype(q.dtype), dk, dv


def _kernel(
    scale: float,
    dq: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    d_out: Ref,
    log_sums: Ref,
    expected: Ref,
    plan: Plan,
    dk: Ref,
    dv: Ref,
    *,
    k_tile: Ref,
    v_tile: Ref,
    inputs: tuple[Ref, ...],
    ds_tiles: Ref,
    dq_tiles: Ref,
    barriers: Any,
    keys_arrived: Ref,
    both: Ref,
) -> None:
    _, kv_heads, width = k.shape
    group, ring = q.shape[1] // kv_heads, Ring(*barriers)
    job = lax.axis_index("job")
    kv_head, walk = rem(job, kv_heads), plan.walk(div(job, kv_heads))
    steps = walk.steps * group

    def place(step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The block of queries, last first so that the tiles of one Datum read the same ones at the same time."""
        return walk.start + walk.steps - 1 - div(step, group), kv_head * group + rem(step, group)

    def load() -> None:
        for source, tile in ((k, k_tile), (v, v_tile)):
            plgpu.copy_gmem_to_smem(source.at[pl.ds(walk.tile * TILE, TILE), kv_head], tile, keys_arrived)

        @pl.loop(0, steps)
        def load_step(step: jax.Array) -> None:
            (block, head), (slot, arrived) = place(step), ring.claim(step)
            rows = pl.ds(block * BLOCK, BLOCK)
            sources = q.at[rows, head], d_out.at[rows, head], log_sums.at[head, rows], expected.at[head, rows]
            for source, buffers in zip(sources, inputs, strict=True):
                plgpu.copy_gmem_to_smem(source, buffers.at[slot], arrived)

        ring.drain(steps)

    def softmax_gradient(own: Any, spans: Spans, block: jax.Array, slot: jax.Array) -> tuple[jax.Array, jax.Array]:
        """[own keys, queries] probabilities, and the gradient of their scores."""
        q_tile, do_tile, *vectors = (buffers.at[slot] for buffers in inputs)

        def run(s_acc: Ref, dp_acc: Ref) -> tuple[jax.Array, jax.Array]:
            plgpu.wgmma(s_acc, k_tile.at[own], q_tile.transpose((1, 0)))
            plgpu.wgmma(dp_acc, v_tile.at[own], do_tile.transpose((1, 0)))
            scores = mask(plgpu.wgmma_accumulator_load(s_acc, wait_n=1), block, walk, spans)
            log_sum, mean = (along_columns(plgpu.load(x, layout=BY_COLUMN), scores.shape) for x in vectors)
            p = lax.optimization_barrier(jnp.exp2(scores * (scale * math.log2(math.e)) - log_sum))
            return p.astype(q.dtype), (p * (dp_acc[...] - mean)).astype(q.dtype)

        return pl.run_scoped(run, *[plgpu.ACC((ROWS, BLOCK), jnp.float32)] * 2)

    def add_query_gradient(worker: jax.Array, own: Any, step: jax.Array, meanwhile: Callable[[], int]) -> None:
        """Of the step before `step`. `meanwhile` says how many more products it has started."""
        # The workers split the features, or the keys where there are too few of those.
        keys, features = (slice(None), own) if width == TILE else (own, slice(None))

        def multiply(acc: Ref) -> jax.Array:
            plgpu.barrier_wait(both)
            plgpu.wgmma(acc, ds_tiles.at[1 - rem(step, 2), keys].transpose((1, 0)), k_tile.at[keys, features])
            running = meanwhile()
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            return plgpu.wgmma_accumulator_load(acc, wait_n=running)

        dq_tiles[worker] = pl.run_scoped(multiply, plgpu.ACC((BLOCK, ROWS), jnp.float32))
        plgpu.commit_smem()
        plgpu.barrier_arrive(both)
        block, head = place(jnp.maximum(step - 1, 0))
        target = dq.at[pl.ds(block * BLOCK, BLOCK), head, features]
        plgpu.copy_smem_to_gmem(dq_tiles.at[worker], target, predicate=step > 0, reduction_op="add")

    def visit(worker: jax.Array, spans: Spans, dk_acc: Ref, dv_acc: Ref, step: jax.Array) -> None:
        block, slot = place(step)[0], ring.wait(step)
        # The shift gives 0. It keeps the addresses inside the loop; hoisted, they spill the registers.
        own = pl.ds((worker + (block >> 30)) * ROWS, ROWS)
        p, ds = softmax_gradient(own, spans, block, slot)

        def add_to_keys() -> int:
            plgpu.wgmma(dv_acc, p, inputs[1].at[slot])
            plgpu.wgmma(dk_acc, ds, inputs[0].at[slot])
            ds_tiles[rem(step, 2), own] = ds
            return 2

        add_query_gradient(worker, own, step, add_to_keys)
        plgpu.wgmma_wait(0)
        ring.release(step)

    def work(worker: jax.Array) -> None:
        own, row = pl.ds(worker * ROWS, ROWS), walk.tile * TILE + worker * ROWS

        def key_gradients(dk_acc: Ref, dv_acc: Ref) -> tuple[jax.Array, jax.Array]:
            pl.loop(0, steps)(functools.partial(visit, worker, plan.spans(row), dk_acc, dv_acc))
            return dk_acc[...] * scale, dv_acc[...]

        plgpu.barrier_wait(keys_arrived)
        plgpu.barrier_arrive(both)
        gradients = pl.run_scoped(key_gradients, *[plgpu.ACC((ROWS, width), jnp.float32)] * 2)
        add_query_gradient(worker, own, steps, lambda: 0)
        plgpu.barrier_wait(both)  # Until the other worker has read these keys too.
        k_tile[own], v_tile[own] = (gradient.astype(q.dtype) for gradient in gradients)
        plgpu.commit_smem()
        for tile, target in ((k_tile, dk), (v_tile, dv)):
            plgpu.copy_smem_to_gmem(tile.at[own], target.at[pl.ds(row, ROWS), kv_head])
        plgpu.wait_smem_to_gmem(0)

    common.specialize(load, work)
