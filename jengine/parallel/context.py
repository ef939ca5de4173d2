"""Split a micro-batch's tokens over the context axis, and attend across the split, inside the step's shard_map."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from jengine.batching.batch import Tokens
from jengine.kernels.attention import Attention
from jengine.kernels.matmul import EXPENSIVE
from jengine.kernels.spans import Spans

logger = logging.getLogger(__name__)
Strategy = Literal["auto", "all_to_all", "all_gather"]
# Pieces of a multiple of this many tokens hold whole blocks of the attention kernels.
_PIECE_TOKENS, _MOST_PIECES = 256, 16


class HeadShare(NamedTuple):
    """How all-to-all deals heads. Each key head is repeated, and each copy serves a group of its query heads."""

    copies: int
    group: int  # Query heads of a copy, padding included.
    keys: int  # Copies on a shard, padding included.

    @classmethod
    def of(cls, heads: int, key_heads: int, shards: int) -> "HeadShare":
        group = heads // key_heads
        shares = (cls(n, math.ceil(group / n), math.ceil(key_heads * n / shards)) for n in range(1, group + 1))
        return min(shares, key=lambda share: share.queries)

    @property
    def queries(self) -> int:
        return self.group * self.keys


def token_multiple(shards: int) -> int:
    """What a micro-batch's tokens must be a multiple of."""
    return 1 if shards == 1 else 2 * shards


@dataclasses.dataclass(frozen=True)
class ContextSplit:
    """A Batch lies whole on every shard, in its own order. Each shard takes pieces of it, in ascending order."""

    kernel: Attention
    shards: int
    strategy: Strategy

    @classmethod
    def choose(cls, kernel: Attention, heads: tuple[int, int], mesh: Mesh, asked: Strategy) -> "ContextSplit":
        """All-to-all balances any packing exactly, so it is the default unless it would have to pad the heads."""
        shards, slow_spans = mesh.shape["context"], kernel.over_segments is not None
        if asked == "auto":
            padded = HeadShare.of(*heads, shards).queries * shards > heads[0]
            return cls(kernel, shards, "all_gather" if padded and not slow_spans else "all_to_all")
        if asked == "all_gather" and shards > 1 and slow_spans:
            logger.warning("context_strategy=all_gather runs on a slow kernel here; all_to_all runs on %s", kernel.name)
        return cls(kernel, shards, asked)

    def pieces(self, tokens: int) -> np.ndarray:
        """[shards, pieces a shard]: which of the equal pieces of a micro-batch each shard takes."""
        if self.strategy == "all_to_all":
            return np.arange(self.shards)[:, None]
        # Dealt back and forth, so that every shard has as many late queries, which see many keys, as early ones.
        # Several rounds also balance a Datum that covers only part of the micro-batch.
        rounds = 2
        while rounds < _MOST_PIECES and tokens % (2 * rounds * self.shards * _PIECE_TOKENS) == 0:
            rounds *= 2
        dealt = np.arange(rounds * self.shards).reshape(rounds, self.shards)
        dealt[1::2] = dealt[1::2, ::-1]
        return dealt.T

    def own(self, x: jax.Array) -> jax.Array:
        """This shard's rows of a [tokens, ...] array."""
        if self.shards == 1:
            return x
        pieces = self.pieces(len(x))
        return _take(x, jnp.asarray(pieces)[lax.axis_index("context")], pieces.size)

    def own_tokens(self, tokens: Tokens) -> Tokens:
        """Positions were fixed before the split, and `segments` goes on describing the whole micro-batch."""
        own = jax.tree.map(self.own, dataclasses.replace(tokens, segments=None))  # type: ignore[arg-type]
        return dataclasses.replace(own, segments=tokens.segments)

    def whole(self, x: jax.Array) -> jax.Array:
        """The inverse of `own`."""
        return x if self.shards == 1 else _gather(self, x)

    def total(self, x: jax.Array, segments: jax.Array | None) -> jax.Array:
        """For each of this shard's tokens, the sum of `x` over its whole segment, or without segments over all."""
        x = self.whole(x)
        x = x.astype(jnp.promote_types(x.dtype, jnp.int32))
        first = jnp.zeros(len(x), jnp.int32) if segments is None else Spans.causal(segments, len(x)).first
        return jax.ops.segment_sum(x, first, len(x), indices_are_sorted=True)[self.own(first)]

    def apply(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float, window: int | None = None
    ) -> jax.Array:
        """As `Attention.apply`, for this shard's tokens."""
        if self.shards == 1:
            return self.kernel.apply(q, k, v, segments, scale, window)
        if self.strategy == "all_to_all":
            return self._over_heads(q, k, v, lambda q, k, v: self.kernel.apply(q, k, v, segments, scale, window))
        spans = Spans(*map(self.own, Spans.causal(segments, len(q) * self.shards, window)))
        return self.kernel.over_spans(q, self.whole(k), self.whole(v), spans, scale)

    @property
    def in_runs(self) -> "ContextSplit":
        """The split of patches, of which each shard holds one run. All-to-all balances images of any size."""
        return dataclasses.replace(self, strategy="all_to_all")

    def over_spans(self, q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float) -> jax.Array:
        """As `Attention.over_spans`, for a split `in_runs`. `spans` are those of every shard's queries."""

        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            return self.kernel.over_spans(q, k, v, spans, scale)

        return attend(q, k, v) if self.shards == 1 else self._over_heads(q, k, v, attend)

    def _over_heads(self, q: jax.Array, k: jax.Array, v: jax.Array, attend: Callable[..., jax.Array]) -> jax.Array:
        """Trade some tokens of every head for every token of some heads, attend, and trade back."""
        (tokens, heads, _), key_heads = q.shape, k.shape[1]
        share = HeadShare.of(heads, key_heads, self.shards)
        group, slots = heads // key_heads, share.copies * share.group

        def deal(x: jax.Array, each: int) -> jax.Array:
            dealt = lax.all_to_all(_pad(x, 1, each * self.shards), "context", 1, 0, tiled=True)
            # Kept in place of the projections, so that the backward pass does not trade them again.
            return checkpoint_name(dealt, EXPENSIVE)

        q = _pad(q.reshape(tokens, key_heads, group, -1), 2, slots).reshape(tokens, key_heads * slots, -1)
        k, v = (deal(jnp.repeat(x, share.copies, axis=1), share.keys) for x in (k, v))
        out = attend(deal(q, share.queries), k, v)
        out = lax.all_to_all(out, "context", 0, 1, tiled=True)[:, : key_heads * slots]
        return out.reshape(tokens, key_heads, slots, -1)[:, :, :group].reshape(tokens, heads, -1)


def _pad(x: jax.Array, axis: int, size: int) -> jax.Array:
    return jnp.pad(x, [(0, size - x.shape[axis] if number == axis else 0) for number in range(x.ndim)])


def _take(x: jax.Array, pieces: jax.Array | np.ndarray, count: int) -> jax.Array:
    """Some of the `count` equal pieces of `x`, joined."""
    size = len(x) // count
    taken = x.reshape(count, size, *x.shape[1:]).at[pieces].get(mode="promise_in_bounds")
    return taken.reshape(len(pieces) * size, *x.shape[1:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather(split: ContextSplit, x: jax.Array) -> jax.Array:
    pieces = split.pieces(len(x) * split.shards)
    return _take(lax.all_gather(x, "context", tiled=True), np.argsort(pieces, axis=None), pieces.size)


def _scatter(split: ContextSplit, _: None, gradient: jax.Array) -> tuple[jax.Array]:
    # Plain autodiff would add the shards' gradients up in bfloat16.
    pieces = split.pieces(len(gradient))
    dealt = _take(gradient, pieces.ravel(), pieces.size).astype(jnp.float32)
    return (lax.psum_scatter(dealt, "context", tiled=True).astype(gradient.dtype),)


_gather.defvjp(lambda split, x: (_gather.fun(split, x), None), _scatter)
