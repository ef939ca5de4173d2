"""Run the model's own layers on a few new tokens, with what they need of the earlier ones cached."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jengine.batching.batch import Tokens
from jengine.kernels.spans import Spans
from jengine.model import Architecture, Blueprint, Context, LayerOutput, Part, Tensors
from jengine.model.activations import Features, run_embedding, run_layer
from jengine.model.context import Patches
from jengine.model.plain import PlainMixer
from jengine.parallel import fsdp, tensor
from jengine.parallel.expert import ExpertSplit
from jengine.parallel.layout import WeightLayout
from jengine.sampling.cache import Cache, CachedMixer, Rows


@dataclasses.dataclass(frozen=True, eq=False)
class CachedModel:
    """Lives for one trace inside a shard_map. `weights` are this device's shards of a serving layout's view."""

    architecture: Architecture
    layout: WeightLayout
    weights: Tensors

    def advance(
        self, cache: Cache | None, rows: Rows, images: Features | None = None
    ) -> tuple[jax.Array, Cache, Tensors]:
        """Flat hidden states, the extended cache, and the layers' choices as [rows, new, layers, ...].

        `images` has the encoder's row for each new token. The cache's first part is the embedding.
        """
        context = self._context(rows)
        after: list[Cache] = []

        def next_part() -> Cache | None:
            return None if cache is None else Cache(cache.pages[len(after)], cache.states[len(after)])

        def call(part: Part, hidden: jax.Array, context: Context) -> LayerOutput:
            held = {path: self._held(key) for path, key in part.names.items()}
            cuts = tuple((path, cut) for path, key in part.names.items() if (cut := self.layout.placements[key].cut))
            output, own = _with_cache(part.blueprint, cuts, held, hidden, context, rows, next_part())
            after.append(own)
            return output

        mixer = CachedMixer(rows, next_part())
        embedding_context = dataclasses.replace(context, token_mixer=mixer)
        activations = run_embedding(self.bound(self.architecture.embed), images, embedding_context)
        after.append(mixer.after)
        choices = []
        for number, slot in enumerate(self.layout.slots[: len(self.architecture.sampled_layers)]):
            activations, output = run_layer(functools.partial(call, slot.part), activations, context, number)
            choices.append(output.choices)
        stacked = {
            name: jnp.stack([own[name].reshape(*rows.ids.shape, -1) for own in choices if name in own], axis=2)
            for name in self.architecture.traits.layer_inputs
        }
        return activations.hidden, Cache([own.pages for own in after], [own.states for own in after]), stacked

    def logits(self, hidden: jax.Array) -> jax.Array:
        head = self.bound(self.architecture.head)
        return head.logits(head(hidden)).astype(jnp.float32)

    def bound(self, part: Part) -> Any:
        """A part that is not a layer."""
        return part.bind({name: self._held(name).astype(jnp.float32) for name in part.names.values()})

    def _held(self, key: str) -> jax.Array:
        at = self.layout.placements[key]
        return fsdp.gather(self.weights[key][0] if at.staged else self.weights[key], at.split)

    def _context(self, rows: Rows) -> Context:
        """The embedding and each layer put a mixer of their own in place of this one's."""
        positions = (rows.places - rows.first[:, None]).ravel()
        index = jnp.arange(len(positions))
        owners = jnp.where(positions >= 0, index // rows.ids.shape[1], -1)
        unused = jnp.zeros(len(index)), jnp.zeros((1, 1), int)  # The weights and the segments.
        tokens = Tokens(rows.ids.ravel(), jnp.maximum(positions, 0), owners, *unused)
        if rows.position_shifts is not None:
            tokens = dataclasses.replace(tokens, position_shifts=rows.position_shifts.reshape(len(index), -1))
        patches = None
        if rows.image_ends is not None:
            tokens = dataclasses.replace(tokens, media_rows=jnp.where(rows.image_ends.ravel() > 0, index, -1))
            patches = Patches({}, Spans(index, index), PlainMixer())
        experts = ExpertSplit.over(self.layout.mesh)
        return Context(tokens, self.architecture.positional(tokens), self.layout.dtype, PlainMixer(), experts, patches)


# The jit traces equal layers once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _with_cache(
    blueprint: Blueprint,
    cuts: tuple[tuple[str, tensor.Cut], ...],
    held: Tensors,
    hidden: jax.Array,
    context: Context,
    rows: Rows,
    cache: Cache | None,
) -> tuple[LayerOutput, Cache]:
    mixer, by_path = CachedMixer(rows, cache), dict(cuts)
    whole = blueprint.widened(
        {path: tensor.gather_cut(x, by_path.get(path)) for path, x in held.items()}, hidden, context
    )
    blocks = tensor.RepeatedTokens(context.tokens, tensor.own_parts(whole, held, by_path)) if cuts else None
    output = blueprint.bind(whole)(hidden, dataclasses.replace(context, token_mixer=mixer, tensor_mixer=blocks))
    return output, mixer.after
