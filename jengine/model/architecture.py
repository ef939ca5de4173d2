"""A model as an embedding, a run of layers and a head, and the family that builds it from a config."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jengine.batching.batch import Batch, Tokens
from jengine.batching.media import MediaFormat
from jengine.batching.samples import Accepted, LayerInputs
from jengine.batching.statistics import Statistic
from jengine.kernels.attention import Attention
from jengine.model.info import BatchForwardInfo, DataBatchInfo, statistic_values, token_totals
from jengine.model.spellings import Spelling, whole
from jengine.model.tensors import Part, Tensors, TensorSpec


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    """A model that can be cut between any two layers.

    Bound to weights, `embed(context)` gives hidden states, `layer(hidden, context)` a LayerOutput, `head(hidden)` the
    final hidden states and `head.logits(hidden)` their logits. `positional(tokens)` runs once a micro-batch. `links`
    follow the optimizer in the Optax chain: they see every tensor, and as keywords the window's `statistics`, the
    `maxima` of its observed tensors, and the names that are `trainable`.

    A batch with media first runs the `encoder`: each `part(flow, patches)` gives the next Activations, from None to one with a
    row for each token that the media become.
    """

    embed: Part
    layers: Sequence[Part]
    head: Part
    positional: Callable[[Tokens], Any]
    vocab_size: int
    width: int  # Of the final hidden states.
    attention_width: int
    attention_heads: tuple[int, int]  # Of queries and of keys.
    flops_per_token: Callable[[float], float]  # Forward and backward, given how many keys a token attends to.
    experts_a_token: int = 0  # In each layer that has experts.
    auxiliary_gradient: bool = True  # False where the layers' auxiliary losses are all switched off.
    attends_only: bool = False  # Whether tokens meet only in `context.attend`, so that sampling can cache keys.
    layer_inputs: LayerInputs = dataclasses.field(default_factory=dict)
    media: MediaFormat | None = None
    encoder: Sequence[Part] = ()
    encoder_flops: Callable[[Any], float] = lambda _: 0.0  # Of the forward pass, given the DataBatchInfo.
    processor: Callable[..., Any] | None = None  # Opens what turns a chat's images into model inputs.
    links: Mapping[str, optax.GradientTransformation] = dataclasses.field(default_factory=dict)
    pre_batch_info: Callable[[Batch], DataBatchInfo] = dataclasses.field(default=jax.tree_util.Partial(token_totals))
    post_batch_info: Callable[[dict[str, Statistic]], BatchForwardInfo] = dataclasses.field(
        default=jax.tree_util.Partial(statistic_values)
    )
    # Tensors that a checkpoint may hold twice: the second name, and the name in use.
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The ways in which a checkpoint may store a tensor, the usual one first.
    spellings: Callable[[str, tuple[int, ...]], Sequence[Spelling]] = lambda name, _: [whole(name)]
    # Prefixes of a checkpoint's tensors that the model leaves out, with what they are, and the keys that say so.
    left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)
    export_config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    warnings: Sequence[str] = ()  # For an Engine to log.
    # Each logs what runs on this device, in this compute type and with this attention kernel.
    logs: Sequence[Callable[[Any, jnp.dtype, Attention], None]] = ()
    # How the compute copy of each `narrow` tensor is made from the masters.
    casts: Mapping[str, Callable[[Tensors], jax.Array]] = dataclasses.field(default_factory=dict)
    # The derived tensors' first values, given the mesh, the compute type and a reader of the other tensors.
    derive: Callable[[Mesh, jnp.dtype, Callable[[str], jax.Array]], Mapping[str, np.ndarray]] = lambda *_: {}
    # What `load_model` adds: the names of A and B for each adapted tensor, and the user's own heads.
    adapters: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    heads: Mapping[str, Part] = dataclasses.field(default_factory=dict)

    def map_parts(self, change: Callable[[Part], Part]) -> "Architecture":
        encoder, layers = ([change(part) for part in parts] for parts in (self.encoder, self.layers))
        embed, head, heads = change(self.embed), change(self.head), {name: change(x) for name, x in self.heads.items()}
        return dataclasses.replace(self, encoder=encoder, embed=embed, layers=layers, head=head, heads=heads)

    def flops(self, totals: DataBatchInfo) -> float:
        """Of the forward and backward passes over the data with these totals, without recomputation.

        Causal attention counts as half. Layers that are all frozen count as 2/3, and a frozen encoder as 1/3.
        """

        def trains(parts: Sequence[Part]) -> bool:
            names = (name for part in parts for name in part.names.values())
            return any(self.tensors[name].trainable and name not in self.adapter_tensors for name in names)

        per_token, per_key = self.flops_per_token(0), self.flops_per_token(1) - self.flops_per_token(0)
        weights = float(totals.step_consumed_tokens) * per_token * (1 if trains(self.layers) else 2 / 3)
        encoder = self.encoder_flops(totals) * (3 if trains(self.encoder) else 1)
        return weights + float(totals.squared_datum_lengths) / 2 * per_key + encoder

    @property
    def accepted(self) -> Accepted:
        return Accepted(self.vocab_size, self.layer_inputs, self.media)

    @functools.cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        parts = (*self.encoder, self.embed, *self.layers, self.head, *self.heads.values())
        return {part.names[path]: spec for part in parts for path, spec in part.blueprint.tensors}

    @property
    def trainable(self) -> list[str]:
        return [name for name, spec in self.tensors.items() if spec.trainable]

    @functools.cached_property
    def derived(self) -> frozenset[str]:
        return frozenset(name for name, spec in self.tensors.items() if spec.derived)

    @functools.cached_property
    def adapter_tensors(self) -> frozenset[str]:
        return frozenset(name for pair in self.adapters.values() for name in pair)

    @functools.cached_property
    def head_tensors(self) -> frozenset[str]:
        """Of the user's own heads."""
        return frozenset(name for part in self.heads.values() for name in part.names.values())

    @functools.cached_property
    def expert_counts(self) -> list[int]:
        """How many experts its layers have; empty for a dense model."""
        return sorted({spec.shape[0] for spec in self.tensors.values() if spec.by_expert})


@dataclasses.dataclass(frozen=True)
class Family:
    """An entry of the `jengine.models` group: the config keys that it reads with their defaults, and its builder."""

    defaults: Mapping[str, Any]
    build: Callable[[Mapping[str, Any]], Architecture]
    synonyms: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Other names of those keys.

    @property
    def sections(self) -> dict[str, Mapping[str, Any]]:
        """The configs within the config, such as `text_config`, with their own defaults."""
        return {key: value for key, value in self.defaults.items() if isinstance(value, Mapping)}

    def with_defaults(self, config: Mapping[str, Any]) -> dict[str, Any]:
        inner = {key: {**defaults, **(config.get(key) or {})} for key, defaults in self.sections.items()}
        return {**self.defaults, **config, **inner}
