"""Which keys each query sees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Spans(NamedTuple):
    """Query i sees keys `first[i]` to `last[i]`, at least one. Neither array ever decreases."""

    first: jax.Array
    last: jax.Array

    @classmethod
    def causal(cls, segments: jax.Array, tokens: int, window: int | None = None) -> "Spans":
        """Each token sees its own segment up to itself, or the last `window` of that. See `Attention`."""
        lengths = segments.reshape(-1)
        starts = jnp.cumsum(lengths) - lengths
        first = lax.cummax(jnp.zeros(tokens, jnp.int32).at[starts].set(starts, mode="drop"))
        last = jnp.arange(tokens, dtype=jnp.int32)
        return cls(first if window is None else jnp.maximum(first, last + 1 - min(window, tokens)), last)

    def two_way(self, marked: jax.Array, begins: jax.Array) -> "Spans":
        """Causal spans in which each run of `marked` tokens also sees to its own end. No run crosses a `begins`."""
        goes_on = marked & jnp.pad((marked & ~begins)[1:], (0, 1))
        return Spans(self.first, lax.cummin(jnp.where(goes_on, len(marked), self.last), reverse=True))

    def padded(self, extra: int) -> "Spans":
        """With `extra` more queries, which see one key each."""
        return Spans(*(jnp.concatenate([x, jnp.full(extra, self.last[-1])]) for x in self))

    def transposed(self, keys: int) -> "Spans":
        """The queries that see each key. A key that none sees has `first` above `last`."""
        ended, begun = (jnp.cumsum(jnp.bincount(x, length=keys)) for x in (self.last + 1, self.first))
        return Spans(ended, begun - 1)
