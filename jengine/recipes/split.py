"""The samples of the training data, or of the held-out data, and how the processes share the reading."""

import bisect
import contextlib
import itertools
import logging
import zlib
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any

import numpy as np

from jengine.batching.samples import Accepted, check_datums, fingerprint
from jengine.batching.shared import SharedDatums
from jengine.data.dataset import Dataset, RowResult
from jengine.data.prefetch import in_threads, prefetch_batches
from jengine.data.preflight import preflight
from jengine.data.samples import Note, Sample
from jengine.data.skip_counts import SkipCounts
from jengine.datum import Datum
from jengine.errors import ConfigError, DatumError
from jengine.parallel.group import Group

logger = logging.getLogger(__name__)
Results = list[tuple[int, RowResult]]  # With the number of each one's row.


class Split:
    """Small data is rendered once, and only its usable samples count.

    In large data every row counts as a sample, and is rendered when it is used. Pixels are never kept, so rows with
    images are always rendered again.
    """

    _edits_are_refused = True  # Whether any change to the files of large data makes another run.

    def __init__(self, key: str, dataset: Dataset, group: Group) -> None:
        result = preflight(dataset)
        self._dataset = dataset
        self._group = group
        self._checked_rows = [(x.row, x.piece) for x in result.checked]
        self._announced: set[str] = set()
        self.checked = [x.sample for x in result.checked]  # Those rendered before training, without pixels.
        self.all_rendered = result.all_rendered
        self.rows_checksum = f"{dataset.checksum:08x}"
        self.counts = SkipCounts()
        self.pairs = len(self.checked[0]) == 2
        digests = [image.info.digest for x in result.checked for datum in x.images for image in datum]
        self.image_checksum = f"{zlib.crc32(b''.join(digests)):08x}"
        self.shows_images = bool(digests)  # Among the rows that were checked.
        result.counts.log("" if self.all_rendered else "among the rows checked so far: ")
        if dataset.vision and not digests:
            logger.warning("%s: no row that was checked has an image; data.columns.images names their column", key)
        self.sizes = [len(self.indices(span)) for span in dataset.source_spans]
        if self.all_rendered:
            self.has_images = bool(digests)
            return
        self.has_images = dataset.vision  # Any row that was not checked may have one.
        logger.info("%s: its %d rows are rendered as they are used; `jengine inspect` checks all", key, len(dataset))
        settings = dataset.settings
        if settings.microbatch_tokens is not None and settings.microbatch_tokens < settings.max_length - 1:
            raise ConfigError(
                f"a row of {key} may have data.max_length={settings.max_length} tokens, which would not fit "
                f"train.microbatch_tokens={settings.microbatch_tokens}; raise that, or lower data.max_length"
            )

    def indices(self, rows: range) -> range:
        """Those of the samples that come from these rows."""
        if not self.all_rendered:
            return rows
        return range(*(bisect.bisect_left(self._checked_rows, (row, 0)) for row in (rows.start, rows.stop)))

    def describe(self, vocab_size: int) -> str:
        datums = [datum for sample in self.checked for datum in sample]
        checksum = int(fingerprint(check_datums(datums, Accepted(vocab_size))))
        if not self.all_rendered and self._edits_are_refused:
            checksum = zlib.crc32(self._dataset.checksum.to_bytes(4), checksum)
        return f"{sum(self.sizes)} samples with checksum {checksum:08x}"

    def complete(self, index: int) -> Sample:
        number, piece = self._checked_rows[index]
        sample = self._dataset.piece(number, piece).sample if self.has_images else self.checked[index]
        if sample is None:
            raise DatumError(f"{self._dataset.location(number)}: an image has changed since it was checked")
        return sample

    def read(self, batches: Iterable[list[int]]) -> Generator[list[Sample] | SharedDatums, None, None]:
        """A single process gets each batch's samples. Several get its sizes, and a way to read any of its Datums."""
        if not self._group.alone:
            yield from self._read_shared(batches)
        elif self._in_memory:
            yield from ([self.checked[index] for index in batch] for batch in batches)
        else:
            with contextlib.closing(prefetch_batches(self._render, batches, images=self.has_images)) as futures:
                for results in map(_finished, futures):
                    self._count(notes_of(results))
                    yield [x.sample for _, x in results if x.sample is not None] or [self._blank]

    @property
    def _in_memory(self) -> bool:
        return self.all_rendered and not self.has_images

    @property
    def _blank(self) -> Sample:
        """For a batch whose rows are all skipped, since the engine needs at least one Datum."""
        return tuple(map(_zero_weight_datum, self.checked[0]))

    def _read_shared(self, batches: Iterable[list[int]]) -> Generator[SharedDatums, None, None]:
        """Packing needs the whole batch's sizes, so each process measures a share of it some steps ahead."""
        if self._in_memory:
            for batch in batches:
                yield self._shared(batch, [_sizes(RowResult(self.checked[index], [])) for index in batch], {})
            return
        batches, ahead = itertools.tee(batches)
        shares = map(self._group.share_of, ahead)
        with contextlib.closing(prefetch_batches(self._measure, shares, images=self.has_images)) as futures:
            # Looking one batch ahead lets its sizes travel with an exchange that the caller makes anyway.
            posted = itertools.chain(map(self._post, batches, futures), [None])
            for collect, _ in itertools.pairwise(posted):
                assert collect is not None
                yield collect()

    def _post(self, batch: list[int], future: Future[Results]) -> Callable[[], SharedDatums]:
        """Wait for this process's share of a batch, and queue its sizes, notes or error for the next exchange."""
        notes: list[Any] = []

        def summary() -> list[Any]:
            results = _finished(future)
            return [[_sizes(result) for _, result in results], notes_of(results)]

        def merge(summaries: list[Any]) -> list[Any]:
            notes.extend(note for _, own in summaries for note in own)  # Only the first process logs them.
            return [summaries[n % len(summaries)][0][n // len(summaries)] for n in range(len(batch))]

        def collect() -> SharedDatums:
            sizes = gathered()
            self._count(notes)
            measured = zip(self._group.share_of(batch), future.result(), strict=True)
            return self._shared(batch, sizes, {index: x.sample for index, (_, x) in measured if not any(x.images)})

        gathered = self._group.gather_later(summary, merge)
        return collect

    def _shared(self, batch: list[int], sizes: list[list[int]], ready: dict[int, Any]) -> SharedDatums:
        """`sizes` has `_sizes` of each sample of the batch. `ready` has those that need not be rendered again."""
        blank = self._blank
        usable = [(index, own) for index, own in zip(batch, sizes, strict=True) if own]
        if not usable:
            return SharedDatums([1] * len(blank), lambda numbers: [blank[n] for n in numbers], blank[0])
        sides, measured = len(blank), dict(usable)

        def render(index: int) -> Sample:
            number, result = self._render(index)
            if result.sample is None or _sizes(result) != measured[index]:
                raise DatumError(f"{self._dataset.location(number)}: the row has changed since it was measured")
            return result.sample

        def read(numbers: list[int]) -> list[Datum]:
            places = [(usable[n // sides][0], n % sides) for n in numbers]
            if self._in_memory:
                return [self.checked[index][side] for index, side in places]
            missing = sorted({index for index, _ in places} - ready.keys())
            ready.update(zip(missing, in_threads(render, missing, images=self.has_images), strict=True))
            return [ready[index][side] for index, side in places]

        lengths = [x for _, own in usable for x in own[:sides]]
        image_tokens = [x for _, own in usable for x in own[sides:] or [0] * sides]
        return SharedDatums(lengths, read, blank[0], image_tokens)

    def _measure(self, index: int) -> tuple[int, RowResult]:
        """As `_render`, but it keeps no pixels. They are made only if a failure to make them would skip the row."""
        number, result = self._render(index, pixels=self._dataset.settings.skip_broken)
        if result.sample is not None and any(result.images):
            bare = (Datum({"input_ids": x.model_inputs["input_ids"]}, {}) for x in result.sample)
            result = result._replace(sample=tuple(bare))
        return number, result

    def _render(self, index: int, pixels: bool = True) -> tuple[int, RowResult]:
        number, piece = self._checked_rows[index] if self.all_rendered else (index, 0)
        result = self._dataset.piece(number, piece, pixels=pixels)
        # A usable sample of small data had its notes logged before training.
        return number, result._replace(notes=[]) if self.all_rendered and result.sample else result

    def _count(self, notes: list[Any]) -> None:
        self._dataset.log_columns()
        for number, *fields in sorted(notes):
            location, note = self._dataset.location(number), Note(*fields)
            self.counts.add(location, [note])
            if note.what not in self._announced:
                self._announced.add(note.what)
                cause = f" ({note.cause})" if note.cause else ""
                logger.warning("%s: %s%s; such rows are counted when the run ends", location, note.what, cause)


def _finished(future: Future[Results]) -> Results:
    try:
        return future.result()
    except DatumError as error:  # Warn before the user edits the row, which would lose the run.
        raise DatumError(f"{error}. A run cannot be resumed once its training files have changed") from None


def notes_of(results: Results) -> list[Any]:
    return [[number, *note] for number, result in results for note in result.notes]


def _sizes(result: RowResult) -> list[int]:
    """The length of each Datum, and then the image tokens of each if there are any. Empty for a skipped row."""
    lengths = [len(datum.model_inputs["input_ids"]) for datum in result.sample or ()]
    image_tokens = [sum(image.placeholders for image in images) for images in result.images]
    return lengths + image_tokens if lengths and any(image_tokens) else lengths


def _zero_weight_datum(datum: Datum) -> Datum:
    """Made from the last token, which is never an image placeholder and so needs no pixels."""
    blank = Datum.from_tokens(datum.loss_fn_inputs["target_tokens"][-1:].repeat(2), np.zeros(1, np.float32))
    return Datum(blank.model_inputs, {**datum.loss_fn_inputs, **blank.loss_fn_inputs})  # It keeps any label.
