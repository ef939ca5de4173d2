"""What the engine asks of a model: an embedding, a run of layers and a head."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jengine.batching.batch import Batch, Tokens
from jengine.info import BatchForwardInfo, DataBatchInfo, statistic_values, token_totals
from jengine.statistics import Statistic

Tensors = dict[str, jax.Array]


class TensorSpec(NamedTuple):
    """A tensor's shape, its random start (mean + std * normal), and whether gradients train it."""

    shape: tuple[int, ...]
    mean: float
    std: float
    trainable: bool


def parameter(*shape: int, mean: float = 0.0, std: float = 0.0) -> nnx.Param:
    """Declare a trainable tensor. A module holds only its shape until the engine binds a value."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), start_mean=mean, start_std=std)


def buffer(*shape: int, value: float = 0.0) -> nnx.Variable:
    """Declare a tensor that stays in float32 and that only the model's own Optax links change."""
    return nnx.Variable(jax.ShapeDtypeStruct(shape, jnp.float32), start_mean=value, start_std=0.0)


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A module without weights. Equal blueprints are traced once."""

    graph: Any
    structure: Any
    tensors: tuple[tuple[str, TensorSpec], ...]

    @classmethod
    def of(cls, module: nnx.Module) -> "Blueprint":
        graph, state = nnx.split(module)
        tensors = tuple(
            (
                ".".join(map(str, path)),
                TensorSpec(x.get_value().shape, x.start_mean, x.start_std, isinstance(x, nnx.Param)),
            )
            for path, x in nnx.to_flat_state(state)
        )
        return cls(graph, jax.tree.structure(state), tensors)

    def bind(self, values: Tensors) -> Any:
        """The module, holding the values given for its own tensor paths."""
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, [values[path] for path, _ in self.tensors]))


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A blueprint and the checkpoint's name for each of its tensors. Two parts that use one name share the tensor."""

    blueprint: Blueprint
    names: Mapping[str, str]

    @classmethod
    def under(cls, prefix: str, blueprint: Blueprint) -> "Part":
        return cls(blueprint, {path: f"{prefix}.{path}" for path, _ in blueprint.tensors})


class Attends(Protocol):
    def apply(self, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float) -> jax.Array: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What every part is told about the micro-batch. Under context parallelism, a part sees some of its tokens."""

    tokens: Tokens
    positional: Any
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})
    attention: Attends = dataclasses.field(metadata={"static": True})

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
        """Causal attention within each Datum, over [tokens, heads, width] arrays."""
        return self.attention.apply(q, k, v, self.tokens.segments, scale)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerOutput:
    """`losses` are weighted sums that join the loss's numerator. `statistics` are stacked over the layers."""

    hidden: jax.Array
    losses: Tensors = dataclasses.field(default_factory=dict)
    statistics: dict[str, Statistic] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    """A model that can be cut between any two layers.

    Bound to weights, `embed(context)` gives hidden states, `layer(hidden, context)` a LayerOutput, `head(hidden)` the
    final hidden states and `head.logits(hidden)` their logits. `positional(tokens)` runs once a micro-batch. `links`
    follow the optimizer in the Optax chain: they see every tensor, and the window's `statistics` as a keyword.
    """

    embed: Part
    layers: Sequence[Part]
    head: Part
    positional: Callable[[Tokens], Any]
    vocab_size: int
    attention_width: int
    attention_heads: tuple[int, int]  # Of queries and of keys.
    flops_per_token: Callable[[float], float]  # Forward and backward, given how many keys a token attends to.
    links: Mapping[str, optax.GradientTransformation] = dataclasses.field(default_factory=dict)
    pre_batch_info: Callable[[Batch], DataBatchInfo] = dataclasses.field(default=jax.tree_util.Partial(token_totals))
    post_batch_info: Callable[[dict[str, Statistic]], BatchForwardInfo] = dataclasses.field(
        default=jax.tree_util.Partial(statistic_values)
    )
    # Tensors that a checkpoint may hold twice: the second name, and the name in use.
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        parts = (self.embed, *self.layers, self.head)
        return {part.names[path]: spec for part in parts for path, spec in part.blueprint.tensors}

    @property
    def trainable(self) -> list[str]:
        return [name for name, spec in self.tensors.items() if spec.trainable]


@dataclasses.dataclass(frozen=True)
class Family:
    """An entry of the `jengine.models` group: the config keys that it reads with their defaults, and its builder."""

    defaults: Mapping[str, Any]
    build: Callable[[Mapping[str, Any]], Architecture]


class WeightSource(Protocol):
    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """A slice of a tensor, in float32."""


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """An architecture and where its weights lie; random weights when `source` is None."""

    name: str
    config: Mapping[str, Any] = dataclasses.field(repr=False)
    architecture: Architecture = dataclasses.field(repr=False)
    dtype: jnp.dtype
    folder: Path
    source: WeightSource | None = dataclasses.field(repr=False)

    def pre_batch_info(self, batch: Batch) -> DataBatchInfo:
        return self.architecture.pre_batch_info(batch)

    def post_batch_info(self, statistics: dict[str, Statistic]) -> BatchForwardInfo:
        return self.architecture.post_batch_info(statistics)
