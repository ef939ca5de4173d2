"""Keep a second run out of a run's folder."""

import contextlib
import json
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import tensorstore

from jengine.errors import CheckpointError, ConfigError
from jengine.io.buckets import BucketPath
from jengine.io.locations import Location

logger = logging.getLogger(__name__)
_LOCK = ".lock"
RENEW_SECONDS, LEASE_SECONDS = 5.0, 30.0
_ANSWER_SECONDS = 60


def lock_for(folder: Location) -> "FolderLock | Lease":
    return FolderLock(folder) if isinstance(folder, Path) else Lease(folder)


@contextlib.contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """In a thread, for as long as the block runs. An action that fails is tried again the next time."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            with contextlib.suppress(CheckpointError, OSError):
                action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class FolderLock:
    """The system drops it when its process ends, however it ends."""

    lost = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._folder / _LOCK, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise _in_use(self._folder) from None
        except NotImplementedError:
            raise ConfigError(f"output_dir {self._folder} is on a file system without file locks") from None
        try:
            yield
        finally:
            lock.release()

    def confirm(self) -> None:
        """Nobody can take it away."""


class Lease:
    """An object that its owner keeps rewriting. One that stays the same for `LEASE_SECONDS` is a killed run's.

    Each write is on condition that the object is still the one that was read. No two hosts' clocks are compared.
    """

    def __init__(self, folder: BucketPath) -> None:
        self._folder = folder
        self._owner = uuid.uuid4().hex
        self._turn = threading.Lock()
        self.lost = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._folder.check_bucket()  # This client tells of a wrong name, key or address sooner, and more clearly.
        self._store = self._answer(tensorstore.KvStore.open(self._folder.kvstore()))
        found = self._read()
        if found.state == "value":
            logger.info(
                "%s is locked; waiting up to %g s for a sign of the run that holds it", self._folder, LEASE_SECONDS
            )
            first, deadline = found.value, time.monotonic() + LEASE_SECONDS
            while found.state == "value" and time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 5)
                if (found := self._read()).state == "value" and found.value != first:
                    raise _in_use(self._folder)
        if not self._write(found):
            raise _in_use(self._folder)
        try:
            with repeating(self.confirm, RENEW_SECONDS), self._folder.guarded(self._check):
                yield
        finally:
            with contextlib.suppress(CheckpointError):  # It then runs out.
                if self._is_own(self._read()):
                    (self._folder / _LOCK).unlink()

    def confirm(self) -> None:
        """Renew it. A run that was paused or cut off for too long may find that another has taken over."""
        with self._turn:
            self.lost = self.lost or not (self._is_own(found := self._read()) and self._write(found))
        if self.lost:
            raise CheckpointError(
                f"another run has taken over output_dir {self._folder}, or its {_LOCK} was deleted, "
                "so this one writes no more"
            )

    def _check(self) -> None:
        """It only reads while all is well, since a store may limit the writes to one object."""
        if self.lost or not self._is_own(self._read()):
            self.confirm()

    def _read(self) -> Any:
        return self._answer(self._store.read(_LOCK))

    def _write(self, found: Any) -> bool:
        content = json.dumps({"owner": self._owner, "time": time.time()})
        stamp = self._answer(self._store.write(_LOCK, content, if_equal=found.stamp.generation))
        # A write whose answer was lost is sent again, and then fails its own condition.
        return bool(stamp.generation) or self._is_own(self._read())

    def _is_own(self, found: Any) -> bool:
        return self._owner.encode() in found.value

    def _answer(self, future: Any) -> Any:
        try:
            return future.result(timeout=_ANSWER_SECONDS)
        except (ValueError, TimeoutError) as error:
            future.cancel()
            raise CheckpointError(f"cannot write to {self._folder}: {str(error) or 'no answer':.300}") from None


def _in_use(folder: Location) -> ConfigError:
    return ConfigError(f"output_dir {folder} is in use by another run")
