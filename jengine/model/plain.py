"""What `apply` runs on: one sample's inputs, and attention and experts as their formulas."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jengine.batching.batch import Tokens
from jengine.batching.media import MediaWriter
from jengine.batching.samples import check_model_inputs
from jengine.errors import DatumError
from jengine.kernels.experts import Experts
from jengine.kernels.indexer import Index, IndexerSpec
from jengine.kernels.low_rank import LowRank
from jengine.kernels.matmul import einsum
from jengine.kernels.spans import Spans
from jengine.model.architecture import Architecture
from jengine.model.context import AttentionSpec, Recurrence
from jengine.model.tensors import Tensors


def masked_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, scale: float
) -> tuple[jax.Array, jax.Array]:
    """softmax(q·kᵀ · scale)·v over the [queries, keys] that are `visible`, and the scores' log-sum-exp."""
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[2])  # [queries, key heads, queries of each, head_dim]
    scores = einsum("qngd,knd->qngk", grouped, k, jnp.float32) * scale
    # Finite, so that a query of padding, which may see nothing, gives no NaN.
    scores = jnp.where(visible[:, None, None], scores, -1e30)
    out = einsum("qngk,knd->qngd", jax.nn.softmax(scores).astype(v.dtype), v)
    return out.reshape(*q.shape[:2], -1), jax.nn.logsumexp(scores, axis=-1).reshape(q.shape[:2])


def causal_mask(queries: jax.Array, keys: int, window: int | None) -> jax.Array:
    """[queries, keys], from the queries' places among the keys."""
    distance = queries[:, None] - jnp.arange(keys)[None]
    return (distance >= 0) & (distance < min(window or keys, keys))


def indexed_mask(index: Index, spec: IndexerSpec | None, queries: jax.Array, first: Any = 0) -> jax.Array:
    """[queries, keys]: False where the indexer leaves a key out. The sample begins at the key `first`."""
    keys = jnp.arange(len(index.keys))
    if spec is None or not spec.limits(len(keys)):
        return jnp.ones((len(queries), len(keys)), bool)
    last = keys + (first - keys - 1) % spec.group  # Of each key's group, whose score the key takes.
    scores = jax.nn.relu(einsum("qhd,kd->qhk", index.queries, index.keys, jnp.float32)).sum(axis=1)
    scores = jnp.abs(scores.at[:, last].get(mode="clip"))  # top_k would rank -0.0 below 0.0.
    whole = (keys >= first)[None] & (last[None] <= queries[:, None])
    _, best = jax.lax.top_k(jnp.where(whole, scores, -1), spec.budget)
    return jnp.put_along_axis(~whole, best, True, axis=1, inplace=False)


@dataclasses.dataclass(frozen=True)
class PlainMixer:
    """The TokenMixer and PatchMixer of a single sample."""

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, tokens: Tokens, spec: AttentionSpec, *, logsumexp: bool
    ) -> Any:
        visible = causal_mask(jnp.arange(len(q)), len(k), spec.window)
        if spec.two_way_images and tokens.media_rows is not None:
            in_image = tokens.media_rows >= 0
            image = jnp.cumsum(~in_image)  # The same for tokens that have no text between them.
            same_image = in_image[:, None] & in_image[None] & (image[:, None] == image[None])
            visible |= jnp.triu(same_image)
        both = masked_attention(q, k, v, visible, spec.scale)
        return both if logsumexp else both[0]

    def attend_indexed(
        self, q: jax.Array, k: jax.Array, v: jax.Array, tokens: Tokens, spec: AttentionSpec, index: Index
    ) -> jax.Array:
        queries = jnp.arange(len(q))
        visible = causal_mask(queries, len(k), None) & indexed_mask(index, spec.indexer, queries)
        return masked_attention(q, k, v, visible, spec.scale)[0]

    def recur(self, recurrence: Recurrence, inputs: Any, weights: Any, segments: jax.Array) -> jax.Array:
        starts = jnp.arange(len(jax.tree.leaves(inputs)[0])) == 0
        return recurrence.scan(recurrence.empty_state(inputs), starts, inputs, weights)[0]

    def total(self, x: jax.Array, segments: jax.Array | None) -> jax.Array:
        return jnp.broadcast_to(x.sum(axis=0), x.shape)

    def lengths(self, tokens: Tokens) -> jax.Array:
        return self.total(tokens.datum >= 0, None)

    def roll(self, x: jax.Array) -> jax.Array:
        return jnp.roll(x, -1, axis=0)

    def over_spans(self, q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float) -> jax.Array:
        keys = jnp.arange(len(k))[None]
        return masked_attention(q, k, v, (spans.first[:, None] <= keys) & (keys <= spans.last[:, None]), scale)[0]

    def whole(self, x: jax.Array) -> jax.Array:
        return x


@dataclasses.dataclass(frozen=True)
class PlainExperts:
    """Every expert runs on every token, and those that it did not choose get a weight of 0."""

    def apply(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, experts: Experts) -> jax.Array:
        inner = self.hidden(x, chosen, weights, experts)
        y = einsum("tei,ewi->tw", inner, experts.down.astype(x.dtype))
        return y if experts.down_update is None else y + _updates(inner, experts.down_update).sum(1).astype(x.dtype)

    @staticmethod
    def hidden(x: jax.Array, chosen: jax.Array, weights: jax.Array, experts: Experts) -> jax.Array:
        """The [tokens, experts, inner] inputs of `down`, with the routing weights in them."""
        shares = (jax.nn.one_hot(chosen, len(experts.down)) * weights[..., None]).sum(axis=1)  # [tokens, experts]
        projected = einsum("tw,eiw->tei", x, experts.gate_up.astype(x.dtype), jnp.float32)
        if experts.gate_up_update is not None:
            projected += _updates(jnp.broadcast_to(x[:, None], (*shares.shape, x.shape[1])), experts.gate_up_update)
        if experts.gate_up_bias is not None:
            projected += experts.gate_up_bias[None]
        return (experts.activation(projected) * shares[..., None]).astype(x.dtype)

    def look_up(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        return table[ids]


def _updates(x: jax.Array, update: LowRank) -> jax.Array:
    """From [tokens, experts, in] to float32 [tokens, experts, out]."""
    narrow = update.scaled(einsum("tei,eri->ter", x, update.a.astype(x.dtype)))
    return einsum("ter,eor->teo", narrow, update.b.astype(x.dtype), jnp.float32)


def one_sample(
    architecture: Architecture, dtype: jnp.dtype, inputs: Mapping[str, Any], weights: Any
) -> tuple[Tokens, tuple[Tensors, Spans] | None]:
    """Check a sample's model inputs. Gives its tokens, and its patches with their spans if it has images."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(dict(inputs))):
        return Tokens.of_sample(_traced_ids(inputs), weights), None
    sample = check_model_inputs(inputs, architecture.accepted)
    tokens = Tokens.of_sample(sample.input_ids, weights)
    tokens = dataclasses.replace(tokens, layer_inputs=jax.tree.map(jnp.asarray, sample.layer_inputs))
    if sample.media is None or architecture.vision.media is None:
        return tokens, None
    writer = MediaWriter(architecture.vision.media.in_type(dtype), (1, 1), len(sample.input_ids), sample.patches, 1)
    writer.add((0, 0), 0, sample.media)
    written = writer.rows, writer.position_shifts, writer.arrays(), writer.spans
    rows, shifts, arrays, spans = jax.tree.map(lambda x: jnp.asarray(x[0, 0]), written)
    return dataclasses.replace(tokens, media_rows=rows, position_shifts=shifts), (arrays, spans)


def _traced_ids(inputs: Mapping[str, Any]) -> jax.Array:
    """Their values cannot be checked."""
    if others := sorted(inputs.keys() - {"input_ids"}):
        raise DatumError(
            f"apply reads {' and '.join(others)} on the host, with input_ids; "
            "close over them all, and do not pass them as arguments of a jitted function"
        )
    ids = jnp.asarray(inputs["input_ids"])
    if ids.ndim != 1 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise DatumError(f"input_ids: expected a flat sequence of at least one id, got {ids.dtype}{list(ids.shape)}")
    return ids
