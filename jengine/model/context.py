"""What a layer is told about its micro-batch, and what it returns."""

import dataclasses
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp

from jengine.batching.batch import Tokens
from jengine.batching.statistics import Statistic
from jengine.kernels.experts import Experts
from jengine.model.activations import Activations, Patches
from jengine.model.tensors import Tensors

Scope = Literal["datum", "microbatch"]


class SplitsTokens(Protocol):
    def apply(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float, window: int | None = None
    ) -> jax.Array: ...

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

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, scale: float, window: int | None = None) -> jax.Array:
        """Causal attention within each Datum, over [tokens, heads, width] arrays. A query sees up to `window` keys."""
        return self.token_split.apply(q, k, v, self.tokens.segments, scale, window)

    def total(self, x: jax.Array, scope: Scope) -> jax.Array:
        """For each token, the sum of `x`, which is 0 on padding, over its Datum or micro-batch. It has no gradient."""
        return self.token_split.total(jax.lax.stop_gradient(x), self.tokens.segments if scope == "datum" else None)

    def join(self, encoded: Activations | None, embedded: jax.Array) -> Activations:
        """The first layer's input."""
        if encoded is None or self.patches is None or self.tokens.media_rows is None:
            return Activations(embedded)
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
