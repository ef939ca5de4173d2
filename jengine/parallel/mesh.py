"""The device mesh and the meaning of its axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jengine.errors import ConfigError, require_positive

# Slowest links first: neighbouring devices share a node, and the last axes talk the most.
# A mesh has the last only where it is above 1, so the meshes that users built from the other five stay valid.
AXES = ("replica", "pipeline", "data", "expert", "context", "tensor")
# Each point on these axes trains on its own Datums.
BATCH_AXES = ("replica", "data", "expert")
# These axes split each weight between them. The first two lead, so that masters lie where their rows are used.
WEIGHT_AXES = ("expert", "tensor", "data", "context")
# These split a micro-batch's tokens.
TOKEN_AXES = ("context", "tensor")


def make_mesh(
    *,
    data: int = -1,
    replica: int = 1,
    pipeline: int = 1,
    context: int = 1,
    expert: int = 1,
    tensor: int = 1,
    devices: Sequence[Any] | None = None,
) -> Mesh:
    """Arrange the devices on six axes, whose sizes multiply to their number. One size may be -1, for what is left.

    Args:
        data: Splits the Datums, and shards the weights and the optimizer's state (FSDP).
        replica: Splits the Datums, and repeats the weights. With `data`, this is HSDP.
        pipeline: Splits the layers into stages.
        context: Splits each micro-batch's tokens, and shards the weights.
        expert: Splits the Datums and a layer's experts, and shards the other weights.
        tensor: Splits the heads of attention and the columns of MLPs, and between those blocks the tokens.
        devices: By default, all of them, on every process.
    """
    # A launcher may assign process ids to the nodes in turn, and JAX lists devices by process.
    devices = sorted(jax.devices(), key=_node) if devices is None else list(np.ravel(np.array(devices, dtype=object)))
    sizes = {"replica": replica, "pipeline": pipeline, "data": data, "expert": expert, "context": context}
    sizes["tensor"] = tensor
    if not devices or len(set(devices)) != len(devices):
        raise ConfigError("mesh: expected a list of distinct devices")
    sizes = resolve_sizes(sizes, len(devices))
    return Mesh(np.array(devices).reshape(list(sizes.values())), tuple(sizes))


def resolve_sizes(sizes: Mapping[str, int], devices: int) -> dict[str, int]:
    """The size of each axis, in the mesh's order and with -1 worked out."""
    free = [axis for axis in AXES if sizes.get(axis) == -1]
    if len(free) > 1:
        raise ConfigError(f"mesh: only one axis may be -1 (data is by default), got {' and '.join(free)}")
    fixed = {axis: size for axis, size in sizes.items() if axis not in free}
    for axis, size in fixed.items():
        require_positive(f"mesh.{axis}", size, integer=True)
    product = math.prod(fixed.values())
    if devices % product or (not free and product != devices):
        raise ConfigError(
            f"mesh: {describe(sizes)} does not fit {devices} device(s); the sizes must multiply to {devices}, "
            f"so choose them from {divisors(devices)}"
        )
    return mesh_shape(fixed | dict.fromkeys(free, devices // product))


def mesh_shape(sizes: Mapping[str, int]) -> dict[str, int]:
    """A mesh's axes and their sizes, which are 1 where none is given."""
    return {axis: sizes.get(axis, 1) for axis in AXES if axis != "tensor" or sizes.get(axis, 1) > 1}


def above_one(mesh: Mesh, axes: Sequence[str] = AXES) -> tuple[str, ...]:
    """Those of the `axes` that have several devices."""
    return tuple(axis for axis in axes if mesh.shape.get(axis, 1) > 1)


def shards_over(mesh: Mesh, *axes: str) -> int:
    return math.prod(mesh.shape.get(axis, 1) for axis in axes)


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def check_mesh(mesh: Any) -> None:
    """Refuse a mesh on which the step would not match one device."""
    if not isinstance(mesh, Mesh) or mesh.axis_names not in (AXES, AXES[:-1]) or mesh.explicit_axes:
        raise ConfigError(f"mesh: expected a mesh from jengine.make_mesh, got {mesh!r}")
    if jax.process_count() > 1 and not mesh.local_devices:
        raise ConfigError(f"mesh: it holds no device of process {jax.process_index()}")


def axes_across_nodes(mesh: Mesh) -> list[str]:
    """Those of the axes that talk most whose devices do not share a node."""
    nodes = np.vectorize(_node)(mesh.devices)
    return [axis for axis in above_one(mesh, ("expert", *TOKEN_AXES)) if np.diff(nodes, axis=AXES.index(axis)).any()]


def _node(device: Any) -> int:
    """XLA gives one slice index to the GPUs that share a host or an NVLink domain."""
    return getattr(device, "slice_index", 0)


def describe(sizes: Mapping[str, int]) -> str:
    return " x ".join(f"{axis}={size}" for axis, size in sizes.items() if size != 1) or "data=1"


def batch_shards(mesh: Mesh) -> int:
    return shards_over(mesh, *BATCH_AXES)


def weight_shards(mesh: Mesh) -> int:
    return shards_over(mesh, *WEIGHT_AXES)
