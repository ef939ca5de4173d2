"""Flash attention over spans of keys, for heads of 256 or 512.

A worker's registers hold 64 rows of 256 results, and no more. So the output and each of the three gradients has a pass
of its own. A pass holds a tile of rows in shared memory and walks along their columns. For each block of columns it
makes weights from one or two matrices of scores, and adds the weighted columns to its result.

At 256 the two workers take different rows. At 512 they take the same rows, and each makes half of the features.

An indexer's selection masks single scores and skips no block, since neighbouring queries choose different keys.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jengine.kernels.hopper import common
from jengine.kernels.hopper.attention_plan import USUAL_SPAN, Plan, Walk, mask
from jengine.kernels.hopper.common import BY_COLUMN, BY_ROW, ROWS, WORKERS, Ref, Ring, div, plgpu, rem
from jengine.kernels.indexer import WORD
from jengine.kernels.spans import Spans

BLOCK = 64
FEATURES = 256  # Of a worker's result.
# Columns pass through the ring in chunks of this many features, since two whole blocks of 512 would not fit.
_CHUNK, _STAGES = 128, 6
_TO_BASE_2 = math.log2(math.e)


def tile_rows(width: int) -> int:
    return WORKERS * ROWS * FEATURES // width


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, plan: Plan, selection: Any, scale: float
) -> tuple[jax.Array, jax.Array]:
    """The output, and [heads, queries] base-2 logarithms of each softmax's denominator."""
    log_sums = jax.ShapeDtypeStruct(q.shape[1::-1], jnp.float32)
    return _run("forward", functools.partial(_output, scale), [q], [k, v], plan, selection, results=[log_sums])


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    d_out: jax.Array,
    log_sums: jax.Array,
    expected: jax.Array,
    plans: Sequence[Plan],
    selection: Any,
    scale: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gradients of q, k and v. The rows of the first plan are queries, and those of the second are keys."""
    gradient, by_query = functools.partial(_gradient, scale), (log_sums, expected)
    (dq,) = _run("queries", gradient, [q, d_out], [k, v, k], plans[0], selection, by_query)
    (dk,) = _run("keys", gradient, [k, v], [q, d_out, q], plans[1], selection, by_query, rows_are_keys=True)
    (dv,) = _run("values", gradient, [k], [q, d_out], plans[1], selection, by_query, rows_are_keys=True)
    return dq, dk, dv


@dataclasses.dataclass(frozen=True)
class _Job:
    """One tile of rows of one head. Keys walk along the queries of every head that they serve."""

    walk: Walk
    head: jax.Array
    group: int  # Query heads of a key head.
    rows_are_keys: bool
    tiles: Sequence[Ref]  # Of each held operand: [chunks, rows, features].
    chunks: Ref
    ring: Ring

    @property
    def steps(self) -> jax.Array:
        return self.walk.steps * (self.group if self.rows_are_keys else 1)

    @property
    def chunk_count(self) -> int:
        return self.tiles[0].shape[0]

    def columns(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The block and the head."""
        if self.rows_are_keys:
            return self.walk.start + div(step, self.group), self.head * self.group + rem(step, self.group)
        return self.walk.start + step, div(self.head, self.group)

    def turn(self, step: Any, operand: int) -> jax.Array:
        """In the ring, of an operand's first chunk. A step streams an operand for each held one, and one to add up."""
        return (step * (len(self.tiles) + 1) + operand) * self.chunk_count


@dataclasses.dataclass(frozen=True)
class _Worker:
    job: _Job
    first_row: Any  # Within the tile.
    first_chunk: Any  # Of its features.
    plan: Plan
    selection: Ref | None
    both: Ref  # A barrier for the two workers.

    @property
    def row(self) -> jax.Array:
        return self.job.walk.tile * self.job.tiles[0].shape[1] + self.first_row

    def scores(self, step: jax.Array, operand: int) -> jax.Array:
        """Its rows of a held operand, times the step's block of the matching streamed one."""
        job, turn = self.job, self.job.turn(step, operand)

        def multiply(acc: Ref) -> jax.Array:
            for chunk in range(job.chunk_count):
                held = job.tiles[operand].at[chunk, pl.ds(self.first_row, ROWS)]
                plgpu.wgmma(acc, held, job.chunks.at[job.ring.wait(turn + chunk)].transpose((1, 0)))
                if chunk:
                    plgpu.wgmma_wait(1)
                    job.ring.release(turn + chunk - 1)
            return acc[...]

        scores = pl.run_scoped(multiply, plgpu.ACC((ROWS, BLOCK), jnp.float32))
        job.ring.release(turn + job.chunk_count - 1)
        return scores

    def masked_scores(self, step: jax.Array, spans: Spans) -> jax.Array:
        block = self.job.columns(step)[0]
        scores = mask(self.scores(step, 0), block, self.job.walk, spans)
        return scores if self.selection is None else jnp.where(self._selected(self.selection, block), scores, -jnp.inf)

    def _selected(self, selection: Ref, block: jax.Array) -> jax.Array:
        """Its rows and a block's columns are 64 queries and 64 keys, so each query has two words."""
        if self.job.rows_are_keys:
            key, query, key_axis, layout = self.row, block * BLOCK, 0, BY_COLUMN
        else:
            key, query, key_axis, layout = block * BLOCK, self.row, 1, BY_ROW

        def word(number: int) -> jax.Array:
            own = plgpu.load(selection.at[div(key, WORD) + number, pl.ds(query, BLOCK)], layout=layout, optimized=False)
            return lax.broadcast_in_dim(own, (ROWS, BLOCK), [1 - key_axis])

        keys = plgpu.broadcasted_iota(jnp.int32, (ROWS, BLOCK), key_axis, layout=plgpu.Layout.WGMMA)
        return jnp.where(keys < WORD, word(0), word(1)) & (1 << (keys & (WORD - 1))) != 0

    def add(self, step: jax.Array, accs: Sequence[Ref], weights: jax.Array) -> None:
        """A barrier counts every phase, so it also waits for the chunks that only the other worker reads."""
        job, turn = self.job, self.job.turn(step, len(self.job.tiles))
        for chunk in range(job.chunk_count):
            job.ring.wait(turn + chunk)
        for number, acc in enumerate(accs):
            plgpu.wgmma(acc, weights, job.chunks.at[job.ring.slot(turn + self.first_chunk + number)])
        plgpu.wgmma_wait(0)
        for chunk in range(job.chunk_count):
            job.ring.release(turn + chunk)

    def write(self, out: Ref, accs: Sequence[Ref], finish: Callable[[jax.Array], jax.Array]) -> None:
        """Through the first held tile, once neither worker reads it any more."""
        plgpu.barrier_arrive(self.both)
        plgpu.barrier_wait(self.both)
        for number, acc in enumerate(accs):
            features = pl.ds((self.first_chunk + number) * _CHUNK, _CHUNK)
            staged = self.job.tiles[0].at[self.first_chunk + number, pl.ds(self.first_row, ROWS)]
            staged[...] = finish(acc[...]).astype(out.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staged, out.at[pl.ds(self.row, ROWS), self.job.head, features])
        plgpu.wait_smem_to_gmem(0)


def _output(scale: float, worker: _Worker, accs: Sequence[Ref], out: Ref, log_sums: Ref) -> None:
    spans = worker.plan.spans(worker.row)

    def advance(step: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        old_top, total = carry
        scores = worker.masked_scores(step, spans) * (scale * _TO_BASE_2)
        top = jnp.maximum(old_top, scores.max(axis=1))
        p, decay = jnp.exp2(scores - common.along_rows(top, scores.shape)), jnp.exp2(old_top - top)
        for acc in accs:
            acc[...] = acc[...] * common.along_rows(decay, acc.shape)
        worker.add(step, accs, p.astype(out.dtype))
        return top, total * decay + p.sum(axis=1)

    # Finite, so that a row which sees nothing in its first blocks gives no NaN.
    start = tuple(plgpu.layout_cast(jnp.full(ROWS, x, jnp.float32), BY_ROW) for x in (-1e30, 0))
    top, total = lax.fori_loop(0, worker.job.steps, advance, start)
    worker.write(out, accs, lambda values: values * common.along_rows(1 / total, values.shape))

    @pl.when(worker.first_chunk == 0)
    def _() -> None:
        log_sums[worker.job.head, pl.ds(worker.row, ROWS)] = top + jnp.log2(total)


def _gradient(scale: float, worker: _Worker, accs: Sequence[Ref], log_sums: Ref, expected: Ref, out: Ref) -> None:
    """The values' gradient is weighted by the probabilities. The other two are weighted by the scores' gradient."""
    job, spans = worker.job, worker.plan.spans(worker.row)
    of_values = len(job.tiles) == 1

    def by_query(vector: Ref, step: jax.Array) -> jax.Array:
        if job.rows_are_keys:
            block, head = job.columns(step)
            own = plgpu.load(vector.at[head, pl.ds(block * BLOCK, BLOCK)], layout=BY_COLUMN, optimized=False)
            return common.along_columns(own, (ROWS, BLOCK))
        own = plgpu.load(vector.at[job.head, pl.ds(worker.row, ROWS)], layout=BY_ROW, optimized=False)
        return common.along_rows(own, (ROWS, BLOCK))

    @pl.loop(0, job.steps)
    def _(step: jax.Array) -> None:
        log_sum = by_query(log_sums, step)  # Asked for first, so that it arrives during the product.
        weights = jnp.exp2(worker.masked_scores(step, spans) * (scale * _TO_BASE_2) - log_sum)
        if not of_values:
            mean = by_query(expected, step)
            weights *= worker.scores(step, 1) - mean
        worker.add(step, accs, weights.astype(out.dtype))

    worker.write(out, accs, lambda values: values if of_values else values * scale)


def _run(
    name: str,
    work: Callable[..., None],
    held: Sequence[jax.Array],
    streamed: Sequence[jax.Array],
    plan: Plan,
    selection: Any,
    by_query: Sequence[jax.Array] = (),
    *,
    results: Sequence[jax.ShapeDtypeStruct] = (),
    rows_are_keys: bool = False,
) -> Any:
    """`work(worker, accumulators, *by_query, out, *results)` writes an `out` like the first held operand."""
    (count, heads, width), dtype = held[0].shape, held[0].dtype
    rows, group = tile_rows(width), max(heads, streamed[0].shape[1]) // min(heads, streamed[0].shape[1])

    def kernel(
        held: Sequence[Ref],
        streamed: Sequence[Ref],
        plan: Plan,
        selection: Ref | None,
        *refs: Ref,
        tiles: Any,
        chunks: Ref,
        barriers: Any,
    ) -> None:
        number, (arrived, both, *of_ring) = lax.axis_index("job"), barriers
        job = _Job(
            plan.walk(div(number, heads)), rem(number, heads), group, rows_are_keys, tiles, chunks, Ring(*of_ring)
        )

        def worker(index: jax.Array) -> None:
            row, chunk = (index * ROWS, 0) if width == FEATURES else (0, index * (FEATURES // _CHUNK))
            plgpu.barrier_wait(arrived)
            accs = [plgpu.ACC((ROWS, _CHUNK), jnp.float32)] * (FEATURES // _CHUNK)
            pl.run_scoped(lambda *accs: work(_Worker(job, row, chunk, plan, selection, both), accs, *refs), *accs)

        common.specialize(functools.partial(_load, job, held, streamed, arrived), worker)

    scratch = {
        "tiles": [common.tiles((width // _CHUNK, rows, _CHUNK), dtype)] * len(held),
        "chunks": common.tiles((_STAGES, BLOCK, _CHUNK), dtype),
        "barriers": (
            *(plgpu.Barrier(num_arrivals=n) for n in (len(held) * width // _CHUNK, WORKERS)),
            *common.ring_barriers(_STAGES),
        ),
    }
    out_type = jax.ShapeDtypeStruct(held[0].shape, dtype), *results
    flops = 2 * len(streamed) * max(held[0].size, streamed[0].size) * USUAL_SPAN
    grid = {"grid": (count // rows * heads,), "grid_names": ("job",)}
    launched = common.launch(f"wide_attention_{name}", kernel, out_type, scratch, flops=flops, **grid)
    return launched(held, streamed, plan, selection, *by_query)


def _load(job: _Job, held: Sequence[Ref], streamed: Sequence[Ref], arrived: Ref) -> None:
    for source, tile in zip(held, job.tiles, strict=True):
        rows = pl.ds(job.walk.tile * tile.shape[1], tile.shape[1])
        for chunk in range(job.chunk_count):
            plgpu.copy_gmem_to_smem(source.at[rows, job.head, pl.ds(chunk * _CHUNK, _CHUNK)], tile.at[chunk], arrived)

    @pl.loop(0, job.steps)
    def _(step: jax.Array) -> None:
        block, head = job.columns(step)
        for operand, source in enumerate(streamed):
            for chunk in range(job.chunk_count):
                slot, filled = job.ring.claim(job.turn(step, operand) + chunk)
                part = source.at[pl.ds(block * BLOCK, BLOCK), head, pl.ds(chunk * _CHUNK, _CHUNK)]
                plgpu.copy_gmem_to_smem(part, job.chunks.at[slot], filled)

    job.ring.drain(job.turn(job.steps, 0))
