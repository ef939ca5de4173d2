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
from jengine.data.sources import HUB, find_files
from jengine.datum import Datum
from jengine.errors import ConfigError, DatumError
from jengine.io.hub import read_json
from jengine.parallel.group import Group
from jengine.recipes.config.data import SourceConfig, listed
from jengine.recipes.config.schema import Config

logger = logging.getLogger(__name__)
_EVAL_CALL_SAMPLES = 256
_DATE = "the date that the chat template shows"


def check_files(config: Config) -> None:
    """A quick look, to make before a model's download."""
    for source in listed(config.data.train) + listed(config.data.eval):
        find_files(source.path)
    for source in listed(config.data.eval):
        if source.weight is not None:
            raise ConfigError("data.eval: every held-out row counts once, so its files take no weight")
        if str(source.path).startswith(HUB) and "@" not in str(source.path):
            raise ConfigError(f"data.eval: name the split, as in {source.path}@test")


def first_day(output_dir: Path) -> datetime.date | None:
    """The date that the chat template showed when the run in `output_dir` began. A resumed run keeps it."""
    try:
        return datetime.date.fromisoformat(read_json(output_dir / "run.json")["identity"][_DATE])
    except (ConfigError, LookupError, TypeError, ValueError):
        return None


class DataLoader:
    """A step's samples depend only on the files, the settings and the step, so the step is the data's position."""

    def __init__(self, config: Config, renderer: Renderer, vocab_size: int, group: Group) -> None:
        """Talks to no other process, so build it under `group.together`."""
        data, train, sources = config.data, config.train, listed(config.data.train)
        settings = data.model_dump(include={"max_length", "overlong", "skip_broken", "weighting"})
        rules = SampleSettings(**settings, vocab_size=vocab_size, microbatch_tokens=train.microbatch_tokens)

        def open_part(key: str, sources: list[SourceConfig]) -> _Part:
            files = [Source(x.path, data.columns if x.columns is None else x.columns) for x in sources]
            return _Part(key, Dataset(files, renderer, rules), group)

        self._train = open_part("data.train", sources)
        self._held_out = None if data.eval is None else open_part("data.eval", listed(data.eval))
        if self._held_out and self._held_out.pairs != self._train.pairs:
            raise ConfigError("data.train and data.eval: expected preference pairs in both files or in neither")
        weights = [source.weight for source in sources if source.weight] or None
        self._order = BatchSampler(self._train.sizes, train.batch_size, train.seed, weights)
        for source, size, share in zip(sources if weights else [], self._train.sizes, self._order.shares, strict=False):
            logger.info("an epoch draws %d samples from the %d of %s", share, size, source.path)

        # The pixels of a whole call are in memory at once.
        self._eval_call = train.batch_size if self._held_out and self._held_out.images else _EVAL_CALL_SAMPLES
        # The samples that were rendered before training, without their pixels: all of a small file's.
        self.checked, self.pairs = self._train.checked, self._train.pairs
        self.samples_per_epoch, self.steps_per_epoch = sum(self._train.sizes), self._order.steps_per_epoch
        self.held_out_samples = sum(self._held_out.sizes) if self._held_out else 0
        # JSON values on which a resumed run must agree.
        self.identity: dict[str, Any] = {
            "the tokens and weights of data.train": self._train.describe(vocab_size),
            "train.batch_size": train.batch_size,
            "train.seed": train.seed,
            "the samples that an epoch draws from each source": self._order.shares if weights else None,
            _DATE: renderer.template.date.isoformat() if renderer.template.shows_date else None,
        }
        if self._train.images:
            self.identity |= {"data.max_pixels": data.max_pixels, "the checksum of the images": self._train.digest}
        if not self._train.all_rendered:  # The rows that were checked need not show this change.
            self.identity |= {"data.max_length": data.max_length}

    def complete(self, index: int) -> Sample:
        """One of `checked`, with its pixels."""
        return self._train.complete(index)

    def batches(self, first: int, last: int) -> Generator[list[Sample], None, None]:
        """This process's samples for each of the steps `first` to `last`, counted from 1. Close it when done.

        All processes take each batch together, and a broken row raises on all of them.
        """
        return self._train.read(map(self._order.batch, range(first, last + 1)))

    def held_out(self) -> Iterator[list[Sample]]:
        """This process's samples for each call of an evaluation: no call without `data.eval`. Taken together."""
        if (part := self._held_out) is not None:
            part.counts, everything = SkipCounts(), range(sum(part.sizes))  # Each pass meets the same rows.
            yield from part.read(list(everything[at:][: self._eval_call]) for at in everything[:: self._eval_call])

    def report(self) -> None:
        """Log the rows that were cut or skipped and not yet reported. Talks to no other process."""
        self._train.counts.log("in the steps of this launch: ")
        if self._held_out is not None:
            self._held_out.counts.log("in each evaluation: ")


class _Part:
    """Small data is held as its usable samples. Of large data every row is a sample, until it is read and skipped.

    Pixels are never held, so rows with images are rendered again for each use.
    """

    def __init__(self, key: str, dataset: Dataset, group: Group) -> None:
        self._dataset, self._group, found = dataset, group, preflight(dataset)
        self.checked, self.all_rendered, self.counts = list(found.samples.values()), found.all_rendered, SkipCounts()
        self.pairs, self._numbers = len(self.checked[0]) == 2, list(found.samples)
        self.images = bool(found.images) if self.all_rendered else dataset.vision  # Whether there may be any.
        digests = (x.info.digest for sample in found.images.values() for own in sample for x in own)
        self.digest = f"{zlib.crc32(b''.join(digests)):08x}"
        spans, rules = dataset.source_spans, dataset.settings
        self.sizes = [
            sum(number in span for number in found.samples) if self.all_rendered else len(span) for span in spans
        ]
        self._announced: set[str] = set()
        found.counts.log("" if self.all_rendered else "among the rows checked so far: ")
        if dataset.vision and not found.images:
            logger.warning("%s: no row that was checked has an image; data.columns.images names their column", key)
        if self.all_rendered:
            return
        logger.info("%s: its %d rows are rendered as they are used; `jengine inspect` checks all", key, len(dataset))
        if rules.microbatch_tokens is not None and rules.microbatch_tokens < rules.max_length - 1:
            raise ConfigError(
                f"a row of {key} may have data.max_length={rules.max_length} tokens, which would not fit "
                f"train.microbatch_tokens={rules.microbatch_tokens}; raise that, or lower data.max_length"
            )

    def describe(self, vocab_size: int) -> str:
        checksum = int(fingerprint(check_datums([x for sample in self.checked for x in sample], Accepted(vocab_size))))
        if not self.all_rendered:
            checksum = zlib.crc32(self._dataset.checksum.to_bytes(4), checksum)
        return f"{sum(self.sizes)} samples with checksum {checksum:08x}"

    def complete(self, index: int) -> Sample:
        number = self._numbers[index]
        sample = self._dataset[number].sample if self.images else self.checked[index]
        if sample is None:
            raise DatumError(f"{self._dataset.location(number)}: an image has changed since it was checked")
        return sample

    def read(self, calls: Iterable[list[int]]) -> Generator[list[Sample], None, None]:
        shares = map(self._group.share_of, calls)
        if self.all_rendered and not self.images:
            yield from ([self.checked[index] for index in share] for share in shares)
            return
        with contextlib.closing(prefetch_batches(self._render, shares, images=self.images)) as futures:
            yield from map(self._agree, futures)

    def _render(self, index: int) -> tuple[int, RowResult]:
        number = self._numbers[index] if self.all_rendered else index
        sample, notes, _ = self._dataset[number]
        # The notes on small data's usable rows were logged before training.
        return number, RowResult(sample, [] if self.all_rendered and sample else notes)

    def _agree(self, future: Future[list[tuple[int, RowResult]]]) -> list[Sample]:
        """Each process renders only its share, so they tell each other of errors and notes."""
        reports = self._group.gather(functools.partial(_summary, future))
        for number, *fields in sorted(note for _, notes in reports for note in notes):
            place, note = self._dataset.location(number), Note(*fields)
            self.counts.add(place, [note])
            if note.what not in self._announced:
                self._announced.add(note.what)
                cause = f" ({note.cause})" * bool(note.cause)
                logger.warning("%s: %s%s; such rows are counted when the run ends", place, note.what, cause)
        if not any(count for count, _ in reports):  # The engine needs a Datum, and one without weight teaches nothing.
            return self._group.share_of([tuple(map(_weightless, self.checked[0]))])
        return [outcome.sample for _, outcome in future.result() if outcome.sample is not None]


def _summary(future: Future[list[tuple[int, RowResult]]]) -> list[Any]:
    """The number of samples, and the notes."""
    try:
        outcomes = future.result()
    except DatumError as error:  # Mending the row is the obvious remedy, and would cost the run.
        raise DatumError(f"{error}. A run cannot be resumed once its training files have changed") from None
    notes = [[number, *note] for number, outcome in outcomes for note in outcome.notes]
    return [sum(outcome.sample is not None for _, outcome in outcomes), notes]


def _weightless(datum: Datum) -> Datum:
    """Of its last token, which is never a placeholder and so needs no pixels."""
    return Datum.from_tokens(datum.loss_fn_inputs["target_tokens"][-1:].repeat(2), np.zeros(1, np.float32))
