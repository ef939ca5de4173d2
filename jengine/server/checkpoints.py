"""Save, find and delete the clients' checkpoints. A kill at any moment leaves each one whole or unlisted."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from jengine.io.folders import files_in, remove_tree, sync
from jengine.server.device import Device
from jengine.server.paths import SAMPLER, TinkerPath
from jengine.server.records import Metadata, Records, Run, Saved
from jengine.server.refusal import Refusal


class Checkpoints:
    def __init__(self, state_dir: Path, records: Records, device: Device) -> None:
        self._state_dir, self._records, self._device = state_dir, records, device
        self._busy: list[TinkerPath] = []  # Once for each save or deletion that runs.
        self._deleting: set[TinkerPath] = set()

    def folder(self, path: TinkerPath) -> Path:
        return path.folder(self._state_dir)

    def find(self, text: str) -> tuple[Saved, Run]:
        saved = self._records.checkpoint(path := TinkerPath.parse(text))
        if saved is None:
            raise Refusal(f"there is no checkpoint {path}; it may have expired, or been deleted", 404)
        run = self._records.run(path.run_id)
        assert run is not None
        return saved, run

    async def save(self, path: TinkerPath, ttl_seconds: int | None, metadata: Metadata, *, overwrite: bool) -> None:
        if path in self._deleting:
            raise Refusal(f"{path} is being deleted; wait for that, or choose another name")
        if not overwrite and (path in self._busy or self._records.checkpoint(path)):
            way_out = "delete it" if path.type == SAMPLER else "pass overwrite=True"
            raise Refusal(f"{path} exists; choose another name, or {way_out}")
        folder = self.folder(path)
        with self._using(path):
            self._records.begin_checkpoint(path)
            await self._device.call("save", model_id=path.run_id, folder=str(folder), weights_only=path.type == SAMPLER)
            size, now = await asyncio.to_thread(_synced_size, folder), time.time()
            self._records.commit_checkpoint(Saved(path, now, size, ttl_seconds and now + ttl_seconds, metadata))

    async def delete(self, path: TinkerPath) -> None:
        if path in self._busy:
            raise Refusal(f"{path} is being saved or deleted", 409)
        with self._using(path):
            self._deleting.add(path)
            try:
                with contextlib.suppress(sqlite3.OperationalError):  # On a full disk, the files must go first.
                    self._records.withdraw_checkpoint(path)
                await asyncio.to_thread(remove_tree, self.folder(path))
                self._records.forget_checkpoint(path)
            finally:
                self._deleting.remove(path)

    async def sweep(self) -> None:
        """Delete what has expired, and what a kill or a failed save left unfinished."""
        for path in self._records.checkpoints_to_remove():
            # It may have been saved again while the ones before it were deleted.
            if path not in self._busy and self._records.checkpoint(path) is None:
                await self.delete(path)

    @contextlib.contextmanager
    def _using(self, path: TinkerPath) -> Iterator[None]:
        self._busy.append(path)
        try:
            yield
        finally:
            self._busy.remove(path)


def _synced_size(folder: Path) -> int:
    """The folders above a checkpoint may be new too, and must outlast a power cut."""
    sync(*folder.parents[:4])
    size = 0
    for name in files_in(folder):
        with contextlib.suppress(FileNotFoundError):  # The next save under this name may have begun.
            size += (folder / name).stat().st_size
    return size
