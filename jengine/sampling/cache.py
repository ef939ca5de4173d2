"""Run the model's own layers on a few new tokens of each row, with the keys and values of the earlier ones cached."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.batching.batch import Tokens
from jengine.kernels.matmul import einsum
from jengine.model import Architecture, Blueprint, Context, Part, Tensors
from jengine.parallel import fsdp, pipeline
from jengine.parallel.expert import ExpertSplit
from jengine.parallel.layout import WeightLayout

# The keys and values of each attention of a layer, [rows, key heads, places, width].
LayerCache = list[tuple[jax.Array, jax.Array]]


class Places(NamedTuple):
    """Rows are padded on the left, so that all write to the same places of the cache."""

    new: jax.Array  # [new tokens]
    first: jax.Array  # [rows]: where each row begins.


@dataclasses.dataclass(eq=False)
class _CachedAttention:
    """Takes the place of `ContextSplit` for one run of one layer, and collects its new cache."""

    places: Places
    size: int
    before: LayerCache | None
    after: LayerCache = dataclasses.field(default_factory=list)

    def apply(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float, window: int | None = None
    ) -> jax.Array:
        new, first = self.places
        k, v = (x.reshape(len(first), len(new), *x.shape[1:]).swapaxes(1, 2) for x in (k, v))
        empty = (jnp.zeros((*x.shape[:2], self.size, x.shape[3]), x.dtype) for x in (k, v))
        held = empty if self.before is None else self.before[len(self.after)]
        k, v = (lax.dynamic_update_slice_in_dim(old, x, new[0], 2) for old, x in zip(held, (k, v), strict=True))
        self.after.append((k, v))

        grouped = q.reshape(len(first), len(new), k.shape[1], -1, q.shape[2])
        scores = einsum("bqngd,bnkd->bngqk", grouped, k, jnp.float32) * scale
        keys = jnp.arange(self.size)[None, None]
        visible = (first[:, None, None] <= keys) & (keys <= new[None, :, None])
        if window is not None:
            visible &= keys > new[None, :, None] - min(window, self.size)
        shares = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -1e30))
        return einsum("bngqk,bnkd->bqngd", shares.astype(v.dtype), v).reshape(*q.shape[:2], -1)

    def total(self, x: jax.Array, segments: jax.Array | None) -> jax.Array:
        """Only auxiliary losses read it, and those are dropped."""
        return x.astype(jnp.promote_types(x.dtype, jnp.int32))


@dataclasses.dataclass(frozen=True, eq=False)
class CachedModel:
    """Lives for one trace inside a shard_map. `weights` are this device's shards of the compute view."""

    architecture: Architecture
    layout: WeightLayout
    weights: Tensors
    size: int  # Places in the cache.

    def advance(
        self, cache: list[LayerCache] | None, ids: jax.Array, places: Places
    ) -> tuple[jax.Array, list[LayerCache], Tensors]:
        """For [rows, new] ids: flat hidden states, the cache, and the layers' choices as [rows, new, layers, ...]."""
        positions = (places.new[None] - places.first[:, None]).ravel()
        owners = jnp.where(positions >= 0, jnp.arange(ids.size) // ids.shape[1], -1)
        tokens = Tokens(ids.ravel(), jnp.maximum(positions, 0), owners, jnp.zeros(ids.size), jnp.zeros((1, 1), int))
        experts = ExpertSplit(self.layout.mesh.shape["expert"])
        context = Context(tokens, self.architecture.positional(tokens), self.layout.dtype, None, experts)  # type: ignore[arg-type]
        hidden, after, choices = self._bound(self.architecture.embed)(context), [], []
        for number, layer in enumerate(self.architecture.layers):
            weights = {path: self._whole(name) for path, name in layer.names.items()}
            before = None if cache is None else cache[number]
            hidden, own, chosen = _run_layer(layer.blueprint, self.size, weights, hidden, context, places, before)
            after.append(own)
            choices.append(chosen)
        stacked = {
            name: jnp.stack([own[name].reshape(*ids.shape, -1) for own in choices if name in own], axis=2)
            for name in self.architecture.layer_inputs
        }
        return hidden, after, stacked

    def logits(self, hidden: jax.Array) -> jax.Array:
        head = self._bound(self.architecture.head)
        return head.logits(head(hidden)).astype(jnp.float32)

    def _bound(self, part: Part) -> Any:
        return part.bind({name: self._whole(name) for name in part.names.values()})

    def _whole(self, name: str) -> jax.Array:
        """Every device runs every layer on its own rows, so a stage lends its weights to the others."""
        key, row = self.layout.homes[name]
        shard = self.weights[key]
        if row is not None:
            stage, chunk = divmod(row, self.layout.chunks)
            shard = pipeline.from_stage(shard[chunk], stage)
        return fsdp.gather(shard, self.layout.placements[key].split).astype(jnp.float32)


# The jit traces equal layers once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_layer(
    blueprint: Blueprint,
    size: int,
    weights: Tensors,
    hidden: jax.Array,
    context: Context,
    places: Places,
    cache: LayerCache | None,
) -> tuple[jax.Array, LayerCache, Tensors]:
    attention = _CachedAttention(places, size, cache)
    output = blueprint.bind(weights)(hidden, dataclasses.replace(context, token_split=attention))
    return output.hidden, attention.after, output.choices
