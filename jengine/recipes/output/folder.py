"""A run's folder: its lock, its record and its metrics."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from jengine.errors import ConfigError
from jengine.io.folders import remove_partial, staging, write_json, write_once
from jengine.parallel.group import Group


class RunFolder:
    """Every process sees the folder, and the first writes to it."""

    def __init__(self, path: Path, group: Group) -> None:
        self._group = group
        self.path = path
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"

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
            with self.metrics.open("a+b") as file:
                file.truncate(sum(len(line) for line, _ in self._lines(done)))

        def write_record() -> None:
            write_json(scratch / "run.json", record)
            (scratch / "run.json").replace(self.path / "run.json")

        write_once(self.path, self._group, tidy)
        with staging(self.path, self._group) as scratch:
            write_once(self.path, self._group, write_record)

    def log(self, figures: Mapping[str, Any]) -> None:
        def append() -> None:
            with self.metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps({name: _finite(value) for name, value in figures.items()}) + "\n")

        write_once(self.metrics, self._group, append)

    def logged(self) -> Iterator[dict[str, Any]]:
        return (figures for _, figures in self._lines(math.inf))

    def _lines(self, last: float) -> Iterator[tuple[bytes, dict[str, Any]]]:
        """The metrics' lines and their figures, up to step `last` or a line that a kill or a full disk cut short."""
        with self.metrics.open("rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
            for line in file:
                if not line.endswith(b"\n") or (figures := json.loads(line))["step"] > last:
                    return
                yield line, figures


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
