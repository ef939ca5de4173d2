"""A run's folder: its lock, its record, its metrics and its samples."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from jengine.errors import ConfigError
from jengine.io.folders import remove_partial, staging, write_json, write_once
from jengine.io.hub import read_json
from jengine.parallel.group import Group
from jengine.recipes.output import lines

logger = logging.getLogger(__name__)


class RunFolder:
    """Every process sees the folder, and the first writes to it."""

    def __init__(self, path: Path, group: Group) -> None:
        self._group = group
        self.path = path
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.samples = path / "samples.jsonl"
        self.plot = path / "loss.png"
        self.record = path / "run.json"

    def on_first_alone(self) -> "RunFolder":
        """For the first process, where the others may not make the same calls."""
        return RunFolder(self.path, Group((self._group.own,), self._group.own))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process ends, however it ends."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)

        def acquire() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise ConfigError(f"output_dir {self.path} is in use by another run") from None
            except NotImplementedError:
                raise ConfigError(f"output_dir {self.path} is on a file system without file locks") from None

        write_once(self.path, self._group, acquire)
        try:
            yield
        finally:
            lock.release()

    def start(self, record: Mapping[str, Any], done: int) -> None:
        """Write the record, and remove what the steps after `done` left, since they are run again."""

        def tidy() -> None:
            for folder in (self.path, self.model, self.adapter, self.checkpoints):
                remove_partial(folder)
            if not done and not self._has_record():
                self._set_aside_foreign_files()

        def write_record() -> None:
            write_json(scratch / "run.json", record)
            (scratch / "run.json").replace(self.record)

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
        write_once(self.metrics, self._group, lambda: lines.append(self.metrics, [figures]))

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
        for file in (self.record, self.metrics, self.samples, self.plot):
            if file.is_file() and file.stat().st_size:
                logger.warning("%s is not from a run of jengine, and is now %s", file, set_aside(file, "old-").name)


def set_aside(path: Path, prefix: str) -> Path:
    """Rename it to a free name that starts with `prefix`."""
    target = path.with_name(f"{prefix}{path.name}")
    numbers = itertools.count(2)
    while target.exists():
        target = path.with_name(f"{prefix}{path.name}.{next(numbers)}")
    return path.rename(target)
