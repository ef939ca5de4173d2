"""The samples of a run: those of each step, and the held-out ones."""

import dataclasses
import datetime
import logging
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from jengine.data.batch_sampler import BatchSampler
from jengine.data.chat import Renderer
from jengine.data.dataset import Dataset, Source
from jengine.data.prompt_rows import PromptDataset
from jengine.data.samples import Sample
from jengine.data.skip_counts import SkipCounts
from jengine.data.sources import find_files, is_hub
from jengine.errors import ConfigError
from jengine.io.hub import read_json
from jengine.io.locations import Location
from jengine.io.visibility import refresh
from jengine.parallel.group import Group
from jengine.recipes.config.data import SourceConfig, listed
from jengine.recipes.config.schema import Config
from jengine.recipes.objectives import Samples
from jengine.recipes.rl.prompts import PromptSplit
from jengine.recipes.rl.task import load_environment, row_check
from jengine.recipes.split import Split

logger = logging.getLogger(__name__)
_EVAL_BATCH_SIZE = 256
_MOST_FILES_NAMED = 32
_MIXED = "data.train and data.eval: expected preference pairs in both files or in neither"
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


def first_day(output_dir: Location) -> datetime.date | None:
    """The date that the chat template showed when the run in `output_dir` began. A resumed run keeps it."""
    refresh(output_dir / "run.json")
    try:
        return datetime.date.fromisoformat(read_json(output_dir / "run.json")["identity"][_DATE])
    except (ConfigError, LookupError, TypeError, ValueError):
        return None


class DataLoader:
    """A step's samples depend only on the files, the settings and the step, so there is no position to save."""

    def __init__(self, config: Config, renderer: Renderer, vocab_size: int, group: Group) -> None:
        """This does not communicate. Call it under `group.together`, so that an error reaches every process."""
        data, train = config.data, config.train
        dataset = open_dataset(config, data.train, renderer, vocab_size)
        held_out_rows = None
        if data.eval_share is not None:
            dataset, held_out_rows = dataset.hold_out(data.eval_share)
        sources = listed(data.train)
        self._train = _split("data.train", dataset, group)
        self.held_out = None
        if data.eval is not None or held_out_rows is not None:
            self.held_out = HeldOut(config, renderer, vocab_size, group, held_out_rows)
            if self.held_out.pairs != self._train.pairs:
                raise ConfigError(_MIXED)
        weights = [source.weight for source in sources if source.weight] or None
        self._sampler = BatchSampler(self._train.sizes, train.batch_size, train.seed, weights)
        if weights:
            for source, size, share in zip(sources, self._train.sizes, self._sampler.shares, strict=True):
                logger.info("an epoch draws %d samples from the %d of %s", share, size, source.path)

        self.checked = self._train.checked
        self.all_checked = self._train.all_rendered
        self.pairs = self._train.pairs
        self.rows_checksum = self._train.rows_checksum
        self.shows_images = self._train.shows_images or bool(self.held_out and self.held_out.shows_images)
        self.samples_per_epoch = sum(self._train.sizes)
        self.steps_per_epoch = self._sampler.steps_per_epoch
        self.held_out_samples = self.held_out.samples if self.held_out else 0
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
            self.identity["data.turns"] = data.turns
            self.identity["data.template_args"] = data.model_dump(mode="json")["template_args"]

    def complete(self, index: int) -> Sample:
        """`checked[index]`, with its pixels."""
        return self._train.complete(index)

    def batches(self, first: int, last: int) -> Generator[Samples, None, None]:
        """The samples of each of the steps `first` to `last`, counted from 1. Close it when done.

        All processes must take each batch together, and a broken row raises on all of them.
        """
        return self._train.read(map(self._sampler.batch, range(first, last + 1)))

    def report(self) -> None:
        """Log the rows that were cut or skipped since training began. This does not communicate."""
        self._train.counts.log("in the steps of this launch: ")
        if self.held_out is not None:
            self.held_out.report()


class HeldOut:
    """The files of `data.eval`, and the rows that `data.eval_share` takes from the training data."""

    def __init__(
        self, config: Config, renderer: Renderer, vocab_size: int, group: Group, share: Dataset | None = None
    ) -> None:
        self.group = group
        self._splits: list[Split] = []
        parts: list[tuple[str, Split, range]] = []
        if config.data.eval is not None:
            dataset = open_dataset(config, config.data.eval, renderer, vocab_size)
            self._splits.append(split := _split("data.eval", dataset, group))
            parts += [(name, split, split.indices(rows)) for name, rows in _named_spans(dataset)]
        if share is not None:
            self._splits.append(split := _split("data.eval_share", share, group))
            parts.append(("data.eval_share", split, split.indices(range(len(share)))))
        self.pairs = self._splits[0].pairs
        if any(split.pairs != self.pairs for split in self._splits):
            raise ConfigError(_MIXED)
        self._parts = [(split, indices) for _, split, indices in parts if indices]
        self.names = [name for name, _, indices in parts if indices]
        self.checked = [sample for split in self._splits for sample in split.checked]
        self.rows_checksums = [split.rows_checksum for split in self._splits]
        self.samples = sum(len(indices) for _, indices in self._parts)
        self.shows_images = any(split.shows_images for split in self._splits)
        self._batch_size = config.train.batch_size

    def batches(self, index: int) -> Iterator[Samples]:
        """The samples of each batch of `names[index]`. All processes must take each batch together."""
        if index == 0:  # Every evaluation skips the same rows, so count them once.
            for split in self._splits:
                split.counts = SkipCounts()
        split, indices = self._parts[index]
        # All pixels of a batch are in memory at once, so batches with images are smaller.
        size = self._batch_size if split.has_images else _EVAL_BATCH_SIZE
        yield from split.read(list(indices[start : start + size]) for start in range(0, len(indices), size))

    def report(self) -> None:
        for split in self._splits:
            split.counts.log("in each evaluation: ")


def open_held_out(config: Config, renderer: Renderer, vocab_size: int, group: Group) -> HeldOut:
    """The held-out data alone. The training files are opened only for `data.eval_share`."""
    data, share = config.data, None
    if data.eval_share is not None:
        _, share = open_dataset(config, data.train, renderer, vocab_size).hold_out(data.eval_share)
    return HeldOut(config, renderer, vocab_size, group, share)


def open_dataset(
    config: Config, sources: Path | list[SourceConfig], renderer: Renderer, vocab_size: int | None
) -> Dataset:
    data = config.data
    files = [Source.of(x.path, data.columns if x.columns is None else x.columns) for x in listed(sources)]
    settings = data.sample_settings(vocab_size, config.train.microbatch_tokens)
    if not config.rl.reward:
        return Dataset(files, renderer, dataclasses.replace(settings, labelled=config.loss.name == "kto"))
    tools = getattr(load_environment(config.rl), "tools", None)
    return PromptDataset(files, renderer, settings, config.rl.system_prompt, tools, row_check(config.rl))


def _split(key: str, dataset: Dataset, group: Group) -> Split:
    return (PromptSplit if isinstance(dataset, PromptDataset) else Split)(key, dataset, group)


def _named_spans(dataset: Dataset) -> list[tuple[str, range]]:
    """The rows of each file. If the files are many, of each source, as every name adds to the metrics."""
    if len(dataset.file_names) <= _MOST_FILES_NAMED:
        return list(zip(dataset.file_names, dataset.file_spans, strict=True))
    return [(str(source.path), span) for source, span in zip(dataset.sources, dataset.source_spans, strict=True)]
