"""Check as much of the data before training as a few seconds allow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jengine.data.dataset import Dataset
from jengine.data.fields import plain_name
from jengine.data.placeholders import ImageSpan
from jengine.data.samples import Sample
from jengine.data.skip_counts import SkipCounts, merged
from jengine.errors import ConfigError, DatumError

# Limits in rows and bytes. They are not times, so that every process and every launch checks the same rows.
RENDER_ALL, PARSE_ALL = (5_000, 2**23), (60_000, 2**26)
# Of larger data, this many evenly spaced rows are rendered.
_SAMPLED_ROWS, _MIN_SAMPLED_ROWS_PER_SOURCE = 256, 32


class Checked(NamedTuple):
    row: int
    piece: int  # Which of the row's samples this is.
    sample: Sample  # Without pixels.
    images: Sequence[Sequence[ImageSpan]]


class Preflight(NamedTuple):
    checked: list[Checked]
    all_rendered: bool
    counts: SkipCounts


def preflight(dataset: Dataset, *, render_all: bool = False) -> Preflight:
    """Raises for a broken row among those checked, and for a source with no usable row."""
    # Only rendering a row tells into how many samples it splits.
    all_rendered = render_all or dataset.settings.splits_rows or _within(dataset, *RENDER_ALL)
    if not all_rendered and not dataset.settings.skip_broken:
        # A truncated download, or a stray file in a glob, shows in a file's first or last row.
        ends = [number for span in dataset.file_spans if span for number in (span[0], span[-1])]
        for number in range(len(dataset)) if _within(dataset, *PARSE_ALL) else ends:
            dataset.check_format(number)
    result = Preflight([], all_rendered, SkipCounts())
    columns: set[str] = set()
    per_source = max(_SAMPLED_ROWS // len(dataset.sources), _MIN_SAMPLED_ROWS_PER_SOURCE)
    for source, span in zip(dataset.sources, dataset.source_spans, strict=True):
        numbers = span if all_rendered else _evenly_spaced(span, per_source)
        usable = len(result.checked)
        for number in numbers:
            pieces = dataset.without_pixels(number)
            result.counts.add(dataset.location(number), merged(note for piece in pieces for note in piece.notes))
            if source.columns:
                columns |= dataset.columns(number)
            for piece, (sample, _, images) in enumerate(pieces):
                if sample is not None:
                    result.checked.append(Checked(number, piece, sample, images))
        if len(result.checked) == usable:
            among = f" among the {len(numbers)} checked" if len(numbers) < len(span) else ""
            raise DatumError("; ".join([f"{source.path}: no usable row{among}", *result.counts.lines()]))
    for source in dataset.sources:
        for name, column in source.columns.items():
            if plain_name(column) not in columns:
                raise ConfigError(f"data.columns.{name}: found no column {column!r} in {sorted(columns)!r:.400}")
    dataset.log_columns()
    return result


def _within(dataset: Dataset, max_rows: int, max_bytes: int) -> bool:
    return len(dataset) <= max_rows and dataset.size <= max_bytes


def _evenly_spaced(span: range, count: int) -> Sequence[int]:
    return span if len(span) <= count else np.linspace(span[0], span[-1], count).round().astype(int).tolist()
