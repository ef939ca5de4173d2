"""What the engine asks of a model: an embedding, a run of layers and a head."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from jengine.batching.batch import Batch, Tokens
from jengine.batching.media import MediaFormat
from jengine.batching.samples import Accepted, LayerInputs
from jengine.encoder import Flow, Patches
from jengine.info import BatchForwardInfo, DataBatchInfo, statistic_values, token_totals
from jengine.kernels.experts import Experts
from jengine.spellings import Spelling, whole
from jengine.statistics import Statistic

Tensors = dict[str, jax.Array]
Scope = Literal["datum", "microbatch"]


class TensorSpec(NamedTuple):
    """A tensor's shape, its random start (mean + std * normal), and whether gradients train it."""

    shape: tuple[int, ...]
    mean: float = 0.0
    std: float = 0.0
    trainable: bool = True
    float32: bool = False  # Whether the step reads it unrounded, whatever the compute type.
    by_expert: bool = False  # Whether its first axis counts experts. A layer sees only those of its own expert shard.
    adaptable: bool = False  # Whether LoRA may adapt it; see `lora.adapter_of`.
    scalable: bool = False  # Whether it may run in FP8; see `fp8.layer.scaling_of`.
    narrow: jnp.dtype | None = None  # The type of its compute copy, where `Architecture.casts` makes that.
    derived: bool = False  # See `derived`.
    observed: bool = False  # Whether what comes back as its gradient is a maximum, which the window folds as one.
    frozen: bool = False  # Whether `freeze` keeps it from training. It keeps its master, so that it is never rounded.

    @property
    def fixed(self) -> bool:
        """Whether nothing can change it, so that it is held in the compute type alone."""
        return not (self.trainable or self.float32 or self.frozen)

    def held_type(self, compute_type: jnp.dtype) -> jnp.dtype:
        if self.narrow is not None:
            return self.narrow
        return jnp.dtype(jnp.float32) if self.float32 else compute_type

    def held_shape(self, expert_shards: int) -> tuple[int, ...]:
        """The shape that a layer sees."""
        return (self.shape[0] // expert_shards, *self.shape[1:]) if self.by_expert else self.shape


def parameter(*shape: int, **settings: Any) -> nnx.Param:
    """Declare a trainable tensor, with fields of TensorSpec. A module holds only its shape until a value is bound."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), spec=TensorSpec(shape, **settings))


def buffer(*shape: int, value: float = 0.0, std: float = 0.0) -> nnx.Variable:
    """Declare a tensor that stays in float32 and that only the model's own Optax links change."""
    spec = TensorSpec(shape, value, std, trainable=False, float32=True)
    return nnx.Variable(jax.ShapeDtypeStruct(shape, jnp.float32), spec=spec)


def derived(*shape: int, observed: bool = False) -> nnx.Variable:
    """Declare a buffer that no model file holds. `Architecture.derive` starts it, and a link gives its next value."""
    spec = TensorSpec(shape, trainable=False, float32=True, derived=True, observed=observed)
    return nnx.Variable(jax.ShapeDtypeStruct(shape, jnp.float32), spec=spec)


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A module without weights. Equal blueprints are traced once."""

    graph: Any
    structure: Any
    tensors: tuple[tuple[str, TensorSpec], ...]

    @classmethod
    def of(cls, module: nnx.Module) -> "Blueprint":
        graph, state = nnx.split(module)
        tensors = tuple((".".join(map(str, path)), x.spec) for path, x in nnx.to_flat_state(state))
        return cls(graph, jax.tree.structure(state), tensors)

    def bind(self, values: Mapping[str, Any]) -> Any:
        """The module, holding the values given for its own tensor paths."""
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, [values[path] for path, _ in self.tensors]))

    def unbound(self) -> Any:
        """The module as it was declared, to build another from."""
        return self.bind({path: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for path, spec in self.tensors})

    def with_specs(self, specs: Mapping[str, TensorSpec]) -> "Blueprint":
        return dataclasses.replace(self, tensors=tuple((path, specs.get(path, spec)) for path, spec in self.tensors))


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A blueprint and the model's name for each of its tensors. Two parts that use one name share the tensor."""

    blueprint: Blueprint
    names: Mapping[str, str]

    @classmethod
    def under(cls, prefix: str, blueprint: Blueprint) -> "Part":
        return cls(blueprint, {path: f"{prefix}.{path}" for path, _ in blueprint.tensors})

    def bind(self, weights: Tensors) -> Any:
        return self.blueprint.bind({path: weights[name] for path, name in self.names.items()})


class SplitsTokens(Protocol):
    def apply(self, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float) -> jax.Array: ...

    def total(self, x: jax.Array, segments: jax.Array | None) -> jax.Array: ...


class SplitsExperts(Protocol):
    def apply(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, experts: Experts) -> jax.Array: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What every part is told about the micro-batch. Under context parallelism, a part sees some of its tokens."""

    tokens: Tokens
    positional: Any
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})
    token_split: SplitsTokens = dataclasses.field(metadata={"static": True})
    expert_split: SplitsExperts = dataclasses.field(metadata={"static": True})
    patches: Patches | None = None  # For the encoder, in a batch that has media.

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
        """Causal attention within each Datum, over [tokens, heads, width] arrays."""
        return self.token_split.apply(q, k, v, self.tokens.segments, scale)

    def total(self, x: jax.Array, scope: Scope) -> jax.Array:
        """For each token, the sum of `x`, which is 0 on padding, over its Datum or micro-batch. It has no gradient."""
        return self.token_split.total(jax.lax.stop_gradient(x), self.tokens.segments if scope == "datum" else None)

    def join(self, encoded: Flow | None, embedded: jax.Array) -> Flow:
        """The first layer's input."""
        if encoded is None or self.patches is None or self.tokens.media_rows is None:
            return Flow(embedded)
        return self.patches.join(encoded, embedded, self.tokens.media_rows)

    def mix_experts(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, experts: Experts) -> jax.Array:
        """For each token, Σ weight · expert(x) over its [tokens, k] distinct `chosen` experts; -1 chooses none."""
        return self.expert_split.apply(x, chosen, weights, experts)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerOutput:
    """`losses` are weighted sums that join the loss's numerator. `statistics` are stacked over the layers.

    `choices` are the values of the architecture's `layer_inputs` that would repeat this run.
    """

    hidden: jax.Array
    losses: Tensors = dataclasses.field(default_factory=dict)
    statistics: dict[str, Statistic] = dataclasses.field(default_factory=dict)
    choices: Tensors = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    """A model that can be cut between any two layers.

    Bound to weights, `embed(context)` gives hidden states, `layer(hidden, context)` a LayerOutput, `head(hidden)` the
    final hidden states and `head.logits(hidden)` their logits. `positional(tokens)` runs once a micro-batch. `links`
    follow the optimizer in the Optax chain: they see every tensor, and as keywords the window's `statistics`, the
    `maxima` of its observed tensors, and the names that are `trainable`.

    A batch with media first runs the `encoder`: each `part(flow, patches)` gives the next Flow, from None to one with a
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
    log_choices: Callable[[Any], None] = lambda device: None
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


class LoraSettings(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def alpha(self) -> float: ...

    @property
    def scale(self) -> float: ...


class WeightSource(Protocol):
    spellings: Mapping[str, Spelling]

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """A slice of one of the model's tensors, in float32."""


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """An architecture and where its weights lie; random weights when `source` is None."""

    name: str
    config: Mapping[str, Any] = dataclasses.field(repr=False)
    architecture: Architecture = dataclasses.field(repr=False)
    dtype: jnp.dtype
    folder: Path
    source: WeightSource | None = dataclasses.field(repr=False)
    lora: LoraSettings | None = None
    # The first values of an imported adapter and of the user's own heads.
    preset: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)  # Already part of `config`.
    kernels: str = "auto"

    def checksum(self, names: Iterable[str]) -> str:
        """Of the values that these tensors start from, unless random. To be quick, it reads one row of a file's."""
        total = 0
        for name in names:
            if name in self.preset:
                total = zlib.crc32(self.preset[name].tobytes(), total)
            elif self.source is not None and name in self.source.spellings:
                first_row = (slice(0, 1),) * (len(self.architecture.tensors[name].shape) - 1)
                total = zlib.crc32(self.source.read(name, first_row).tobytes(), total)
        return f"{total:08x}"

    def spelling(self, name: str) -> Spelling:
        """How the source checkpoint stores a tensor, which is how it is shown and exported."""
        if name in self.architecture.adapter_tensors or name in self.architecture.head_tensors:
            return whole(name)
        if self.source is not None:
            return self.source.spellings[name]
        return self.architecture.spellings(name, self.architecture.tensors[name].shape)[0]

    def as_stored(self, name: str, value: np.ndarray) -> dict[str, np.ndarray]:
        return {stored: value[*index, ...] for stored, index in self.spelling(name).items()}

    def pre_batch_info(self, batch: Batch) -> DataBatchInfo:
        return self.architecture.pre_batch_info(batch)

    def post_batch_info(self, statistics: dict[str, Statistic]) -> BatchForwardInfo:
        return self.architecture.post_batch_info(statistics)
