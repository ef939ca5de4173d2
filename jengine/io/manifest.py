"""A checkpoint's `jengine.json`, and the checksums by which damage is found before anything is restored.

Format version 1 must open for ever: add keys that a reader may ignore, and change none.
"""

import concurrent.futures
import dataclasses
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jengine.errors import CheckpointError, ConfigError, unboxed
from jengine.io import visibility
from jengine.io.buckets import BucketPath
from jengine.io.folders import is_draft, write_json
from jengine.io.hub import read_json
from jengine.io.locations import Given, Location, location
from jengine.parallel.group import Group

FORMAT_VERSION = 1
MANIFEST = "jengine.json"
ARRAYS = re.compile(r"arrays-[0-9a-f]{32}")
_STEP = re.compile(r"step-([1-9][0-9]*)")
_READERS, _BLOCK_BYTES = 8, 2**20


class DamagedCheckpointError(CheckpointError):
    """The files are not those that were saved."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Location
    manifest: dict[str, Any]

    @classmethod
    def at(cls, folder: Given) -> "Checkpoint":
        folder = location(folder).resolve()
        if not visibility.exists(folder / MANIFEST) or not (folder / MANIFEST).is_file():
            raise DamagedCheckpointError(f"{folder} is not a finished checkpoint: it has no {MANIFEST}")
        try:
            manifest = read_json(folder / MANIFEST)
        except ConfigError as error:
            raise DamagedCheckpointError(f"damaged checkpoint: {error}") from None
        if isinstance(version := manifest.get("format_version"), int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder}: expected format version {FORMAT_VERSION}, got {version}; a newer jengine wrote it"
            )
        if manifest.pop("checksum", None) != _checksum(manifest) or not _stays_inside(manifest):
            raise DamagedCheckpointError(f"damaged checkpoint: {folder / MANIFEST} is not as it was saved")
        return cls(folder, manifest)

    @classmethod
    def find(cls, folder: Given) -> "Checkpoint":
        """The checkpoint in `folder`, or the newest of the run in it."""
        folder = _followed(location(folder))
        visibility.refresh(folder / "checkpoints" / MANIFEST)
        steps = {} if (folder / MANIFEST).exists() else saved_steps(folder) or saved_steps(folder / "checkpoints")
        return cls.at(steps[max(steps)] if steps else folder)

    @property
    def contents(self) -> dict[str, dict[str, str]]:
        return self.manifest["contents"]

    def path(self, item: str) -> Location:
        return self.folder / self.manifest["arrays"] / item

    def verify(self, group: Group, items: Iterable[str] | None = None) -> None:
        """Read every file, or those of some items. The processes share the work."""
        saved = self.manifest["files"]
        starts = ("",) if items is None else tuple(f"{item}/" for item in items)
        for name, found in describe_files(self.path(""), [x for x in saved if x.startswith(starts)], group).items():
            if found != saved[name]:
                raise DamagedCheckpointError(
                    f"damaged checkpoint: {self.path(name)}: expected {saved[name]}, got {found}"
                )


def link_best(folder: Location, step: int | None) -> None:
    """Point a run's `best` at a step, or remove it. In a bucket it is an object that holds the step's name."""
    link = folder / "best"
    if isinstance(link, BucketPath):
        if step is not None:
            link.write_bytes(f"step-{step}\n".encode())
        elif _followed(link) != link:
            link.unlink()
        return
    if link.is_symlink():
        link.unlink()
    if step is not None:
        link.symlink_to(f"step-{step}")


def _followed(folder: Location) -> Location:
    if isinstance(folder, BucketPath) and folder.name == "best" and 0 < (folder.size() or 0) < 32:
        target = folder.read_bytes().decode(errors="replace").strip()
        return folder.with_name(target) if _STEP.fullmatch(target) else folder
    return folder


def saved_steps(folder: Location) -> dict[int, Location]:
    """A run's checkpoints, oldest first."""
    found = {int(match[1]): path for path in folder.glob("step-*") if (match := _STEP.fullmatch(path.name))}
    return {step: found[step] for step in sorted(found) if not is_draft(found[step])}


def write_manifest(path: Location, manifest: Mapping[str, Any]) -> None:
    manifest = json.loads(json.dumps({"format_version": FORMAT_VERSION, **manifest}, default=unboxed))
    write_json(path, manifest | {"checksum": _checksum(manifest)})


def describe_files(folder: Location, names: list[str], group: Group) -> dict[str, str]:
    """Each file's size and CRC-32, or why it cannot be read. Orbax keeps no checksum of an array's bytes."""

    def describe(name: str) -> str:
        size = total = 0
        try:
            with (folder / name).open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    size, total = size + len(block), zlib.crc32(block, total)
        except OSError as error:
            return f"the error {error.strerror!r}"
        return f"{size} bytes, crc32 {total:08x}"

    def described(names: list[str]) -> dict[str, str]:
        def own_share() -> dict[str, str]:
            with concurrent.futures.ThreadPoolExecutor(_READERS) as pool:
                return dict(zip(own, pool.map(describe, own), strict=True))

        own = group.share_of(names)
        return {name: found for share in group.gather(own_share) for name, found in share.items()}

    found = described(names)
    if missed := [name for name in names if not found[name][0].isdigit()]:  # A host may only not see them yet.
        visibility.refresh(folder / missed[0])
        visibility.catch_up(folder, group, lambda: missed)
        found |= described(missed)
    return found


def _checksum(manifest: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(',', ':')).encode()):08x}"


def _stays_inside(manifest: Mapping[str, Any]) -> bool:
    files = manifest.get("files")
    inside = isinstance(files, dict) and not any(Path(x).is_absolute() or ".." in Path(x).parts for x in files)
    return inside and bool(ARRAYS.fullmatch(str(manifest.get("arrays"))))
