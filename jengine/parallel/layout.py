"""The two views of the weights.

The logical view has one tensor for each of the model's names, in its own shape, on every mesh. Optax and checkpoints
see only that. The compute view is what a call reads: the encoder, embedding and head under their names, and the
layers as slots, each tensor with a leading axis over the pipeline's stages and, within a stage, its chunks. LoRA's
base lies in the compute view alone. A tensor that a layer shares with another part has a copy for each use.
A quantised tensor lies there as its words, whose shape and type its Placement has.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jengine.model import Architecture, Part, Role, Tensors, TensorSpec
from jengine.parallel.expert import check_experts
from jengine.parallel.mesh import WEIGHT_AXES, above_one, shards_over
from jengine.parallel.stages import balance, check_stages, fill_slots, head_cost
from jengine.parallel.tensor import Cut, check_tensor, cuts_of


class Split(NamedTuple):
    """How FSDP splits a tensor: an axis of its logical shape, over some of the mesh's."""

    axis: int
    over: tuple[str, ...]

    @classmethod
    def of(cls, spec: TensorSpec, mesh: Mesh, kept: Mapping[str, int]) -> "Split | None":
        """The mesh's axes that are `kept` never gather the tensor. Each has split an axis of it already."""
        over = tuple(name for name in above_one(mesh, WEIGHT_AXES) if name not in kept)
        axis = split_axis(_used_shape(spec, mesh, kept), shards_over(mesh, *over))
        return None if axis is None or spec.derived else cls(axis, over)


def _kept(spec: TensorSpec, cut: Cut | None) -> dict[str, int]:
    """Experts stay on their shard of the expert axis, and a block's matrices on theirs of the tensor axis."""
    kept = {"expert": 0} if spec.by_expert else {}
    return kept | {"tensor": cut.axis or 0} if cut and cut.held else kept


def _used_shape(spec: TensorSpec, mesh: Mesh, kept: Mapping[str, int]) -> tuple[int, ...]:
    shape = list(spec.shape)
    for name, axis in kept.items():
        shape[axis] //= mesh.shape[name]
    return tuple(shape)


@dataclasses.dataclass(frozen=True)
class Placement:
    """A tensor of the compute view."""

    spec: TensorSpec
    members: tuple[str | None, ...]  # The logical tensor in each row; None where a chunk has no layer to put here.
    staged: bool
    split: Split | None
    cut: Cut | None

    def used_shape(self, mesh: Mesh) -> tuple[int, ...]:
        """Of what FSDP gathers."""
        return _used_shape(self.spec, mesh, _kept(self.spec, self.cut))

    @property
    def partition(self) -> P:
        axes: list[tuple[str, ...]] = [()] * len(self.spec.shape)
        for name, axis in _kept(self.spec, self.cut).items():
            axes[axis] += (name,)
        if self.split is not None:
            axes[self.split.axis] += self.split.over
        return _partition([("pipeline",), *axes] if self.staged else axes)


def _partition(axes: list[tuple[str, ...]]) -> P:
    while axes and not axes[-1]:
        axes = axes[:-1]
    return P(*(x or None for x in axes))


def split_axis(shape: tuple[int, ...], shards: int) -> int | None:
    """The first axis that divides evenly. Vectors stay whole: gathering one costs more than it saves."""
    if shards == 1 or len(shape) < 2:
        return None
    return next((axis for axis, size in enumerate(shape) if size % shards == 0), None)


class Copy(NamedTuple):
    key: str
    row: int | None  # None outside the slots.

    def read(self, view: Tensors) -> jax.Array:
        return view[self.key] if self.row is None else view[self.key][self.row]


@dataclasses.dataclass(frozen=True)
class Slot:
    part: Part  # Its names are keys of the compute view.
    layers: tuple[int | None, ...]  # The layer that each virtual stage runs here.

    @property
    def filled(self) -> tuple[bool, ...]:
        return tuple(layer is not None for layer in self.layers)


def check_layout(architecture: Architecture, sizes: Mapping[str, int], chunks: int) -> None:
    check_stages(architecture, sizes, chunks)
    check_experts(architecture, sizes)
    check_tensor(architecture, sizes)


class WeightLayout:
    """See `schedule` for stages, chunks and virtual stages."""

    def __init__(self, architecture: Architecture, mesh: Mesh, dtype: jnp.dtype, chunks: int = 1) -> None:
        self.mesh = mesh
        self.dtype = dtype
        self.stages = mesh.shape["pipeline"]
        check_layout(architecture, mesh.shape, chunks)
        self.chunks = chunks if self.stages > 1 else 1
        self.counts = balance(len(architecture.layers), self.stages * self.chunks, head_cost(architecture))
        self.tensors = architecture.tensors
        self.trainable = architecture.trainable
        self.observed = architecture.with_role(Role.OBSERVED)
        self.masters = [name for name, spec in self.tensors.items() if spec.role is not Role.BASE]
        self._casts = architecture.upkeep.casts
        self.placements: dict[str, Placement] = {}
        self.slots: list[Slot] = []
        own_heads = architecture.tuning.heads.values()
        for part in (*architecture.vision.encoder, architecture.embed, architecture.head, *own_heads):
            for name in part.names.values():
                self._place(name, self.tensors[name], (name,), staged=False)
        for filling in fill_slots(architecture.layers, self.counts):
            self._add_slot(architecture.layers, filling)

    def _add_slot(self, layers: Sequence[Part], filling: list[int | None]) -> None:
        rows = [None if n is None else layers[n] for stage in range(self.stages) for n in filling[stage :: self.stages]]
        part = Part.under(f"slots.{len(self.slots)}", next(filter(None, rows)).blueprint)
        self.slots.append(Slot(part, tuple(filling)))
        cuts = cuts_of(part.blueprint, shards_over(self.mesh, "tensor"))
        for path, spec in part.blueprint.tensors:
            members = tuple(None if layer is None else layer.names[path] for layer in rows)
            self._place(part.names[path], spec, members, staged=True, cut=cuts.get(path))

    def _place(
        self, key: str, spec: TensorSpec, members: tuple[str | None, ...], *, staged: bool, cut: Cut | None = None
    ) -> None:
        split = Split.of(spec.held, self.mesh, _kept(spec, cut))
        self.placements[key] = Placement(spec.held, members, staged, split, cut)

    def logical_sharding(self, shape: tuple[int, ...], name: str | None = None) -> NamedSharding:
        """Where the master of that name lies, or any array that an optimizer keeps. Only a cut depends on the name."""
        left = list(shape)
        axes: list[tuple[str, ...]] = [()] * len(shape)
        # First as in the compute view: to move a split to another axis, XLA would gather the whole tensor.
        of_weights = list(WEIGHT_AXES)
        at = self.placements[self.copies[name][0].key] if name in self.copies else None
        if at and at.spec.shape == shape and (axis := _kept(at.spec, at.cut).get("tensor")) is not None:
            left[axis] //= self.mesh.shape["tensor"]
            axes[axis] += ("tensor",)
            of_weights.remove("tensor")
        for choice in (of_weights, ["pipeline"]):
            over = above_one(self.mesh, choice)
            shards = shards_over(self.mesh, *over)
            if (axis := split_axis(tuple(left), shards)) is not None:
                left[axis] //= shards
                axes[axis] += over
        return NamedSharding(self.mesh, _partition(axes))

    @functools.cached_property
    def copies(self) -> dict[str, list[Copy]]:
        """Where each logical tensor lies in the compute view."""
        copies: dict[str, list[Copy]] = {}
        for key, at in self.placements.items():
            for row, name in enumerate(at.members):
                if name is not None:
                    copies.setdefault(name, []).append(Copy(key, row if at.staged else None))
        return copies

    def abstract_tensors(self) -> dict[str, Any]:
        """In float32, or as the words of a quantised tensor."""
        return {
            name: jax.ShapeDtypeStruct(spec.held.shape, jnp.float32 if spec.form is None else spec.held.dtype)
            for name, spec in self.tensors.items()
        }

    def adds_in_kernel(self, key: str) -> bool:
        """Whether these are trained experts whose gradient needs no reducing, so their kernel can accumulate it."""
        at = self.placements[key]
        return at.spec.by_expert and at.spec.trainable and at.split is None and at.cut is None and self.chunks == 1

    def partitions(self) -> dict[str, P]:
        return {key: at.partition for key, at in self.placements.items()}

    def unsplit_share(self) -> float:
        """The share of the weights that WEIGHT_AXES cannot split, and so every device holds whole."""
        specs = [at.spec for at in self.placements.values()]
        unsplit = (at for at in self.placements.values() if at.split is None)
        whole = [at.spec for at in unsplit if at.used_shape(self.mesh) == at.spec.shape]
        return sum(math.prod(spec.shape) for spec in whole) / sum(math.prod(spec.shape) for spec in specs)

    def cut_share(self) -> float:
        """The share of the layers' weights that the tensor axis never gathers."""
        layers = [at for at in self.placements.values() if at.staged]
        cut = sum(math.prod(at.spec.shape) for at in layers if at.cut and at.cut.held)
        return cut / sum(math.prod(at.spec.shape) for at in layers)

    def compute_copy(self, masters: Tensors) -> Tensors:
        """The weights as the step reads them."""

        def cast(name: str) -> jax.Array:
            if name in self._casts:
                return self._casts[name](masters)
            return masters[name].astype(self.tensors[name].held.held_type(self.dtype))

        held = {name: cast(name) for name in masters}
        return self._view(held, lambda name, _: held[name])

    def sums_to_compute(self, sums: Tensors) -> Tensors:
        """Gradients or maxima in the compute view. A shared tensor's go to its first copy, so that they count once."""
        return self._view(
            sums, lambda name, copy: sums[name] if copy == self.copies[name][0] else jnp.zeros_like(sums[name])
        )

    def sums_to_logical(self, view: Tensors) -> Tensors:
        """Gradients or maxima by name. A shared tensor's are folded over its copies."""
        sums = {}
        for name, copies in self.copies.items():
            if copies[0].key in view:
                fold = jnp.maximum if self.tensors[name].role is Role.OBSERVED else jnp.add
                sums[name] = functools.reduce(fold, (copy.read(view) for copy in copies))
        return sums

    def _view(self, names: Container[str], value: Callable[[str, Copy], jax.Array]) -> Tensors:
        view = {}
        for key, at in self.placements.items():
            if any(name in names for name in at.members):
                copies = (Copy(key, row if at.staged else None) for row in range(len(at.members)))
                rows = [
                    None if name is None else value(name, copy) for name, copy in zip(at.members, copies, strict=True)
                ]
                view[key] = stack_rows(rows, at.staged)
        return view


def stack_rows(rows: Sequence[jax.Array | None], staged: bool) -> jax.Array:
    first = next(x for x in rows if x is not None)
    # A copy, so that the two views never share a buffer that one of them donates.
    return jnp.stack([jnp.zeros_like(first) if x is None else x for x in rows]) if staged else jnp.copy(first)
