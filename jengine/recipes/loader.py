"""The samples of a run: those of each step, and the held-out ones."""

import contextlib
import datetime
import functools
import logging
import zlib
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from jengine.batching.samples import Accepted, check_datums, fingerprint
from jengine.data.batch_sampler import BatchSampler
from jengine.data.chat import Renderer
from jengine.data.dataset import Dataset, RowResult, Source
from jengine.data.prefetch import prefetch_batches
from jengine.data.preflight import preflight
from jengine.data.samples import Note, Sample, SampleSettings
from jengine.data.skip_counts import SkipCounts
from jengine.data.sources import find_files, is_hub
from jengine.datum import Datum
from jengine.errors import ConfigError, DatumError
from jengine.io.hub import read_json
from jengine.parallel.group import Group
from jengine.recipes.config.data import SourceConfig, listed
from jengine.recipes.config.schema import Config

logger = logging.getLogger(__name__)
_EVAL_BATCH_SIZE = 256
_DATE = "the date that the chat template shows"


def check_files(config: Config) -> None:
    """Quick checks, to make before a model's download."""
    for source in listed(config.data.train) + listed(config.data.eval):
        find_files(source.path)
    for source in listed(config.data.eval):
        if source.weight is not None:
            raise ConfigError("data.eval: every held-out row counts once, so its files take no weight")
        if is_hub(source.path) and "@" not in str(source.path):
            raise ConfigError(f"data.eval: name the split, as in {source.path}@test")


def first_day(output_dir: Path) -> datetime.date | None:
    """The date that the chat template showed when the run in `output_dir` began. A resumed run keeps it."""
    try:
        return datetime.date.fromisoformat(read_json(output_dir / "run.json")["identity"][_DATE])
    except (ConfigError, LookupError, TypeError, ValueError):
        return None


class DataLoader:
    """A step's samples depend only on the files, the settings and the step, so there is no position to save."""

    def __init__(self, config: Config, renderer: Renderer, vocab_size: int, group: Group) -> None:
        """This does not communicate. Call it under `group.together`, so that an error reaches every process."""
        data, train = config.data, config.train
        settings = SampleSettings(
            data.max_length, data.overlong, data.skip_broken, data.weighting, vocab_size, train.microbatch_tokens
        )

        def open_split(key: str, sources: list[SourceConfig]) -> _Split:
            files = [Source(x.path, data.columns if x.columns is None else x.columns) for x in sources]
            return _Split(key, Dataset(files, renderer, settings), group)

        sources = listed(data.train)
        self._train = open_split("data.train", sources)
        self._held_out = None if data.eval is None else open_split("data.eval", listed(data.eval))
        if self._held_out and self._held_out.pairs != self._train.pairs:
            raise ConfigError("data.train and data.eval: expected preference pairs in both files or in neither")
        weights = [source.weight for source in sources if source.weight] or None
        self._sampler = BatchSampler(self._train.sizes, train.batch_size, train.seed, weights)
        if weights:
            for source, size, share in zip(sources, self._train.sizes, self._sampler.shares, strict=True):
                logger.info("an epoch draws %d samples from the %d of %s", share, size, source.path)

        # All pixels of a batch are in memory at once, so batches with images are smaller.
        self._eval_batch_size = train.batch_size if self._held_out and self._held_out.has_images else _EVAL_BATCH_SIZE
        self.checked = self._train.checked
        self.pairs = self._train.pairs
        self.samples_per_epoch = sum(self._train.sizes)
        self.steps_per_epoch = self._sampler.steps_per_epoch
        self.held_out_samples = sum(self._held_out.sizes) if self._held_out else 0
        # What a resumed run must agree on. These keys and values are in checkpoints, so their wording is fixed.
        self.identity: dict[str, Any] = {
            "the tokens and weights of data.train": self._train.describe(vocab_size),
            "train.batch_size": train.batch_size,
            "train.seed": train.seed,
            "the samples that an epoch draws from each source": self._sampler.shares if weights else None,
            _DATE: renderer.template.date.isoformat() if renderer.template.shows_date else None,
        }
        if self._train.has_images:
            self.identity["data.max_pixels"] = data.max_pixels
            self.identity["the checksum of the images"] = self._train.image_checksum
        if not self._train.all_rendered:  # Another max_length may change only rows that were not checked.
            self.identity["data.max_length"] = data.max_length

    def complete(self, index: int) -> Sample:
        """`checked[index]`, with its pixels."""
        return self._train.complete(index)

    def batches(self, first: int, last: int) -> Generator[list[Sample], None, None]:
        """This process's samples for each of the steps `first` to `last`, counted from 1. Close it when done.

        All processes must take each batch together, and a broken row raises on all of them.
        """
        return self._train.read(map(self._sampler.batch, range(first, last + 1)))

    def held_out(self) -> Iterator[list[Sample]]:
        """This process's samples for each batch of `data.eval`. All processes must take each batch together."""
        if self._held_out is None:
            return
        self._held_out.counts = SkipCounts()  # Every evaluation skips the same rows, so count them once.
        indices, size = range(self.held_out_samples), self._eval_batch_size
        yield from self._held_out.read(list(indices[start : start + size]) for start in indices[::size])

    def report(self) -> None:
        """Log the rows that were cut or skipped since training began. This does not communicate."""
        self._train.counts.log("in the steps of this launch: ")
        if self._held_out is not None:
            self._held_out.counts.log("in each evaluation: ")


class _Split:
    """The training data or the held-out data.

    Small data is rendered once, and only its usable rows count as samples. In large data every row counts as a sample,
    and is rendered when it is used. Pixels are never kept, so rows with images are always rendered again.
    """

    def __init__(self, key: str, dataset: Dataset, group: Group) -> None:
        result = preflight(dataset)
        self._dataset = dataset
        self._group = group
        self._checked_rows = list(result.samples)
        self._announced: set[str] = set()
        self.checked = list(result.samples.values())  # The samples that were rendered before training, without pixels.
        self.all_rendered = result.all_rendered
        self.counts = SkipCounts()
        self.pairs = len(self.checked[0]) == 2
        digests = (image.info.digest for sample in result.images.values() for datum in sample for image in datum)
        self.image_checksum = f"{zlib.crc32(b''.join(digests)):08x}"
        result.counts.log("" if self.all_rendered else "among the rows checked so far: ")
        if dataset.vision and not result.images:
            logger.warning("%s: no row that was checked has an image; data.columns.images names their column", key)
        if self.all_rendered:
            self.has_images = bool(result.images)
            self.sizes = [sum(number in span for number in result.samples) for span in dataset.source_spans]
            return
        self.has_images = dataset.vision  # Any row that was not checked may have one.
        self.sizes = [len(span) for span in dataset.source_spans]
        logger.info("%s: its %d rows are rendered as they are used; `jengine inspect` checks all", key, len(dataset))
        settings = dataset.settings
        if settings.microbatch_tokens is not None and settings.microbatch_tokens < settings.max_length - 1:
            raise ConfigError(
                f"a row of {key} may have data.max_length={settings.max_length} tokens, which would not fit "
                f"train.microbatch_tokens={settings.microbatch_tokens}; raise that, or lower data.max_length"
            )

    def describe(self, vocab_size: int) -> str:
        datums = [datum for sample in self.checked for datum in sample]
        checksum = int(fingerprint(check_datums(datums, Accepted(vocab_size))))
        if not self.all_rendered:
            checksum = zlib.crc32(self._dataset.checksum.to_bytes(4), checksum)
        return f"{sum(self.sizes)} samples with checksum {checksum:08x}"

    def complete(self, index: int) -> Sample:
        number = self._checked_rows[index]
        sample = self._dataset[number].sample if self.has_images else self.checked[index]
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
        number = self._checked_rows[index] if self.all_rendered else index
        result = self._dataset[number]
        if self.all_rendered and result.sample:  # Its notes were logged before training.
            result = result._replace(notes=[])
        return number, result

    def _collect(self, future: Future[list[tuple[int, RowResult]]]) -> list[Sample]:
        """Wait for this process's share of a batch, and exchange errors and notes with the other processes."""
        summaries = self._group.gather(functools.partial(_summary, future))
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
