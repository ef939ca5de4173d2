"""Check data before training: as much of it as seconds allow."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jengine.data.dataset import Dataset
from jengine.data.formats import column_name
from jengine.data.placeholders import ImageSpan
from jengine.data.samples import Sample
from jengine.data.skip_counts import SkipCounts
from jengine.errors import ConfigError, DatumError

# The most rows and bytes. They are sizes and not times, so that every process and every launch decides alike.
RENDER_ALL, PARSE_ALL = (5_000, 2**23), (60_000, 2**26)
_SPREAD_ROWS, _SPREAD_ROWS_A_SOURCE = 256, 32


class Preflight(NamedTuple):
    samples: dict[int, Sample]  # By row number, and without pixels.
    images: dict[int, Sequence[Sequence[ImageSpan]]]  # Of those samples that have any.
    all_rendered: bool  # Whether every row was rendered.
    columns: set[str]  # The names that the rendered rows have, where data.columns needs them.
    counts: SkipCounts


def preflight(dataset: Dataset) -> Preflight:
    """Raises for a broken row among those checked, and for a source with no usable row."""
    whole = _within(dataset, RENDER_ALL)
    if not whole and not dataset.settings.skip_broken:
        # A download that was cut short, or a stray file in a glob, shows at a file's ends.
        ends = (number for span in dataset.file_spans if span for number in (span[0], span[-1]))
        for number in range(len(dataset)) if _within(dataset, PARSE_ALL) else ends:
            dataset.check_form(number)
    found = Preflight({}, {}, whole, set(), SkipCounts())
    for source, span in zip(dataset.sources, dataset.source_spans, strict=True):
        numbers = span if whole else _spread(span, max(_SPREAD_ROWS // len(dataset.sources), _SPREAD_ROWS_A_SOURCE))
        before = len(found.samples)
        for number in numbers:
            sample, notes, images = dataset.without_pixels(number)
            found.counts.add(dataset.location(number), notes)
            found.columns.update(dataset.columns(number) if source.columns else ())
            if sample is not None:
                found.samples[number] = sample
            if any(images):
                found.images[number] = images
        if len(found.samples) == before:
            among = f" among the {len(numbers)} checked" * (len(numbers) < len(span))
            raise DatumError("; ".join([f"{source.path}: no usable row{among}", *found.counts.lines()]))
    for name, column in itertools.chain.from_iterable(source.columns.items() for source in dataset.sources):
        if column_name(column) not in found.columns:
            raise ConfigError(f"data.columns.{name}: found no column {column!r} in {sorted(found.columns)!r:.400}")
    return found


def _within(dataset: Dataset, limits: tuple[int, int]) -> bool:
    return len(dataset) <= limits[0] and dataset.size <= limits[1]


def _spread(span: range, count: int) -> Sequence[int]:
    return span if len(span) <= count else np.linspace(span[0], span[-1], count).round().astype(int).tolist()
