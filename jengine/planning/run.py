"""A run as the engine would lay it out."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from jax.sharding import AbstractMesh

from jengine.batching.shapes import PATCHES_PER_TOKEN, Planner
from jengine.cards import H100
from jengine.kernels.attention import BLOCKWISE_GPU, Attention, attention_on
from jengine.kernels.tiles import tile_size
from jengine.model import Model, Part
from jengine.model.tensors import Axis
from jengine.parallel.context import ContextSplit, Strategy, token_multiple
from jengine.parallel.layout import WeightLayout
from jengine.parallel.mesh import batch_shards, mesh_shape
from jengine.parallel.schedule import Schedule, one_forward_one_backward
from jengine.parallel.stages import head_cost
from jengine.parallel.tensor import split_blocks
from jengine.step.platform import GPU_SIZES
from jengine.step.stage import Recompute

_ON_H100 = functools.partial(attention_on, H100)


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """A step of `samples` Datums of `length` tokens each, on GPUs. The other settings are the Engine's."""

    model: Model
    sizes: Mapping[str, int]  # Of the mesh's axes; 1 where missing.
    samples: int
    length: int
    microbatch_tokens: int | None = None
    recompute: Recompute = "selective"
    pipeline_chunks: int = 1
    context_strategy: Strategy = "auto"
    default_tokens: int = GPU_SIZES.microbatch_tokens  # For each device, where `microbatch_tokens` is None.
    kernel_for: Callable[[int], Attention] = _ON_H100  # By a head's width. Only its workspace is counted.
    device_kind: str = H100.device_kind  # It decides the other kernels, and fused ones keep less.
    offload: frozenset[str] = frozenset()

    @functools.cached_property
    def layout(self) -> WeightLayout:
        shape = mesh_shape(self.sizes)
        mesh: Any = AbstractMesh(tuple(shape.values()), tuple(shape))
        return WeightLayout(self.model.architecture, mesh, self.model.dtype, self.pipeline_chunks)

    @functools.cached_property
    def split(self) -> ContextSplit:
        specs = self.model.architecture.sizes.attention
        return ContextSplit.choose(lambda _: BLOCKWISE_GPU, specs, self.layout.mesh, self.context_strategy)

    @functools.cached_property
    def _packed(self) -> tuple[int, int]:
        shards = batch_shards(self.layout.mesh)
        default, multiple = self.default_tokens * self.split.shards, token_multiple(self.split.shards)
        planner = Planner(shards, True, self.microbatch_tokens, default, None, multiple, self.layout.stages)
        arrangement = planner.arrange([self.length] * self.samples)
        return arrangement.shape.tokens, len(arrangement.bins) // shards

    @property
    def tokens(self) -> int:
        """Of a micro-batch, before the context and tensor axes split it."""
        return self._packed[0]

    @property
    def own_tokens(self) -> int:
        return self.tokens // self.split.shards

    @property
    def possible(self) -> bool:
        """A pipeline cannot offload its activations."""
        return self.sizes.get("pipeline", 1) == 1 or "activations" not in self.offload

    @property
    def tile_tokens(self) -> int:
        """How many of a device's tokens an MLP takes at a time."""
        tiles = self.recompute == "full" and self.model.architecture.tuning.unrounded is None
        return tile_size(self.own_tokens, GPU_SIZES.tile if tiles else None)

    @property
    def tiled(self) -> bool:
        return self.tile_tokens < self.own_tokens

    @property
    def own_patches(self) -> int:
        """As many as a micro-batch has room for."""
        return PATCHES_PER_TOKEN * self.own_tokens if self.model.architecture.vision.encoder else 0

    @property
    def microbatches(self) -> int:
        """Of each data shard."""
        return self._packed[1]

    @functools.cached_property
    def schedule(self) -> Schedule:
        return one_forward_one_backward(self.microbatches, self.layout.stages, self.layout.chunks)

    @property
    def depth(self) -> int:
        """The passes whose activations a stage has room for: those of a full pipeline, however short the step is."""
        return one_forward_one_backward(4 * self.layout.stages, self.layout.stages, self.layout.chunks).depth

    @property
    def bubble(self) -> float:
        """The share of device time spent waiting, while the pipeline fills and drains and for its slowest stage."""
        *earlier, last = self.layout.counts
        return self.schedule.bubble([*earlier, last + head_cost(self.model.architecture, self.length / 2)])

    @property
    def waste(self) -> float:
        """The share of device time that goes to the bubble, to padding and to running layers again."""
        room = self.microbatches * batch_shards(self.layout.mesh) * self.tokens
        filled = min(1, self.samples * self.length / room)
        return 1 - filled * (1 - self.bubble) * (3 / 4 if self.recompute == "full" else 1)

    def split_blocks(self, part: Part) -> list[list[Axis]]:
        """For each block of a layer that the tensor axis splits, the axes that it splits."""
        return list(split_blocks(part.blueprint, self.split.tensor).values())

    def trained(self, keys: Any) -> list[str]:
        return [key for key in keys if self.layout.placements[key].spec.trainable]

    def elements(self, keys: Any, *, sharded: bool | None = None) -> int:
        """In one chunk's tensors of the compute view, gathered. `sharded` picks those that are split, or the rest."""
        chosen = (self.layout.placements[key] for key in set(keys))
        return sum(
            math.prod(at.used_shape(self.layout.mesh)) for at in chosen if sharded in (None, at.split is not None)
        )
