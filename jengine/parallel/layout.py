"""The two views of the weights.

The logical view has one tensor for each of the model's names, in its own shape, on every mesh. Optax and checkpoints
see only that. The compute view is what the step reads: the encoder, embedding and head under their names, and the
layers as slots, each tensor with a leading axis over the pipeline's stages and, within a stage, its chunks. A fixed
tensor, such as LoRA's base, lies in the compute view alone.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jengine.model import Architecture, Part, Tensors, TensorSpec
from jengine.parallel.expert import check_experts
from jengine.parallel.mesh import WEIGHT_AXES
from jengine.parallel.stages import balance, check_stages, fill_slots, head_cost


class Split(NamedTuple):
    """How FSDP splits a tensor: an axis of its logical shape, over some of the mesh's."""

    axis: int
    over: tuple[str, ...]

    @classmethod
    def of(cls, spec: TensorSpec, mesh: Mesh) -> "Split | None":
        """Experts stay on their shard of the expert axis, and only the other axes gather them."""
        over = tuple(x for x in WEIGHT_AXES if mesh.shape[x] > 1 and not (spec.by_expert and x == "expert"))
        axis = split_axis(spec.held_shape(mesh.shape["expert"]), math.prod(mesh.shape[axis] for axis in over))
        return None if axis is None or spec.derived else cls(axis, over)


@dataclasses.dataclass(frozen=True)
class Placement:
    """A tensor of the compute view."""

    spec: TensorSpec
    members: tuple[str | None, ...]  # The logical tensor in each row; None where a chunk has no layer to put here.
    staged: bool
    split: Split | None

    @property
    def partition(self) -> P:
        axes: list[tuple[str, ...]] = [("expert",) * self.spec.by_expert] + [()] * (len(self.spec.shape) - 1)
        if self.split is not None:
            axes[self.split.axis] += self.split.over
        return _partition([("pipeline",)] * self.staged + axes)


def _partition(axes: list[tuple[str, ...]]) -> P:
    while axes and not axes[-1]:
        axes = axes[:-1]
    return P(*(x or None for x in axes))


def split_axis(shape: tuple[int, ...], shards: int) -> int | None:
    """The first axis that divides evenly. Vectors stay whole: gathering one costs more than it saves."""
    if shards == 1 or len(shape) < 2:
        return None
    return next((axis for axis, size in enumerate(shape) if size % shards == 0), None)


@dataclasses.dataclass(frozen=True)
class Slot:
    part: Part  # Its names are keys of the compute view.
    layers: tuple[int | None, ...]  # The layer that each position runs here.

    @property
    def filled(self) -> tuple[bool, ...]:
        return tuple(layer is not None for layer in self.layers)


def check_layout(architecture: Architecture, sizes: Mapping[str, int], chunks: int) -> None:
    check_stages(architecture, sizes, chunks)
    check_experts(architecture, sizes)


class WeightLayout:
    """See `schedule` for stages, chunks and positions."""

    def __init__(self, architecture: Architecture, mesh: Mesh, dtype: jnp.dtype, chunks: int = 1) -> None:
        self.mesh, self.dtype, self.stages = mesh, dtype, mesh.shape["pipeline"]
        check_layout(architecture, mesh.shape, chunks)
        self.chunks = chunks if self.stages > 1 else 1
        self.counts = balance(len(architecture.layers), self.stages * self.chunks, head_cost(architecture))
        self.tensors, self.trainable = architecture.tensors, architecture.trainable
        self.observed = [name for name, spec in self.tensors.items() if spec.observed]
        self._casts = architecture.casts
        self.masters = [name for name, spec in self.tensors.items() if not spec.fixed]
        self.placements: dict[str, Placement] = {}
        self.slots: list[Slot] = []
        for part in (*architecture.encoder, architecture.embed, architecture.head, *architecture.heads.values()):
            for name in part.names.values():
                self._place(name, self.tensors[name], (name,), staged=False)
        for filling in fill_slots(architecture.layers, self.counts):
            self._add_slot(architecture.layers, filling)

    def _add_slot(self, layers: Sequence[Part], filling: list[int | None]) -> None:
        rows = [None if n is None else layers[n] for stage in range(self.stages) for n in filling[stage :: self.stages]]
        part = Part.under(f"slots.{len(self.slots)}", next(filter(None, rows)).blueprint)
        self.slots.append(Slot(part, tuple(filling)))
        for path, spec in part.blueprint.tensors:
            members = tuple(None if layer is None else layer.names[path] for layer in rows)
            self._place(part.names[path], spec, members, staged=True)

    def _place(self, key: str, spec: TensorSpec, members: tuple[str | None, ...], *, staged: bool) -> None:
        self.placements[key] = Placement(spec, members, staged, Split.of(spec, self.mesh))

    def logical_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """Where a master weight lies. It depends on the shape alone, so it places any optimizer's state too."""
        left = list(shape)
        axes: list[tuple[str, ...]] = [()] * len(shape)
        # First as in the compute view: to move a split to another axis, XLA would gather the whole tensor.
        for choice in (WEIGHT_AXES, ("pipeline",)):
            over = tuple(name for name in choice if self.mesh.shape[name] > 1)
            shards = math.prod(self.mesh.shape[name] for name in over)
            if (axis := split_axis(tuple(left), shards)) is not None:
                left[axis] //= shards
                axes[axis] += over
        return NamedSharding(self.mesh, _partition(axes))

    @functools.cached_property
    def homes(self) -> dict[str, tuple[str, int | None]]:
        """For each logical tensor, its key in the compute view, and its row if it lies in a slot."""
        return {
            name: (key, row if at.staged else None)
            for key, at in self.placements.items()
            for row, name in enumerate(at.members)
            if name is not None
        }

    def abstract_tensors(self) -> dict[str, Any]:
        return {name: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for name, spec in self.tensors.items()}

    def partitions(self) -> dict[str, P]:
        return {key: at.partition for key, at in self.placements.items()}

    def unsplit_share(self) -> float:
        """The share of the weights that WEIGHT_AXES cannot split, and so every device holds whole."""
        specs = [at.spec for at in self.placements.values()]
        # Experts that no axis splits further are still split by the expert axis.
        apart = self.mesh.shape["expert"] > 1
        whole = [at.spec for at in self.placements.values() if at.split is None and not (at.spec.by_expert and apart)]
        return sum(math.prod(spec.shape) for spec in whole) / sum(math.prod(spec.shape) for spec in specs)

    def compute_copy(self, masters: Tensors) -> Tensors:
        def cast(name: str, x: jax.Array) -> jax.Array:
            return (
                self._casts[name](masters)
                if name in self._casts
                else x.astype(self.tensors[name].held_type(self.dtype))
            )

        return self.to_compute({name: cast(name, x) for name, x in masters.items()})

    def to_compute(self, logical: Mapping[str, jax.Array]) -> Tensors:
        return {
            key: stack_rows([None if name is None else logical[name] for name in at.members], at.staged)
            for key, at in self.placements.items()
            if next(filter(None, at.members)) in logical
        }

    def to_logical(self, view: Tensors) -> Tensors:
        return {
            name: view[key] if row is None else view[key][row] for name, (key, row) in self.homes.items() if key in view
        }


def stack_rows(rows: Sequence[jax.Array | None], staged: bool) -> jax.Array:
    first = next(x for x in rows if x is not None)
    # A copy, so that the two views never share a buffer that one of them donates.
    return jnp.stack([jnp.zeros_like(first) if x is None else x for x in rows]) if staged else jnp.copy(first)
