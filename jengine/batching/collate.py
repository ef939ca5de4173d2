"""Write checked Datums into the arrays of a Batch, on the host."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jengine.batching.batch import SHORT_DIVISOR, Batch, Tokens
from jengine.batching.media import MediaWriter
from jengine.batching.samples import Sample, fingerprint
from jengine.batching.shapes import Arrangement, Planner, Shape
from jengine.datum import Layout
from jengine.errors import DatumError

_PADDING = -1


class GlobalBatch(NamedTuple):
    """The Datums of a call, numbered over all processes."""

    lengths: list[int]
    patches: list[int]
    samples: Mapping[int, Sample]  # Those that this process has.
    template: Sample  # For the fields, pad values and replicated values that all have in common.
    counts: np.ndarray  # See `Batch.datum_counts`.
    fingerprint: np.uint32
    layer_forms: Mapping[str, np.ndarray]  # Of the layer inputs that any of them has.


def collate(samples: Sequence[Sample], planner: Planner, like: Batch | None = None) -> Batch:
    """A Batch of NumPy arrays, from one process's samples."""
    lengths = [len(sample.input_ids) for sample in samples]
    patches = [sample.patches for sample in samples]
    arrangement = planner.arrange(lengths, None if like is None else shape_of(like, planner.shards), patches)
    counts = np.zeros(jax.process_count(), np.int32)
    counts[jax.process_index()] = len(samples)
    held = dict(enumerate(samples))
    global_batch = GlobalBatch(lengths, patches, held, samples[0], counts, fingerprint(samples), layer_forms(samples))
    return fill(global_batch, arrangement, planner, like)


def layer_forms(samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    return {name: x[:0] for sample in samples for name, x in sample.layer_inputs.items()}


def fill(
    global_batch: GlobalBatch,
    arrangement: Arrangement,
    planner: Planner,
    like: Batch | None,
    own_shards: Sequence[int] | None = None,
) -> Batch:
    """Write each Datum into its micro-batch. The arrays hold only `own_shards`, by default all the data shards."""
    lengths = global_batch.lengths
    samples = global_batch.samples
    first = global_batch.template
    shape = arrangement.shape
    shards = planner.shards
    columns = {shard: column for column, shard in enumerate(range(shards) if own_shards is None else own_shards)}
    lead = shape.capacity, len(columns)  # The leading axes of every per-token array.

    def filled(value: Any, dtype: Any, features: tuple[int, ...] = ()) -> Any:
        size = (*lead, shape.tokens, *features)
        return np.full(size, value, dtype) if value else np.zeros(size, dtype)

    input_ids = filled(0, np.int32)
    positions = filled(0, np.int32)
    datum = filled(_PADDING, np.int32)
    segments: Any = np.zeros((*lead, shape.rows * shape.slots), np.int32)
    inputs = {
        name: filled(first.pads[name], field.dtype, field.features)
        for name, field in first.fields.items()
        if field.layout is not Layout.REPLICATED
    }
    forms: dict[str, Any] = {name: (x.dtype, x.shape[1:]) for name, x in global_batch.layer_forms.items()}
    if like is not None:
        forms |= {name: (x.dtype, x.shape[3:]) for name, x in like.tokens.layer_inputs.items()}
    layer_inputs = {name: filled(-1, *form) for name, form in forms.items()}
    counting = np.arange(max(lengths))
    starts = {}
    one_each = planner.slot_counts is None and shape.slots == shape.tokens
    short_shape = dataclasses.replace(shape, tokens=shape.tokens // SHORT_DIVISOR)
    for number, members in enumerate(arrangement.bins):
        if number % shards not in columns:
            continue
        cell = number // shards, columns[number % shards]  # The micro-batch and the shard.
        padded_length = None if arrangement.padded_lengths is None else arrangement.padded_lengths[number]
        start = 0
        own_shape = short_shape if number >= len(arrangement.bins) - arrangement.short else shape
        for slot, (size, index) in enumerate(_segments(members, lengths, own_shape, padded_length, one_each)):
            segments[(*cell, slot)] = size
            if index != _PADDING:
                place = (*cell, slice(start, start + lengths[index]))
                positions[place], datum[place] = counting[: lengths[index]], index
                starts[index] = cell, start
            if index in samples:
                input_ids[place] = samples[index].input_ids
                for name, array in inputs.items():
                    array[place] = samples[index].values[name]
                for name, value in samples[index].layer_inputs.items():
                    layer_inputs[name][place] = value
            start += size

    segments = segments.reshape(*lead, shape.rows, -1)
    tokens = Tokens(input_ids, positions, datum, inputs.pop("weights"), segments, layer_inputs)
    replicated: Any = {name: value.copy() for name, value in first.values.items() if name not in (*inputs, "weights")}
    scalars: Any = np.int32(len(arrangement.bins) // shards), global_batch.fingerprint, global_batch.counts
    pads: Any = {name: first.pads[name] for name in inputs if first.fields[name].layout is Layout.PER_TOKEN}
    short: Any = np.int32(arrangement.short) if shape.tail else None
    batch = dataclasses.replace(Batch(tokens, inputs, pads, replicated, *scalars), short_microbatches=short)
    if like is not None and _signature(batch) != _signature(like):
        raise DatumError(f"loss_fn_inputs: expected {_signature(like)}, as in `like`, got {_signature(batch)}")
    if planner.media is None or not shape.patches:
        return batch
    writer = MediaWriter(planner.media, lead, shape.tokens, shape.patches, planner.stages)
    for index, where in starts.items():
        if index in samples and (media := samples[index].media) is not None:
            writer.add(*where, media)
    return _with_media(batch, writer)


def with_blank_patches(batch: Batch, planner: Planner) -> Batch:
    """For a model that has an encoder, the batch with some patches of padding, so that a trace goes through it."""
    if planner.media is None:
        return batch
    capacity, shards, tokens = batch.tokens.input_ids.shape
    patches = 16 * planner.multiple * planner.media.merge
    return _with_media(batch, MediaWriter(planner.media, (capacity, shards), tokens, patches, planner.stages))


def _with_media(batch: Batch, writer: MediaWriter) -> Batch:
    tokens = dataclasses.replace(batch.tokens, media_rows=writer.rows, position_shifts=writer.position_shifts)
    return dataclasses.replace(batch, tokens=tokens, patches=writer.arrays(), patch_spans=writer.spans)


def shape_of(batch: Any, shards: int) -> Shape:
    """The shape of a Batch, which must be a single one made for this many data shards."""
    if not isinstance(batch, Batch):
        raise DatumError(f"expected a Batch from engine.collate, got {type(batch).__name__}")
    size = batch.tokens.input_ids.shape
    if len(size) != 3 or size[1] != shards:
        raise DatumError(
            f"expected one Batch of shape [capacity, {shards} data shards, tokens], got {list(size)}; "
            "collate with this engine, and pass stacked batches one at a time"
        )
    rows, slots = batch.tokens.segments.shape[2:]
    patches = 0 if batch.patch_spans is None else batch.patch_spans.first.shape[2]
    return Shape(size[0], size[2], rows, slots, patches, tail=batch.short_microbatches is not None)


def _segments(
    members: list[int], lengths: list[int], shape: Shape, padded_length: int | None, one_each: bool
) -> list[tuple[int, int]]:
    """(size, Datum) pairs, longest first, that cover a micro-batch. cuDNN leaves uncovered tokens undefined."""
    segments = [(padded_length or lengths[index], index) for index in members]
    row = padded_length or shape.tokens // shape.rows
    if one_each:
        row = 1  # With a slot for every token, padding needs no attention among itself.
    whole, rest = divmod(shape.tokens - sum(size for size, _ in segments), row)
    segments += [(row, _PADDING)] * whole
    if rest:
        segments.append((rest, _PADDING))
    return sorted(segments, key=lambda segment: -segment[0])


def _signature(batch: Batch) -> dict[str, str]:
    arrays = batch.token_inputs | batch.tokens.layer_inputs
    per_token = {name: f"{x.dtype}{list(x.shape[3:])} a token" for name, x in arrays.items()}
    return per_token | {name: f"{x.dtype}{list(x.shape)}" for name, x in batch.replicated_inputs.items()}
