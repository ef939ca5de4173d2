"""The samples of a run: those of each step, and the held-out ones."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from jengine.batching.samples import Accepted, check_datums, fingerprint
from jengine.data.chat import Renderer
from jengine.data.dataset import Sample, load_samples
from jengine.data.order import batch_indices, steps_per_epoch
from jengine.errors import ConfigError, DatumError
from jengine.parallel.group import Group
from jengine.recipes.config import Config

_EVAL_CALL_SAMPLES = 256


def check_files(config: Config) -> None:
    """A quick look, to make before a model's download."""
    for path in filter(None, (config.data.train, config.data.eval)):
        if not path.is_file():
            raise ConfigError(f"{path}: no such file")


class Feed:
    """A step's samples depend only on the files, the settings and the step, so the step is the data's position."""

    def __init__(self, config: Config, renderer: Renderer, vocab_size: int, group: Group) -> None:
        """Talks to no other process, so build it under `group.together`."""
        self._config, self._group = config, group
        # The samples that were rendered before training: all of a small file's.
        self.checked = _read(config.data.train, config, vocab_size, renderer)
        self._held_out = [] if config.data.eval is None else _read(config.data.eval, config, vocab_size, renderer)
        if self._held_out and len(self._held_out[0]) != len(self.checked[0]):
            raise ConfigError("data.train and data.eval: expected preference pairs in both files or in neither")
        self.samples_per_epoch, self.pairs = len(self.checked), len(self.checked[0]) == 2
        self.steps_per_epoch = steps_per_epoch(self.samples_per_epoch, config.train.batch_size)
        checksum = fingerprint(check_datums([x for sample in self.checked for x in sample], Accepted(vocab_size)))
        # JSON values on which a resumed run must agree.
        self.identity: dict[str, Any] = {
            "the tokens and weights of data.train": f"{self.samples_per_epoch} samples with checksum {checksum:08x}",
            "train.batch_size": config.train.batch_size,
            "train.seed": config.train.seed,
        }

    def batches(self, first: int, last: int) -> Generator[list[Sample], None, None]:
        """This process's samples for each of the steps `first` to `last`, counted from 1. Close it when done.

        All processes take each batch together, and a broken row raises on all of them.
        """
        train = self._config.train
        for step in range(first, last + 1):
            indices = batch_indices(step, self.samples_per_epoch, train.batch_size, train.seed)
            yield [self.checked[index] for index in self._group.share_of(indices)]

    def held_out(self) -> Iterator[list[Sample]]:
        """This process's samples for each call of an evaluation: no call without `data.eval`. Taken together."""
        for at in range(0, len(self._held_out), _EVAL_CALL_SAMPLES):
            yield self._group.share_of(self._held_out[at : at + _EVAL_CALL_SAMPLES])

    def report(self) -> None:
        """Log the rows that were cut or skipped and not yet reported. Talks to no other process."""


def _read(path: Path, config: Config, vocab_size: int, renderer: Renderer) -> list[Sample]:
    data, budget = config.data, config.train.microbatch_tokens
    samples = load_samples(path, renderer, max_length=data.max_length, weighting=data.weighting, vocab_size=vocab_size)
    for line, sample in samples.items():
        if budget is not None and (length := max(len(datum.model_inputs["input_ids"]) for datum in sample)) > budget:
            raise DatumError(
                f"{path}, line {line}: expected at most train.microbatch_tokens={budget} tokens, got {length}; "
                "raise it, or lower data.max_length"
            )
    return list(samples.values())
