"""The inner loop of a matrix product, for a multiprocessor that makes 128 rows of results at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jengine.kernels.hopper import common
from jengine.kernels.hopper.common import ROWS, WORKERS, Ref, Ring, plgpu

TILE, DEPTH = WORKERS * ROWS, 64
_STAGES = 4


class Buffers(NamedTuple):
    left: Ref
    right: Sequence[Ref]  # The same memory as [columns, depth] and as [depth, columns].
    staged: Ref
    full: Ref
    free: Ref

    @classmethod
    def of(cls, columns: int, result: Any, *, copies: int, cluster: str | None = None) -> "Buffers":
        """For a step that arrives in `copies` copies. A cluster's members free a slot together."""
        full, free = common.ring_barriers(_STAGES, copies=copies)
        if cluster is not None:
            free = plgpu.ClusterBarrier(collective_axes=(cluster,), num_arrivals=WORKERS, num_barriers=_STAGES)
        right = (common.tiles((_STAGES, *shape), jnp.bfloat16) for shape in ((columns, DEPTH), (DEPTH, columns)))
        left = common.tiles((_STAGES, TILE, DEPTH), jnp.bfloat16)
        return cls(left, plgpu.RefUnion(*right), _staging(result), full, free)

    @classmethod
    def of_bytes(cls, columns: int, left: Any, right: Any, result: Any) -> "Buffers":
        """For operands of these one-byte types. A step is twice as deep, and `right` is only [columns, depth]."""
        rows, weights = (common.tiles((_STAGES, size, 2 * DEPTH), x) for size, x in ((TILE, left), (columns, right)))
        return cls(rows, [weights], _staging(result), *common.ring_barriers(_STAGES, copies=2))

    @property
    def ring(self) -> Ring:
        return Ring(self.full, self.free)


def _staging(result: Any) -> Any:
    return common.tiles((WORKERS, 2, ROWS, 128 // jnp.dtype(result).itemsize), result)


class Job(NamedTuple):
    """A tile of results, and the ring's step at which it starts."""

    row: jax.Array
    column: jax.Array
    step: jax.Array


def multiply(
    buffers: Buffers, worker: jax.Array, job: Job, steps: Any, *, turn_left: bool = False, turn_right: bool = False
) -> jax.Array:
    """A worker's rows of the product, in float32. An operand to be turned was loaded transposed."""

    def release_before(step: Any) -> None:
        slot = buffers.ring.slot(job.step + step + _STAGES - 1)
        plgpu.barrier_arrive(buffers.free.at[slot], predicate=jnp.int32(step) > 0)

    def accumulate(acc: Ref) -> jax.Array:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            slot = buffers.ring.wait(job.step + step)
            left = buffers.left.at[slot, pl.ds(worker * ROWS, ROWS)]
            right = buffers.right[0].at[slot].transpose((1, 0)) if turn_right else buffers.right[1].at[slot]
            plgpu.wgmma(acc, left.transpose((1, 0)) if turn_left else left, right)
            plgpu.wgmma_wait(1)
            release_before(step)

        return acc[...]

    result = pl.run_scoped(accumulate, plgpu.ACC((ROWS, buffers.right[1].shape[-1]), jnp.float32))
    release_before(steps)
    return result


def store(
    buffers: Buffers,
    worker: jax.Array,
    number: int,
    value: jax.Array,
    target: Ref,
    *,
    wanted: Any = None,
    add: bool = False,
) -> None:
    """Write 128 bytes of each of a worker's rows. Two buffers take turns, so a job makes an even count of these."""
    staged = buffers.staged.at[worker, number % 2]
    plgpu.wait_smem_to_gmem(1, wait_read_only=True)
    staged[...] = value.astype(staged.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staged, target, predicate=wanted, reduction_op="add" if add else None)
