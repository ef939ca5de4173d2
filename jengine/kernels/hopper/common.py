"""What the Hopper kernels share.

A kernel with matrix products runs three warpgroups on each multiprocessor: two compute, and the third copies
tiles into shared memory.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jax.experimental.xla_metadata import set_xla_metadata

from jengine.kernels.hopper import numbering, short_blocks

numbering.install()

# Untyped, because the checks also run beside a JAX that is too old for these kernels.
plgpu: Any = mosaic_gpu
Ref = Any
WORKERS = 2
# The rows of one tensor-core instruction.
ROWS = 64
_FLOPS_A_NANOSECOND = 600e3
# Long beside the microseconds that a block takes to start, and short beside the gather of a large matrix.
_BLOCK_NANOSECONDS = 200e3
BY_ROW, BY_COLUMN = plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WGMMA.reduce(0)
SEMANTICS = plgpu.LoweringSemantics.Lane


def multiprocessors() -> int:
    device = jax.sharding.get_abstract_mesh().abstract_device
    return getattr(device, "num_cores", None) or 132


def blocks_for(flops: float) -> int:
    """How many blocks share a kernel's jobs. On one card there is one for each multiprocessor, and it stays to the end.

    Among several cards, NCCL needs multiprocessors too: a collective would wait for the whole kernel, or some blocks
    for the whole collective. So there the blocks are short, and the card deals them out as multiprocessors come free.
    """
    alone = jax.sharding.get_abstract_mesh().size <= 1 and not short_blocks.value
    return multiprocessors() * (1 if alone else max(1, round(flops / _FLOPS_A_NANOSECOND / _BLOCK_NANOSECONDS)))


def launch(name: str, body: Any, out_type: Any, scratch: dict[str, Any], *, flops: float, **grid: Any) -> Any:
    kernel = plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        kernel_name=name,
        num_threads=WORKERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0, lowering_semantics=SEMANTICS
        ),
        **grid,
    )

    def call(*inputs: Any) -> Any:
        # Told how long a kernel takes, XLA runs collectives beside it.
        with set_xla_metadata(latency_metadata=str(int(flops / _FLOPS_A_NANOSECOND))):
            return kernel(*inputs)

    return call


def launch_small(name: str, body: Any, out_type: Any, blocks: int, scratch: Any = ()) -> Any:
    """A kernel of one warpgroup a block, for work that memory bounds."""
    params = plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=SEMANTICS)
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        kernel_name=name,
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=params,
    )


def specialize(load: Callable[[], None], work: Callable[[jax.Array], None]) -> None:
    """Run `work` on each computing warpgroup, with the registers that the one which runs `load` gives up."""
    warpgroup = lax.axis_index("warpgroup")

    def worker() -> None:
        plgpu.set_max_registers(240, action="increase")
        work(warpgroup)

    def loader() -> None:
        plgpu.set_max_registers(24, action="decrease")
        load()

    lax.cond(warpgroup < WORKERS, worker, loader)


def tiles(shape: tuple[int, ...], dtype: Any, swizzle: int = 128) -> Any:
    """Shared memory in the layout that the tensor cores read."""
    tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


def ring_barriers(stages: int, *, copies: int = 1, readers: int = WORKERS) -> tuple[Any, ...]:
    return tuple(plgpu.Barrier(num_arrivals=count, num_barriers=stages) for count in (copies, readers))


@dataclasses.dataclass(frozen=True)
class Ring:
    """Buffers that the loader fills and the workers read, in turn. Steps count up from 0."""

    full: Ref
    free: Ref

    def slot(self, step: Any) -> jax.Array:
        return rem(step, self.full.shape[0])

    def claim(self, step: Any) -> tuple[jax.Array, Ref]:
        """For the loader: a slot that it may overwrite, and the barrier for its copies."""
        slot = self.slot(step)
        pl.when(step >= self.full.shape[0])(lambda: plgpu.barrier_wait(self.free.at[slot]))
        return slot, self.full.at[slot]

    def drain(self, steps: Any) -> None:
        """For the loader: wait until the last steps have been read."""
        stages = self.full.shape[0]
        pl.loop(jnp.maximum(steps - stages, 0), steps)(lambda step: plgpu.barrier_wait(self.free.at[self.slot(step)]))

    def wait(self, step: Any) -> jax.Array:
        plgpu.barrier_wait(self.full.at[self.slot(step)])
        return self.slot(step)

    def release(self, step: Any) -> None:
        plgpu.barrier_arrive(self.free.at[self.slot(step)])


def rem(a: Any, b: Any) -> jax.Array:
    """For counters, which are never negative; `%` and `//` spend instructions on signs."""
    return lax.rem(jnp.int32(a), jnp.int32(b))


def div(a: Any, b: Any) -> jax.Array:
    return lax.div(jnp.int32(a), jnp.int32(b))


def along_rows(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """One value a row, spread over a tile."""
    return lax.broadcast_in_dim(x, shape, [0])


def along_columns(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcast_in_dim(x, shape, [1])


def tiled(tiling: Any, *, warp_dims: tuple[int, ...], lane_dims: tuple[int, ...]) -> Any:
    return plgpu.Layout.TILED(tiling, warp_dims=warp_dims, lane_dims=lane_dims, vector_dim=-1)
