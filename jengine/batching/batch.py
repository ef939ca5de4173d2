"""Datums as fixed-shape arrays, and the way back to one result a Datum."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jengine.batching.statistics import is_statistic
from jengine.errors import LifecycleError
from jengine.kernels.spans import Spans

SHORT_DIVISOR = 4  # A short micro-batch has this many times fewer tokens.
_REDUCERS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """What a model sees of one micro-batch. Arrays lead with tokens, but for `segments` (see `Attention`)."""

    input_ids: jax.Array
    positions: jax.Array
    datum: jax.Array  # The index of the token's Datum in the call; -1 for padding.
    weights: jax.Array
    segments: jax.Array
    # Each is [tokens, layers, ...], and within a layer [tokens, ...]. See `samples.LayerInputs`.
    layer_inputs: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    # Both are None in a batch without media, and the second for a model with one position a token.
    media_rows: jax.Array | None = None  # Which row of the encoder's result a token takes; -1 for text.
    position_shifts: jax.Array | None = None  # See `Media`.

    @classmethod
    def of_sample(cls, input_ids: Any, weights: Any = None) -> "Tokens":
        """A micro-batch of one Datum and no padding."""
        count = len(input_ids)
        weights = jnp.ones(count) if weights is None else jnp.asarray(weights, jnp.float32)
        datum = jnp.zeros(count, jnp.int32)
        return cls(jnp.asarray(input_ids), jnp.arange(count), datum, weights, jnp.full((1, 1), count, jnp.int32))


class TokenOutputs(NamedTuple):
    """A loss's per-token outputs in the batch's layout, with each token's Datum, and the batch's `datum_counts`."""

    values: dict[str, Any]
    datum: jax.Array
    datum_counts: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """The Datums of one call. `tokens` and `token_inputs` lead with [capacity, data shards]."""

    tokens: Tokens
    token_inputs: dict[str, jax.Array]
    pad_values: dict[str, jax.Array]  # Per-Datum inputs are repeated into `token_inputs`, and have none.
    replicated_inputs: dict[str, jax.Array]
    microbatches: jax.Array  # How much of the capacity is in use.
    fingerprint: jax.Array
    # How many Datums each process passed, numbered in the order of the processes. One count if all share them.
    datum_counts: jax.Array
    # [capacity, data shards, stages · patches, ...], and empty without media. Only the first stage's part is filled.
    patches: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    patch_spans: Spans | None = None  # [capacity, data shards, patches]
    # How many of the last micro-batches in use are short. They lie at the start of their rows. None if none can be.
    short_microbatches: jax.Array | None = None

    @property
    def tokens_run(self) -> jax.Array:
        """With the padding."""
        _, shards, tokens = self.tokens.datum.shape
        spared = 0 if self.short_microbatches is None else self.short_microbatches * (tokens - tokens // SHORT_DIVISOR)
        return shards * (self.microbatches * tokens - spared)

    def restore(self, result: Any) -> list[dict[str, np.ndarray]]:
        """One dict of outputs for each of this process's Datums, in the caller's order and without padding."""
        if not hasattr(result, "token_outputs"):
            raise LifecycleError(f"restore: expected the result of forward or forward_backward, got {result!r:.80}")
        outputs, found = result.outputs, result.token_outputs
        if found is not None and not _agrees(np.asarray(found.datum), self.tokens.datum):
            raise LifecycleError("restore: this result came from another batch")
        return outputs


def _agrees(whole: np.ndarray, x: Any) -> bool:
    """Whether `whole` equals `x`, as far as this process holds `x`."""
    parts = [(shard.index, shard.data) for shard in x.addressable_shards] if isinstance(x, jax.Array) else [(..., x)]
    return whole.shape == x.shape and all(np.array_equal(whole[index], part) for index, part in parts)


def by_datum(found: TokenOutputs) -> list[dict[str, np.ndarray]]:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(found)):
        raise LifecycleError("outputs cannot be read inside jit: return the result, then call batch.restore(result)")
    if found.datum.ndim != 3:
        raise LifecycleError("restore takes the result of one call; index stacked results first")
    token_outputs, owners, counts = jax.device_get(found)
    own = jax.process_index() if len(counts) > 1 else 0
    if not (count := counts[own]):
        return []
    owners = owners - counts[:own].sum()
    real = np.nonzero((owners >= 0) & (owners < count))
    order = np.argsort(owners[real], kind="stable")
    places = tuple(axis[order] for axis in real)
    lengths = np.bincount(owners[real])
    starts = np.cumsum(lengths) - lengths

    def split(output: Any) -> list[np.ndarray]:
        if not is_statistic(output):
            return np.split(output[places], starts[1:])
        values = output.value[places]
        return list(_REDUCERS[output.reduction].reduceat(values, starts, dtype=values.dtype))

    columns = {name: split(output) for name, output in token_outputs.items()}
    return [{name: column[index] for name, column in columns.items()} for index in range(len(lengths))]
