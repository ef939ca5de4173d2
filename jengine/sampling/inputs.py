"""The arrays of a call, from what the schedulers chose. Each data shard has a run of `height` rows."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jengine.batching.media import Media, MediaFormat, MediaWriter
from jengine.kernels.paged import PAGE
from jengine.kernels.spans import Spans
from jengine.model import Tensors
from jengine.sampling.cache import IDLE, Rows
from jengine.sampling.choose import Draws
from jengine.sampling.scheduler import Prompt, Row
from jengine.sampling.sizes import bucket
from jengine.sampling.steps import Decode, Prefill

Item = TypeVar("Item")
_FEWEST_IMAGE_TOKENS = 64


def numbered(by_shard: Sequence[Sequence[Item]], height: int) -> Iterator[tuple[int, Item]]:
    """Each item with its row of the arrays."""
    for shard, items in enumerate(by_shard):
        yield from enumerate(items, shard * height)


def idle_rows(count: int, new: int, width: int, position_axes: int) -> Rows:
    def zeros(*shape: int) -> np.ndarray:
        return np.zeros((count, *shape), np.int32)

    shifts = zeros(new, position_axes) if position_axes else None
    return Rows(zeros(new), zeros(), zeros() + IDLE, zeros(), zeros(width), zeros() + IDLE, shifts)


def prefill_inputs(by_shard: Sequence[Sequence[tuple[Prompt, int]]], rows: Rows) -> Prefill:
    """Fills the idle `rows` with these pages of these prompts."""
    pages = list(numbered(by_shard, len(rows.ids) // len(by_shard)))
    targets, images, image_ends = np.zeros_like(rows.ids), None, np.zeros_like(rows.ids)
    for at, (prompt, number) in pages:
        _describe(rows, at, prompt, number * PAGE, prompt.pages, prompt.slot)
        positions = np.maximum(number * PAGE + np.arange(PAGE) - prompt.first, 0)
        rows.ids[at], targets[at] = prompt.ids[positions], prompt.ids[positions + 1]
        if (media := prompt.request.media) is None:
            continue
        image_ends[at] = prompt.image_ends[number * PAGE :][:PAGE]
        if rows.position_shifts is not None:
            rows.position_shifts[at] = media.position_shifts.take(positions, axis=0, mode="clip")
        if images is None:
            images = jax.tree.map(lambda x: np.zeros((*rows.ids.shape, *x.shape[1:]), x.dtype), prompt.images)
        for to, features in zip(jax.tree.leaves(images), jax.tree.leaves(prompt.images), strict=True):
            to[at] = features.take(np.searchsorted(media.places, positions), axis=0, mode="clip")
    scored = any(prompt.is_new and prompt.request.prompt_logprobs for _, (prompt, _) in pages)
    rows = rows if images is None else rows._replace(image_ends=image_ends)
    return Prefill(rows, images, targets if scored else None)


def decode_inputs(by_shard: Sequence[Sequence[Row]], rows: Rows) -> Decode:
    """Fills the idle `rows` with these samples."""

    def column(value: float, dtype: Any, *shape: int) -> np.ndarray:
        return np.full((len(rows.ids), *shape), value, dtype)

    draws = Draws(column(0, np.float32), column(0, np.int32), column(1, np.float32))
    inputs = Decode(
        rows, column(0, np.int32), column(0, np.uint32, 2), column(0, np.uint32), column(0, np.int32), draws
    )
    for at, row in numbered(by_shard, len(rows.ids) // len(by_shard)):
        draft, request = row.draft, row.draft.request
        _describe(rows, at, row.prompt, row.place, row.prompt.pages + row.pages, row.slot)
        rows.ids[at] = draft.tokens[-1] if draft.tokens else request.ids[-1]
        if rows.position_shifts is not None and request.media is not None:
            rows.position_shifts[at] = request.media.position_shifts[-1]
        inputs.source[at], inputs.seed[at] = row.source, request.seed
        inputs.number[at], inputs.drawn[at] = draft.number, len(draft.tokens)
        draws.temperature[at], draws.top_k[at], draws.top_p[at] = request.draws
    return inputs


def patch_inputs(format_: MediaFormat, media: Media) -> tuple[Tensors, Spans]:
    """A prompt's patches, padded to one of a few sizes."""
    patches = format_.merge * bucket(len(media.places), _FEWEST_IMAGE_TOKENS)
    writer = MediaWriter(format_, (1, 1), max(len(media.position_shifts), media.places[-1] + 1), patches, 1)
    writer.add((0, 0), 0, media)
    return jax.tree.map(lambda x: x[0, 0], (writer.arrays(), writer.spans))


def _describe(rows: Rows, at: int, prompt: Prompt, place: int, pages: list[int], slot: int) -> None:
    rows.place[at], rows.first[at], rows.slot[at] = place, prompt.first, slot
    rows.length[at] = prompt.request.longest - 1
    rows.table[at, : len(pages)] = pages
