"""A run's folder: its lock, its record, its metrics and its samples."""

import contextlib
import copy
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jengine.errors import ConfigError
from jengine.io.buckets import BucketPath
from jengine.io.folders import move, remove_partial, staging, write_json, write_once
from jengine.io.hub import read_json
from jengine.io.locations import Location
from jengine.parallel.group import Group
from jengine.recipes.output import lines
from jengine.recipes.output.locks import lock_for
from jengine.recipes.output.working_copy import WorkingCopy

logger = logging.getLogger(__name__)
WANDB_ID = "wandb-id"


class RunFolder:
    """Every process sees the folder, and the first writes to it."""

    def __init__(self, path: Location, group: Group) -> None:
        self._group = group
        self.path = path
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.checkpoints = path / "checkpoints"
        self.lock = lock_for(path)
        self._copy = WorkingCopy(path, self.lock.confirm)
        self.local = self._copy.path  # For the first process's files that grow, and those of libraries.
        self.metrics = self.local / "metrics.jsonl"
        self.samples = self.local / "samples.jsonl"
        self.plot = self.local / "loss.png"
        self.record = path / "run.json"

    def on_first_alone(self) -> "RunFolder":
        """For the first process, where the others may not make the same calls."""
        alone = copy.copy(self)
        alone._group = Group((self._group.own,), self._group.own)  # noqa: SLF001
        return alone

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        def acquire() -> None:
            stack.enter_context(self.lock.held())
            stack.enter_context(self._copy.kept())

        with contextlib.ExitStack() as stack:
            write_once(self.path, self._group, acquire)
            yield

    def start(self, record: Mapping[str, Any], done: int) -> None:
        """Write the record, and remove what the steps after `done` left, since they are run again."""

        def tidy() -> None:
            for folder in (self.path, self.model, self.adapter, self.checkpoints):
                remove_partial(folder)
            if not done and not self._has_record():
                self._set_aside_foreign_files()
            self._copy.fetch(self.metrics.name, self.samples.name, WANDB_ID)

        def write_record() -> None:
            write_json(scratch / "run.json", record)
            move(scratch / "run.json", self.record)

        write_once(self.path, self._group, tidy)
        self.rewind(done or -1)  # A new start also takes the samples of step 0 again.
        with staging(self.path, self._group) as scratch:
            write_once(self.path, self._group, write_record)

    def rewind(self, last: int) -> None:
        """Keep the metrics and the samples of the steps up to `last`."""

        def trim() -> None:
            self.metrics.touch()
            for file in (self.metrics, self.samples):
                lines.keep_up_to(file, last)

        write_once(self.path, self._group, trim)

    def log(self, figures: Mapping[str, Any]) -> None:
        def append() -> None:
            if self.lock.lost:
                self.lock.confirm()  # It raises.
            lines.append(self.metrics, [figures])

        write_once(self.metrics, self._group, append)

    def secure_metrics(self) -> None:
        """On the first process, before a checkpoint counts. The metrics' disk must not cost the checkpoint."""
        with contextlib.suppress(OSError):
            self._copy.secure(self.metrics)

    def log_samples(self, samples: Iterable[Mapping[str, Any]]) -> None:
        write_once(self.samples, self._group, lambda: lines.append(self.samples, samples))

    def logged(self) -> Iterator[dict[str, Any]]:
        return lines.read(self.metrics)

    def _has_record(self) -> bool:
        try:
            return read_json(self.record).keys() >= {"identity", "config"}
        except ConfigError:
            return False

    def _set_aside_foreign_files(self) -> None:
        """No run has been here, so files with a run's names are someone else's."""
        for file in (self.path / own.name for own in (self.record, self.metrics, self.samples, self.plot)):
            if file.is_file() and (file.size() if isinstance(file, BucketPath) else file.stat().st_size):
                logger.warning("%s is not from a run of jengine, and is now %s", file, set_aside(file, "old-").name)


def set_aside(path: Location, prefix: str) -> Location:
    """Rename it to a free name that starts with `prefix`."""
    move(path, target := free_name(path, prefix))
    return target


def free_name(path: Location, prefix: str) -> Location:
    target = path.with_name(f"{prefix}{path.name}")
    numbers = itertools.count(2)
    while target.exists():
        target = path.with_name(f"{prefix}{path.name}.{next(numbers)}")
    return target
