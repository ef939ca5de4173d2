"""Datums as fixed-shape arrays, and the way back to one result a Datum."""

import dataclasses
from typing import Any, Protocol

import jax
import numpy as np

from jengine.errors import LifecycleError
from jengine.kernels.spans import Spans
from jengine.statistics import is_statistic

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
    # Both are None in a batch without media.
    media_rows: jax.Array | None = None  # Which row of the encoder's result a token takes; -1 for text.
    position_shifts: jax.Array | None = None  # See `Media`.


class HasTokenOutputs(Protocol):
    @property
    def token_outputs(self) -> dict[str, Any] | None: ...

    @property
    def token_datums(self) -> Any: ...

    @property
    def datum_counts(self) -> Any: ...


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
    datum_counts: jax.Array  # How many Datums each process passed. They are numbered in the order of the processes.
    # [capacity, data shards, stages · patches, ...], and empty without media. Only the first stage's part is filled.
    patches: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    patch_spans: Spans | None = None  # [capacity, data shards, patches]

    def restore(self, result: HasTokenOutputs) -> list[dict[str, np.ndarray]]:
        """One dict of outputs for each of this process's Datums, in the caller's order and without padding."""
        outputs = restore(result)
        if result.token_outputs is not None and not _agrees(np.asarray(result.token_datums), self.tokens.datum):
            raise LifecycleError("restore: this result came from another batch")
        return outputs


def _agrees(whole: np.ndarray, x: Any) -> bool:
    """Whether `whole` equals `x`, as far as this process holds `x`."""
    parts = [(shard.index, shard.data) for shard in x.addressable_shards] if isinstance(x, jax.Array) else [(..., x)]
    return whole.shape == x.shape and all(np.array_equal(whole[index], part) for index, part in parts)


def restore(result: HasTokenOutputs) -> list[dict[str, np.ndarray]]:
    datum, token_outputs = result.token_datums, result.token_outputs
    if token_outputs is None:
        return []
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((datum, token_outputs))):
        raise LifecycleError("outputs cannot be read inside jit: return the result, then call batch.restore(result)")
    if datum.ndim != 3:
        raise LifecycleError("restore takes the result of one call; index stacked results first")
    owners, token_outputs, counts = jax.device_get((datum, token_outputs, result.datum_counts))
    if not (count := counts[jax.process_index()]):
        return []
    owners = owners - counts[: jax.process_index()].sum()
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
