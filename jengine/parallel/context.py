"""Split a micro-batch's tokens over the context and tensor axes, and let them meet across that split.

All of it runs in the step's shard_map.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from jengine.batching.batch import Tokens
from jengine.kernels import indexer
from jengine.kernels.attention import BLOCKWISE_GPU, Attention
from jengine.kernels.matmul import EXPENSIVE
from jengine.kernels.spans import Spans
from jengine.model.context import AttentionSpec, Recurrence
from jengine.parallel.mesh import TOKEN_AXES, shards_over

logger = logging.getLogger(__name__)
Strategy = Literal["auto", "all_to_all", "all_gather"]
# Pieces of a multiple of this many tokens hold whole blocks of the attention kernels.
_PIECE_TOKENS, _MOST_PIECES = 256, 16


class HeadShare(NamedTuple):
    """How all-to-all splits heads. Each key head is repeated, and each copy serves a group of its query heads."""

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
    """The TokenMixer of training.

    A Batch lies whole on every shard, in its own order. Each shard takes pieces of it, in ascending order.
    """

    kernel: Attention  # For the widest heads, and for any that the model did not declare.
    shards: int
    strategy: Strategy
    narrower: tuple[tuple[int, Attention], ...] = ()  # The kernel for each other head_dim.
    tensor: int = 1  # The factor of `shards` that is the tensor axis.

    @classmethod
    def choose(
        cls, kernel_for: Callable[[int], Attention], specs: Sequence[AttentionSpec], mesh: Mesh, asked: Strategy
    ) -> "ContextSplit":
        """All-to-all balances any packing exactly, so it is the default unless it would have to pad the heads."""
        # A model with no attention gets the kernel of the usual size, for its encoder.
        head_dims = sorted({spec.head_dim for spec in specs}) or [128]
        shards, tensor = shards_over(mesh, *TOKEN_AXES), shards_over(mesh, "tensor")
        if shards == tensor > 1:  # Gathering would not balance the work, as each tensor shard has one run of tokens.
            asked = "all_to_all"
        gathers = asked == "all_gather" and shards > 1

        def suited(head_dim: int) -> Attention:
            kernel = kernel_for(head_dim)
            if kernel.value_dim and any(x.value_dim != kernel.value_dim for x in specs if x.head_dim == head_dim):
                logger.warning(
                    "attention runs on the slow blockwise kernel, because %s takes heads of %d only with values of %d",
                    *(kernel.name, head_dim, kernel.value_dim),
                )
                return BLOCKWISE_GPU
            masked = any(x.window is not None or x.two_way_images or x.indexer for x in specs if x.head_dim == head_dim)
            return (kernel.for_spans or kernel) if masked or gathers else kernel

        kernels = [(head_dim, suited(head_dim)) for head_dim in head_dims]
        # These kernels are fast only on whole Datums.
        on_segments = [kernel.name for _, kernel in kernels if kernel.over_segments is not None]
        if asked == "auto":
            padded = any(HeadShare.of(x.heads, x.kv_heads, shards).queries * shards > x.heads for x in specs)
            asked = "all_gather" if padded and not on_segments else "all_to_all"
        elif gathers and on_segments:
            logger.warning(
                "context_strategy=all_gather runs on a slow kernel here; all_to_all runs on %s", on_segments[0]
            )
        return cls(kernels[-1][1], shards, asked, tuple(kernels[:-1]), tensor)

    @property
    def axis(self) -> str | tuple[str, ...]:
        return "context" if self.tensor == 1 else TOKEN_AXES

    @property
    def within_tensor(self) -> "ContextSplit":
        """The split that is left once the tensor shards have gathered their tokens."""
        return dataclasses.replace(self, shards=self.shards // self.tensor, tensor=1)

    def kernel_for(self, head_dim: int) -> Attention:
        return dict(self.narrower).get(head_dim, self.kernel)

    @property
    def slot_counts(self) -> tuple[int, ...] | None:
        """The sizes of the segment table that every kernel takes. See `Attention`."""
        kernels = self.kernel, *(kernel for _, kernel in self.narrower)
        return min((kernel.slot_counts for kernel in kernels if kernel.slot_counts), key=len, default=None)

    def workspace(self, spec: AttentionSpec, own_tokens: int) -> int:
        """`Attention.workspace` for a layer, with the heads that a shard attends with."""
        share = HeadShare.of(spec.heads, spec.kv_heads, self.shards)
        features = self.shards * share.queries * spec.head_dim
        return self.kernel_for(spec.head_dim).workspace(own_tokens, features, share.keys)

    def pieces(self, tokens: int) -> np.ndarray:
        """[shards, pieces a shard]: which of the equal pieces of a micro-batch each shard takes."""
        if self.strategy == "all_to_all":
            return np.arange(self.shards)[:, None]
        if self.tensor > 1:  # The tensor shards take equal runs of a context shard's tokens.
            coarse = self.within_tensor.pieces(tokens)
            return (coarse[..., None] * self.tensor + np.arange(self.tensor)).reshape(self.shards, -1)
        # In zigzag order, so that every shard has as many late queries, which see many keys, as early ones.
        # Several rounds also balance a Datum that covers only part of the micro-batch.
        rounds = 2
        while rounds < _MOST_PIECES and tokens % (2 * rounds * self.shards * _PIECE_TOKENS) == 0:
            rounds *= 2
        order = np.arange(rounds * self.shards).reshape(rounds, self.shards)
        order[1::2] = order[1::2, ::-1]
        return order.T

    def own(self, x: jax.Array) -> jax.Array:
        """This shard's rows of a [tokens, ...] array."""
        if self.shards == 1:
            return x
        pieces = self.pieces(len(x))
        return _take(x, jnp.asarray(pieces)[lax.axis_index(self.axis)], pieces.size)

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

    def lengths(self, tokens: Tokens) -> jax.Array:
        return self.total(tokens.datum >= 0, tokens.segments)

    def roll(self, x: jax.Array) -> jax.Array:
        """See `TokenMixer.roll`. Only the first row of each piece travels."""
        if self.shards == 1:
            return jnp.roll(x, -1, axis=0)
        pieces = self.pieces(len(x) * self.shards)
        own = x.reshape(pieces.shape[1], -1, *x.shape[1:])
        firsts = lax.all_gather(own[:, :1], self.axis, tiled=True)
        # Where the piece after each one lies among those that were gathered.
        after = np.argsort(pieces, axis=None)[(pieces + 1) % pieces.size]
        nexts = firsts[jnp.asarray(after)[lax.axis_index(self.axis)]]
        return jnp.concatenate([own[:, 1:], nexts], axis=1).reshape(x.shape)

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, tokens: Tokens, spec: AttentionSpec, *, logsumexp: bool
    ) -> Any:
        """See `Context.attend`."""
        kernel, count = self.kernel_for(q.shape[2]), len(q) * self.shards
        over_spans = kernel.with_logsumexp if logsumexp else kernel.over_spans
        media_rows = tokens.media_rows if spec.two_way_images else None

        def all_spans() -> Spans:
            spans = Spans.causal(tokens.segments, count, spec.window)
            if media_rows is None:
                return spans
            return spans.two_way(self.whole(media_rows >= 0), _starts(tokens.segments, count))

        def on_all_tokens(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
            if logsumexp and spec.sinks and media_rows is None:
                return kernel.apply_for_sinks(q, k, v, tokens.segments, spec.scale, spec.window)
            if logsumexp or media_rows is not None:
                if kernel.over_segments is not None:
                    need = "log-sum-exp but that of sinks" if media_rows is None else "images that attend both ways"
                    logger.warning(
                        "attention runs on the slow blockwise kernel, because %s has no %s", kernel.name, need
                    )
                return over_spans(q, k, v, all_spans(), spec.scale)
            if kernel.value_dim is not None and kernel.value_dim == spec.value_dim:
                out = kernel.apply(q, k, v[:, :, : kernel.value_dim], tokens.segments, spec.scale, spec.window)
                return _pad(out, 2, v.shape[2])
            return kernel.apply(q, k, v, tokens.segments, spec.scale, spec.window)

        if self.shards == 1:
            return on_all_tokens(q, k, v)
        if self.strategy == "all_to_all":
            return self._over_heads(q, k, v, on_all_tokens)
        spans = Spans(*map(self.own, all_spans()))
        return over_spans(q, self.whole(k), self.whole(v), spans, spec.scale)

    def attend_indexed(
        self, q: jax.Array, k: jax.Array, v: jax.Array, tokens: Tokens, spec: AttentionSpec, index: indexer.Index
    ) -> jax.Array:
        """See `Context.attend_indexed`. Whatever the strategy, a shard chooses for its own queries."""
        assert spec.indexer is not None
        kernel, spans = self.kernel_for(q.shape[2]), Spans.causal(tokens.segments, len(q) * self.shards)
        if kernel.over_segments is not None:
            logger.warning("attention runs on the slow blockwise kernel, because %s takes no indexer", kernel.name)
        index = index._replace(keys=self.whole(index.keys))
        # Kept, because attention's saved output is of no use if a near tie falls the other way a second time.
        own = checkpoint_name(indexer.select(index, spec.indexer, self.own(spans.last), spans.first), EXPENSIVE)
        if self.shards == 1 or self.strategy == "all_gather":
            own_spans = Spans(*map(self.own, spans))
            return kernel.over_selection(q, self.whole(k), self.whole(v), own_spans, spec.scale, own)
        selection = self.whole(own.T).T
        return self._over_heads(q, k, v, lambda *qkv: kernel.over_selection(*qkv, spans, spec.scale, selection))

    def recur(self, recurrence: Recurrence, inputs: Any, weights: Any, segments: jax.Array) -> jax.Array:
        """See `Context.recur`. Whatever the strategy, a shard runs every token of some heads."""
        own_tokens, heads = jax.tree.leaves(inputs)[0].shape[:2]
        tokens = own_tokens * self.shards
        starts = _starts(segments, tokens)
        if self.shards == 1:
            return recurrence.outputs(starts, inputs, weights)
        pieces = self.pieces(tokens)
        own_heads = math.ceil(heads / self.shards)

        def padded(x: jax.Array, axis: int) -> jax.Array:
            # With copies of the last head, since a recurrence may divide by zero on a head of zeros.
            return _pad(x, axis, own_heads * self.shards, mode="edge")

        def reordered(x: jax.Array, order: np.ndarray) -> jax.Array:
            return x if self.strategy == "all_to_all" else _take(x, order, pieces.size)

        def split_heads(x: jax.Array) -> jax.Array:
            by_shard = lax.all_to_all(padded(x, 1), self.axis, 1, 0, tiled=True)
            return checkpoint_name(reordered(by_shard, np.argsort(pieces, axis=None)), EXPENSIVE)

        first_head = lax.axis_index(self.axis) * own_heads
        inputs = jax.tree.map(split_heads, inputs)
        weights = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(padded(x, 0), first_head, own_heads), weights)
        out = recurrence.outputs(starts, inputs, weights)
        return lax.all_to_all(reordered(out, pieces.ravel()), self.axis, 0, 1, tiled=True)[:, :heads]

    @property
    def in_runs(self) -> "ContextSplit":
        """The split of patches, of which each shard holds one run. All-to-all balances images of any size."""
        return dataclasses.replace(self, strategy="all_to_all")

    def over_spans(self, q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float) -> jax.Array:
        """As `Attention.within_images`, for a split `in_runs`. `spans` are those of every shard's queries."""

        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            return self.kernel.within_images(q, k, v, spans, scale)

        return attend(q, k, v) if self.shards == 1 else self._over_heads(q, k, v, attend)

    def _over_heads(self, q: jax.Array, k: jax.Array, v: jax.Array, attend: Callable[..., Any]) -> Any:
        """Ulysses: exchange some tokens of every head for every token of some heads, attend, and exchange back."""
        tokens, heads, _ = q.shape
        key_heads = k.shape[1]
        share = HeadShare.of(heads, key_heads, self.shards)
        group = heads // key_heads
        slots = share.copies * share.group  # The query heads of a key head, padding included.

        def split_heads(x: jax.Array, each: int) -> jax.Array:
            own_heads = lax.all_to_all(_pad(x, 1, each * self.shards), self.axis, 1, 0, tiled=True)
            # Saved in place of the projections, so that the backward pass does not exchange them again.
            return checkpoint_name(own_heads, EXPENSIVE)

        def join_heads(x: jax.Array) -> jax.Array:
            features = x.shape[2:]
            x = lax.all_to_all(x, self.axis, 0, 1, tiled=True)[:, : key_heads * slots]
            return x.reshape(tokens, key_heads, slots, *features)[:, :, :group].reshape(tokens, heads, *features)

        q = _pad(q.reshape(tokens, key_heads, group, -1), 2, slots).reshape(tokens, key_heads * slots, -1)
        k, v = (split_heads(jnp.repeat(x, share.copies, axis=1), share.keys) for x in (k, v))
        return jax.tree.map(join_heads, attend(split_heads(q, share.queries), k, v))


def _starts(segments: jax.Array, tokens: int) -> jax.Array:
    """Whether each token is the first of its segment."""
    return Spans.causal(segments, tokens).first == jnp.arange(tokens)


def _pad(x: jax.Array, axis: int, size: int, mode: str = "constant") -> jax.Array:
    return jnp.pad(x, [(0, size - x.shape[axis] if number == axis else 0) for number in range(x.ndim)], mode)


def _take(x: jax.Array, pieces: jax.Array | np.ndarray, count: int) -> jax.Array:
    """Some of the `count` equal pieces of `x`, joined."""
    size = len(x) // count
    taken = x.reshape(count, size, *x.shape[1:]).at[pieces].get(mode="promise_in_bounds")
    return taken.reshape(len(pieces) * size, *x.shape[1:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather(split: ContextSplit, x: jax.Array) -> jax.Array:
    pieces = split.pieces(len(x) * split.shards)
    return _take(lax.all_gather(x, split.axis, tiled=True), np.argsort(pieces, axis=None), pieces.size)


def _scatter(split: ContextSplit, _: None, gradient: jax.Array) -> tuple[jax.Array]:
    # Plain autodiff would add the shards' gradients up in bfloat16.
    pieces = split.pieces(len(gradient))
    by_shard = _take(gradient, pieces.ravel(), pieces.size).astype(jnp.float32)
    return (lax.psum_scatter(by_shard, split.axis, tiled=True).astype(gradient.dtype),)


_gather.defvjp(lambda split, x: (_gather.fun(split, x), None), _scatter)
