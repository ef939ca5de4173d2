"""What a layer is told about its micro-batch, the ways in which its tokens may meet, and what it returns."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jengine.batching.batch import Tokens
from jengine.batching.statistics import Statistic
from jengine.errors import ConfigError
from jengine.kernels.experts import Experts
from jengine.kernels.indexer import Index, IndexerSpec
from jengine.kernels.spans import Spans
from jengine.kernels.tiles import by_tiles, tile_size
from jengine.model.tensors import Tensors

Scope = Literal["datum", "microbatch"]


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The settings of one layer's attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float = 1.0  # Of the scores.
    window: int | None = None  # How many keys a query sees, its own among them; None for all.
    two_way_images: bool = False  # Whether a token of an image also sees the later tokens of that image.
    indexer: IndexerSpec | None = None  # For `Context.attend_indexed`.
    # Whether the log-sum-exp does nothing but scale its own query's output. cuDNN has its gradient only then.
    sinks: bool = False
    value_dim: int | None = None  # The values' own width, if they are padded with zeros to `head_dim`.


@dataclasses.dataclass(frozen=True)
class RecurrenceSpec:
    """The sizes of one layer's recurrence, for the estimates of FLOPs and traffic."""

    heads: int
    inputs: int  # The features that a head takes.
    outputs: int  # The features that it gives.
    products: int  # The multiplications that a token makes with the states of all heads.


class Recurrence(NamedTuple):
    """A mixer with a state of fixed size for each head, such as a causal convolution or Gated DeltaNet.

    `scan(state, starts, inputs, weights)` gives [tokens, heads, ...] outputs, and the state after the last token. The
    state is float32, of shape [heads, *state_shape]; a list of shapes gives a list of such arrays. `scan` must set it
    to zero before each token that `starts` marks. It may be given only some of the heads.

    Training needs no state, so it calls `over_datums(starts, inputs, weights)` for the same outputs, if that is given.
    """

    scan: Callable[[Any, jax.Array, Any, Any], tuple[jax.Array, Any]]
    state_shape: tuple[int, ...] | list[tuple[int, ...]]
    over_datums: Callable[[jax.Array, Any, Any], jax.Array] | None = None

    def empty_state(self, inputs: Any) -> Any:
        heads = jax.tree.leaves(inputs)[0].shape[1]
        if isinstance(self.state_shape, list):
            return [jnp.zeros((heads, *shape), jnp.float32) for shape in self.state_shape]
        return jnp.zeros((heads, *self.state_shape), jnp.float32)

    def outputs(self, starts: jax.Array, inputs: Any, weights: Any) -> jax.Array:
        if self.over_datums is not None:
            return self.over_datums(starts, inputs, weights)
        return self.scan(self.empty_state(inputs), starts, inputs, weights)[0]


class TokenMixer(Protocol):
    """Where tokens meet. `apply`, training and sampling each have their own. See the methods of `Context`."""

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, tokens: Tokens, spec: AttentionSpec, *, logsumexp: bool
    ) -> Any: ...

    def attend_indexed(
        self, q: jax.Array, k: jax.Array, v: jax.Array, tokens: Tokens, spec: AttentionSpec, index: Index
    ) -> jax.Array: ...

    def recur(self, recurrence: Recurrence, inputs: Any, weights: Any, segments: jax.Array) -> jax.Array: ...

    def total(self, x: jax.Array, segments: jax.Array | None) -> jax.Array: ...

    def lengths(self, tokens: Tokens) -> jax.Array: ...

    def roll(self, x: jax.Array) -> jax.Array:
        """For each token, the row of the next one in the micro-batch. The last gets the first's."""


class ExpertMixer(Protocol):
    def apply(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, experts: Experts) -> jax.Array: ...

    def look_up(self, table: jax.Array, ids: jax.Array) -> jax.Array: ...


class TensorMixer(Protocol):
    @property
    def tokens(self) -> Tokens:
        """Those that a block sees after `TensorShard.gather`."""

    def shard(self, block: Any, context: "Context") -> "TensorShard": ...


@dataclasses.dataclass(frozen=True)
class TensorShard:
    """One shard's part of a block. This class is the whole of it, and `parallel/tensor.py` has the other kind."""

    block: Any  # It holds this shard's heads or columns.
    context: "Context"  # For the gathered tokens.
    count: int = 1  # Of the shards.

    def gather(self, x: jax.Array) -> jax.Array:
        """Every shard's tokens."""
        return x

    def exchange(self, x: jax.Array) -> jax.Array:
        """From [own tokens, heads, ...] to [every shard's tokens, own heads, ...]."""
        return x

    def scatter(self, x: jax.Array) -> jax.Array:
        """This shard's tokens of the sum of every shard's result."""
        return x


class PatchMixer(Protocol):
    def over_spans(self, q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float) -> jax.Array: ...

    def whole(self, x: jax.Array) -> jax.Array:
        """Every shard's rows."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patches:
    """What an encoder is told about the micro-batch. Under context parallelism, it sees a run of the patches."""

    arrays: Tensors  # See `MediaFormat.forms`.
    spans: Spans  # Of all the micro-batch's patches.
    mixer: PatchMixer = dataclasses.field(metadata={"static": True})

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
        """Attention both ways within each image, over [patches, heads, head_dim] arrays."""
        return self.mixer.over_spans(q, k, v, self.spans, scale)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What every part is told about the micro-batch. On a context or tensor axis, it sees some of the tokens."""

    tokens: Tokens
    positional: Any
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})
    token_mixer: TokenMixer = dataclasses.field(metadata={"static": True})
    expert_mixer: ExpertMixer = dataclasses.field(metadata={"static": True})
    patches: Patches | None = None  # For the encoder, in a batch that has images.
    carried: Tensors = dataclasses.field(default_factory=dict)  # See `LayerOutput`.
    encoded: jax.Array | None = None  # For the embedding, in a batch that has images: the encoder's row for each token.
    tile: int | None = dataclasses.field(default=None, metadata={"static": True})  # See `by_tiles`.
    tensor_mixer: TensorMixer | None = None  # On a tensor axis.

    def with_images(self, embedded: jax.Array) -> jax.Array:
        """The first layer's input, for an embedding that needs it: the encoder's rows in place of the placeholders'."""
        if self.encoded is None or self.tokens.media_rows is None:
            return embedded
        streams = embedded.shape[1] // self.encoded.shape[1]  # Where a model has several, each starts alike.
        return jnp.where((self.tokens.media_rows >= 0)[:, None], jnp.tile(self.encoded, (1, streams)), embedded)

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, scale: AttentionSpec | float, window: int | None = None
    ) -> jax.Array:
        """Causal attention within each Datum, over [tokens, heads, head_dim] arrays.

        An AttentionSpec takes the place of both `scale` and `window`.
        """
        if not isinstance(scale, AttentionSpec):
            scale = AttentionSpec(q.shape[1], k.shape[1], q.shape[2], scale, window)
        return self.token_mixer.attend(q, k, v, self.tokens, scale, logsumexp=False)

    def attend_with_logsumexp(
        self, q: jax.Array, k: jax.Array, v: jax.Array, spec: AttentionSpec
    ) -> tuple[jax.Array, jax.Array]:
        """As `attend`, and the log-sum-exp of each query's scores: [tokens, heads], float32 and differentiable.

        With it, an attention sink is `out * sigmoid(logsumexp - sink)`. For that, set `spec.sinks`.
        """
        return self.token_mixer.attend(q, k, v, self.tokens, spec, logsumexp=True)

    def attend_indexed(self, q: jax.Array, k: jax.Array, v: jax.Array, spec: AttentionSpec, index: Index) -> jax.Array:
        """Causal attention over the keys that `spec.indexer` chooses by the `index`, which gets no gradient."""
        if spec.indexer is None or spec.window is not None or spec.two_way_images:
            raise ConfigError(f"attend_indexed: expected an indexer, with no window or two-way images, got {spec}")
        return self.token_mixer.attend_indexed(q, k, v, self.tokens, spec, jax.lax.stop_gradient(index))

    def recur(self, recurrence: Recurrence, inputs: Any, weights: Any = ()) -> jax.Array:
        """Run a recurrence over each Datum.

        `inputs` is a tree of [tokens, heads, ...] arrays, and `weights` one of [heads, ...] arrays.
        """
        return self.token_mixer.recur(recurrence, inputs, weights, self.tokens.segments)

    def total(self, x: jax.Array, scope: Scope) -> jax.Array:
        """For each token, the sum of `x`, which is 0 on padding, over its Datum or micro-batch. It has no gradient."""
        return self.token_mixer.total(jax.lax.stop_gradient(x), self.tokens.segments if scope == "datum" else None)

    def datum_lengths(self) -> jax.Array:
        """For each token, the length of its Datum. In sampling, the most that it may reach."""
        return self.token_mixer.lengths(self.tokens)

    def following(self, x: jax.Array) -> jax.Array:
        """For each token, the row of the next one in its Datum, or 0. Only for a `lookahead` loss: it is not causal."""
        continues = self.token_mixer.roll(jnp.where(self.tokens.datum >= 0, self.tokens.positions, 0)) > 0
        return jnp.where(jnp.expand_dims(continues, range(1, x.ndim)), self.token_mixer.roll(x), 0)

    @property
    def tiled(self) -> bool:
        """Whether the micro-batch is long enough for `by_tiles` to split it."""
        tokens = len(self.tokens.input_ids)
        return tile_size(tokens, self.tile) < tokens

    def by_tiles(self, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        """`function(*arrays)`, for a function that treats each token of its [tokens, ...] arrays alone.

        Under full recomputation, a long micro-batch goes through it `tile` tokens at a time.
        """
        return by_tiles(function, self.tile, *arrays)

    def tensor_shard(self, block: Any) -> TensorShard:
        """This device's part of a block whose result is a sum over its heads or columns.

        The block's own class declares `tensor_axes`: for each named axis of its tensors, how many heads or columns it
        has. Those that the shards divide are split. Unless the first is among them, the part is the whole block.
        """
        return TensorShard(block, self) if self.tensor_mixer is None else self.tensor_mixer.shard(block, self)

    def mix_experts(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, experts: Experts) -> jax.Array:
        """For each token, Σ weight · expert(x) over its [tokens, k] distinct `chosen` experts; -1 chooses none."""
        return self.by_tiles(functools.partial(self.expert_mixer.apply, experts=experts), x, chosen, weights)

    def look_up_sharded(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        """`table[ids]`, for a table too large for a device. Declared `by_expert`, it has its rows on that axis."""
        return self.expert_mixer.look_up(table, ids)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerOutput:
    hidden: jax.Array
    losses: Tensors = dataclasses.field(default_factory=dict)  # Weighted sums, which join the loss's numerator.
    statistics: dict[str, Statistic] = dataclasses.field(default_factory=dict)  # Stacked over the layers.
    choices: Tensors = dataclasses.field(default_factory=dict)  # The `layer_inputs` that would repeat this run.
    # [tokens, ...] values that later layers read from `context.carried`. The embedding starts each, and so fixes its
    # shape and type for a pipeline's messages. A layer may replace any of them.
    carried: Tensors = dataclasses.field(default_factory=dict)
    # Only from the embedding: [tokens, layers, ...] values, of which each layer finds its own in `context.carried`.
    by_layer: Tensors = dataclasses.field(default_factory=dict)
