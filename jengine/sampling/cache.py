"""Run the model's own layers on a few new tokens of each row, with what they need of the earlier ones cached."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.batching.batch import Tokens
from jengine.errors import ConfigError
from jengine.kernels.indexer import Index
from jengine.kernels.matmul import einsum
from jengine.model import Architecture, AttentionSpec, Blueprint, Context, LayerOutput, Part, Tensors
from jengine.model.activations import run_embedding, run_layer
from jengine.model.context import Recurrence
from jengine.model.plain import PlainMixer, causal_mask, indexed_mask
from jengine.parallel import fsdp, pipeline, tensor
from jengine.parallel.expert import ExpertSplit
from jengine.parallel.layout import WeightLayout

# An entry for each time that a layer's tokens meet, in order. Each is a tree of arrays with a leading axis of rows:
# the keys and values of an attention, [rows, key heads, places, head_dim], an indexer's keys, or the state of a
# recurrence.
LayerCache = list[Any]


class Places(NamedTuple):
    """Rows are padded on the left, so that all write to the same places of the cache."""

    new: jax.Array  # [new tokens]
    first: jax.Array  # [rows]: where each row begins.
    end: jax.Array  # No row's input goes as far as this place.


@dataclasses.dataclass(eq=False)
class _CachedMixer:
    """The TokenMixer of one run of one layer. It reads the cache from `before`, and collects the new one."""

    places: Places
    size: int
    before: LayerCache | None
    after: LayerCache = dataclasses.field(default_factory=list)

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, tokens: Tokens, spec: AttentionSpec, *, logsumexp: bool
    ) -> Any:
        both = self._attend(q, k, v, spec, causal_mask(self.places.new, self.size, spec.window)[None])
        return both if logsumexp else both[0]

    def attend_indexed(
        self, q: jax.Array, k: jax.Array, v: jax.Array, tokens: Tokens, spec: AttentionSpec, index: Index
    ) -> jax.Array:
        new, first, _ = self.places
        (keys,) = self._extended(index.keys[:, None])
        by_row = Index(self._by_row(index.queries), keys[:, 0])
        chosen = jax.vmap(lambda index, first: indexed_mask(index, spec.indexer, new, first))(by_row, first)
        return self._attend(q, k, v, spec, chosen & causal_mask(new, self.size, None)[None])[0]

    def _attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, spec: AttentionSpec, visible: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The output and the log-sum-exp. `visible` is [rows, new, places], and need not leave out a row's padding."""
        new, first, _ = self.places
        k, v = self._extended(k, v)
        grouped = q.reshape(len(first), len(new), k.shape[1], -1, q.shape[2])
        scores = einsum("bqngd,bnkd->bngqk", grouped, k, jnp.float32) * spec.scale
        in_row = first[:, None, None] <= jnp.arange(self.size)[None, None]
        scores = jnp.where((in_row & visible)[:, None, None], scores, -1e30)
        out = einsum("bngqk,bnkd->bqngd", jax.nn.softmax(scores).astype(v.dtype), v).reshape(*q.shape[:2], -1)
        return out, jnp.moveaxis(jax.nn.logsumexp(scores, axis=-1), 3, 1).reshape(q.shape[:2])

    def recur(self, recurrence: Recurrence, inputs: Any, weights: Any, segments: jax.Array) -> jax.Array:
        new, first, _ = self.places
        empty = recurrence.empty_state(inputs)
        state = self._entry(jax.tree.map(lambda x: jnp.broadcast_to(x, (len(first), *x.shape)), empty))
        starts = new[None] <= first[:, None]
        scan = jax.vmap(recurrence.scan, in_axes=(0, 0, 0, None))
        out, state = scan(state, starts, jax.tree.map(self._by_row, inputs), weights)
        self.after.append(state)
        return out.reshape(-1, *out.shape[2:])

    def total(self, x: jax.Array, segments: jax.Array | None) -> jax.Array:
        """Only auxiliary losses read it, and those are dropped."""
        return x.astype(jnp.promote_types(x.dtype, jnp.int32))

    def lengths(self, tokens: Tokens) -> jax.Array:
        new, first, end = self.places
        return jnp.repeat(end - first, len(new))

    def roll(self, x: jax.Array) -> jax.Array:
        raise ConfigError("sample: a layer reads later tokens, which do not exist yet")

    def _extended(self, *arrays: jax.Array) -> list[jax.Array]:
        """The next entry, with these [tokens, heads, head_dim] arrays written to the new places."""
        new = [self._by_row(x).swapaxes(1, 2) for x in arrays]
        held = self._entry([jnp.zeros((*x.shape[:2], self.size, x.shape[3]), x.dtype) for x in new])
        start = self.places.new[0]
        self.after.append([lax.dynamic_update_slice_in_dim(*pair, start, 2) for pair in zip(held, new, strict=True)])
        return self.after[-1]

    def _entry(self, empty: Any) -> Any:
        return empty if self.before is None else self.before[len(self.after)]

    def _by_row(self, x: jax.Array) -> jax.Array:
        return x.reshape(len(self.places.first), len(self.places.new), *x.shape[1:])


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
        """For [rows, new] ids: flat hidden states, the cache, and the layers' choices as [rows, new, layers, ...].

        The cache has an entry for each layer, and a last one for the embedding.
        """
        positions = (places.new[None] - places.first[:, None]).ravel()
        owners = jnp.where(positions >= 0, jnp.arange(ids.size) // ids.shape[1], -1)
        tokens = Tokens(ids.ravel(), jnp.maximum(positions, 0), owners, jnp.zeros(ids.size), jnp.zeros((1, 1), int))
        experts = ExpertSplit.over(self.layout.mesh)
        # The embedding and each layer get a mixer of their own in place of this one.
        context = Context(tokens, self.architecture.positional(tokens), self.layout.dtype, PlainMixer(), experts)
        after: list[LayerCache] = []

        def call(number: int, hidden: jax.Array, context: Context) -> LayerOutput:
            layer = self.architecture.layers[number]
            weights = {path: self._whole(name) for path, name in layer.names.items()}
            before = None if cache is None else cache[number]
            output, own = _with_cache(layer.blueprint, self.size, weights, hidden, context, places, before)
            after.append(own)
            return output

        embedding_mixer = _CachedMixer(places, self.size, None if cache is None else cache[-1])
        embedding_context = dataclasses.replace(context, token_mixer=embedding_mixer)
        activations = run_embedding(self._bound(self.architecture.embed), None, embedding_context)
        choices = []
        for number in range(len(self.architecture.sampled_layers)):
            activations, output = run_layer(functools.partial(call, number), activations, context, number)
            choices.append(output.choices)
        stacked = {
            name: jnp.stack([own[name].reshape(*ids.shape, -1) for own in choices if name in own], axis=2)
            for name in self.architecture.traits.layer_inputs
        }
        return activations.hidden, [*after, embedding_mixer.after], stacked

    def logits(self, hidden: jax.Array) -> jax.Array:
        head = self._bound(self.architecture.head)
        return head.logits(head(hidden)).astype(jnp.float32)

    def _bound(self, part: Part) -> Any:
        return part.bind({name: self._whole(name).astype(jnp.float32) for name in part.names.values()})

    def _whole(self, name: str) -> jax.Array:
        """Every device runs every layer on its own rows, so a stage lends its weights to the others."""
        key, row = self.layout.copies[name][0]
        shard = self.weights[key]
        if row is not None:
            stage, chunk = divmod(row, self.layout.chunks)
            shard = pipeline.from_stage(shard[chunk], stage)
        placement = self.layout.placements[key]
        return tensor.gather_cut(fsdp.gather(shard, placement.split), placement.cut)


# The jit traces equal layers once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _with_cache(
    blueprint: Blueprint,
    size: int,
    weights: Tensors,
    hidden: jax.Array,
    context: Context,
    places: Places,
    cache: LayerCache | None,
) -> tuple[LayerOutput, LayerCache]:
    mixer = _CachedMixer(places, size, cache)
    output = blueprint.bind_held(weights, hidden, context)(hidden, dataclasses.replace(context, token_mixer=mixer))
    return output, mixer.after
