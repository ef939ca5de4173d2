"""What lies between a batch's patches and a model's layers."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jengine.kernels.spans import Spans


class Activations(NamedTuple):
    """What passes from part to part. `additions[n]` joins the hidden states after the model's layer n."""

    hidden: jax.Array
    additions: tuple[jax.Array, ...] = ()


class SplitsPatches(Protocol):
    def over_spans(self, q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float) -> jax.Array: ...

    def whole(self, x: jax.Array) -> jax.Array: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patches:
    """What an encoder is told about the micro-batch. Under context parallelism, it sees a run of the patches."""

    arrays: Mapping[str, jax.Array]  # See `MediaFormat.forms`.
    spans: Spans  # Of all the micro-batch's patches.
    split: SplitsPatches = dataclasses.field(metadata={"static": True})

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
        """Attention both ways within each image, over [patches, heads, width] arrays."""
        return self.split.over_spans(q, k, v, self.spans, scale)

    def join(self, encoded: Activations, embedded: jax.Array, rows: jax.Array) -> Activations:
        """The embedded tokens, with the encoder's result in place of those that have one of its `rows`."""

        def by_token(x: jax.Array) -> jax.Array:
            return self.split.whole(x).at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)

        hidden, additions = jax.tree.map(by_token, encoded)
        return Activations(jnp.where((rows >= 0)[:, None], hidden, embedded), additions)
