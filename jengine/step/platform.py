"""Defaults, XLA options and workarounds for the kind of device."""

import collections
import math
import os
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from jengine.batching.shapes import GPU_TOKENS
from jengine.parallel.layout import WeightLayout

_XLA_COMBINES = 30 * 2**20  # By default, XLA joins gathers up to this many bytes.


class Sizes(NamedTuple):
    microbatch_tokens: int
    head_chunks: tuple[int, ...]
    tile: int = 512  # The tokens that an MLP takes at a time, where a long micro-batch is computed again in full.
    tail_from: int | None = None  # See `Planner`. On a CPU, compiling costs more than padding.


GPU_SIZES = Sizes(GPU_TOKENS, (4096, 1024), GPU_TOKENS, tail_from=GPU_TOKENS)


def default_sizes(mesh: Mesh) -> Sizes:
    return GPU_SIZES if mesh.devices.flat[0].platform == "gpu" else Sizes(256, (128,))


def local_card(mesh: Mesh) -> Any:
    """One of the mesh's GPUs that this process can run on. A CPU is none, nor is a card that is only compiled for."""
    return next((device for device in _present(mesh) if device.platform == "gpu"), None)


def _present(mesh: Mesh) -> list[Any]:
    return [device for device in jax.local_devices() if device in mesh.local_devices]


def memory_limit(mesh: Mesh) -> int | None:
    """The bytes that JAX may take on the smallest of this process's devices. A CPU has no such limit."""
    return min(((device.memory_stats() or {}).get("bytes_limit", 0) for device in _present(mesh)), default=0) or None


def free_memory(mesh: Mesh) -> float:
    """The bytes that JAX may still take on the fullest of this process's devices."""
    reports = (device.memory_stats() or {} for device in _present(mesh))
    return min((x["bytes_limit"] - x["bytes_in_use"] for x in reports if "bytes_limit" in x), default=math.inf)


def compiler_options(mesh: Mesh, offload: Collection[str] = (), layout: WeightLayout | None = None) -> dict[str, Any]:
    """Options for a program that moves these things to and from the host, less any that the user set in XLA_FLAGS.

    The `layout` is for programs that run the layers.
    """
    platform = mesh.devices.flat[0].platform
    options: dict[str, Any] = {}
    if platform == "gpu":
        # cuBLAS measured faster than Triton here, and it can add a weight's gradient to the accumulator in place.
        options["xla_gpu_enable_triton_gemm"] = False
        # Merging the key and value projections costs more in slices and concatenations than it saves.
        options["xla_gpu_dot_merger_threshold_mb"] = 0
        if mesh.size > 1 or offload:
            # It would fetch the optimizer's state long before its use, until the device is full.
            options["xla_gpu_enable_latency_hiding_scheduler"] = "optimizer" not in offload
        if layout is not None and layout.stages > 1 and (largest := _largest_gather(layout)) > _XLA_COMBINES:
            # One gather travels at a time, and in a stage the small ones would find no work left to travel beside.
            options["xla_gpu_all_gather_combine_threshold_bytes"] = largest
        if mesh.shape["expert"] > 1 and jax.__version_info__ >= (0, 11, 2):
            # Without it, the ragged exchange raises on cards that turn out to have no peer access.
            options["xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback"] = True
        if offload:
            # This pass takes host buffers for the device's, and repeats work to make room that is not needed.
            options["xla_disable_hlo_passes"] = "rematerialization"
    elif platform == "cpu" and mesh.size > 1:
        # Before JAX 0.12 this scheduler lets collectives race, which aborts the process.
        options["xla_cpu_enable_concurrency_optimized_scheduler"] = False
    flags = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return {name: value for name, value in options.items() if not flags & {name, f"no{name}"}}


def _largest_gather(layout: WeightLayout) -> int:
    """The bytes of the largest tensor that a layer gathers."""
    sizes = [0]
    for at in layout.placements.values():
        if at.staged and at.split is not None:
            shard = NamedSharding(layout.mesh, at.partition).shard_shape((layout.stages, *at.spec.shape))
            shards = math.prod(layout.mesh.shape[axis] for axis in at.split.over)
            sizes.append(math.prod(shard) * shards * at.spec.held_type(layout.dtype).itemsize)
    return max(sizes)


def collectives_race(mesh: Mesh) -> bool:
    """Whether a device starts a collective as soon as its input is ready.

    A CPU does. One that waits in two at once takes the thread of another device, and all of them hang.
    """
    return mesh.devices.flat[0].platform == "cpu"


class Throttle:
    """Keeps the host a few calls ahead of a CPU mesh: before JAX 0.12, collectives deadlock behind a long queue."""

    def __init__(self, mesh: Mesh) -> None:
        self._active = mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"
        self._pending: collections.deque[jax.Array] = collections.deque()

    def after(self, result: jax.Array) -> None:
        if self._active and not isinstance(result, jax.core.Tracer):
            self._pending.append(result)
            if len(self._pending) > 4 and not (oldest := self._pending.popleft()).is_deleted():
                oldest.block_until_ready()
