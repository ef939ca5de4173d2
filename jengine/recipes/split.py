"""The samples of the training data, or of the held-out data, as every process reads its share of them."""

import bisect
import contextlib
import functools
import logging
import zlib
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from typing import Any

import numpy as np

from jengine.batching.samples import Accepted, check_datums, fingerprint
from jengine.data.dataset import Dataset, RowResult
from jengine.data.prefetch import prefetch_batches
from jengine.data.preflight import preflight
from jengine.data.samples import Note, Sample
from jengine.data.skip_counts import SkipCounts
from jengine.datum import Datum
from jengine.errors import ConfigError, DatumError
from jengine.parallel.group import Group

logger = logging.getLogger(__name__)


class Split:
    """Small data is rendered once, and only its usable samples count.

    In large data every row counts as a sample, and is rendered when it is used. Pixels are never kept, so rows with
    images are always rendered again.
    """

    def __init__(self, key: str, dataset: Dataset, group: Group) -> None:
        result = preflight(dataset)
        self._dataset = dataset
        self._group = group
        self._checked_rows = [(x.row, x.piece) for x in result.checked]
        self._announced: set[str] = set()
        self.checked = [x.sample for x in result.checked]  # Those rendered before training, without pixels.
        self.all_rendered = result.all_rendered
        self.counts = SkipCounts()
        self.pairs = len(self.checked[0]) == 2
        digests = [image.info.digest for x in result.checked for datum in x.images for image in datum]
        self.image_checksum = f"{zlib.crc32(b''.join(digests)):08x}"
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
        if not self.all_rendered:
            checksum = zlib.crc32(self._dataset.checksum.to_bytes(4), checksum)
        return f"{sum(self.sizes)} samples with checksum {checksum:08x}"

    def complete(self, index: int) -> Sample:
        number, piece = self._checked_rows[index]
        sample = self._dataset.piece(number, piece).sample if self.has_images else self.checked[index]
        if sample is None:
            raise DatumError(f"{self._dataset.location(number)}: an image has changed since it was checked")
        return sample

    def read(self, batches: Iterable[list[int]]) -> Generator[list[Sample], None, None]:
        shares = map(self._group.share_of, batches)
        if self.all_rendered and not self.has_images:
            yield from ([self.checked[index] for index in share] for share in shares)
            return
        with contextlib.closing(prefetch_batches(self._render, shares, images=self.has_images)) as futures:
            yield from map(self._collect, futures)

    def _render(self, index: int) -> tuple[int, RowResult]:
        if not self.all_rendered:
            return index, self._dataset[index]
        number, piece = self._checked_rows[index]
        result = self._dataset.piece(number, piece)
        # A usable sample's notes were logged before training.
        return number, result._replace(notes=[]) if result.sample else result

    def _collect(self, future: Future[list[tuple[int, RowResult]]]) -> list[Sample]:
        """Wait for this process's share of a batch, and exchange errors and notes with the other processes."""
        summaries = self._group.gather(functools.partial(_summary, future))
        self._dataset.log_columns()
        for number, *fields in sorted(note for summary in summaries for note in summary["notes"]):
            location, note = self._dataset.location(number), Note(*fields)
            self.counts.add(location, [note])
            if note.what not in self._announced:
                self._announced.add(note.what)
                cause = f" ({note.cause})" if note.cause else ""
                logger.warning("%s: %s%s; such rows are counted when the run ends", location, note.what, cause)
        if not any(summary["usable"] for summary in summaries):  # The engine needs at least one Datum.
            return self._group.share_of([tuple(map(_zero_weight_datum, self.checked[0]))])
        return [result.sample for _, result in future.result() if result.sample is not None]


def _summary(future: Future[list[tuple[int, RowResult]]]) -> dict[str, Any]:
    try:
        results = future.result()
    except DatumError as error:  # Warn before the user edits the row, which would lose the run.
        raise DatumError(f"{error}. A run cannot be resumed once its training files have changed") from None
    notes = [[number, *note] for number, result in results for note in result.notes]
    return {"usable": any(result.sample for _, result in results), "notes": notes}


def _zero_weight_datum(datum: Datum) -> Datum:
    """Made from the last token, which is never an image placeholder and so needs no pixels."""
    return Datum.from_tokens(datum.loss_fn_inputs["target_tokens"][-1:].repeat(2), np.zeros(1, np.float32))
