"""A checkpoint's `jengine.json`, and the checksums by which damage is found before anything is restored.

Format version 1 must open for ever: add keys that a reader may ignore, and change none.
"""

import concurrent.futures
import dataclasses
import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jengine.errors import CheckpointError, ConfigError, unboxed
from jengine.io.folders import write_json
from jengine.io.hub import read_json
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
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> "Checkpoint":
        folder = Path(os.path.expanduser(folder)).resolve()
        if not (folder / MANIFEST).is_file():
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
    def find(cls, folder: str | os.PathLike[str]) -> "Checkpoint":
        """The checkpoint in `folder`, or the newest of the run in it."""
        folder = Path(os.path.expanduser(folder))
        steps = {} if (folder / MANIFEST).exists() else saved_steps(folder) or saved_steps(folder / "checkpoints")
        return cls.at(steps[max(steps)] if steps else folder)

    @property
    def contents(self) -> dict[str, dict[str, str]]:
        return self.manifest["contents"]

    def path(self, item: str) -> Path:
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


def saved_steps(folder: Path) -> dict[int, Path]:
    """A run's checkpoints, oldest first."""
    found = {int(match[1]): path for path in folder.glob("step-*") if (match := _STEP.fullmatch(path.name))}
    return dict(sorted(found.items()))


def write_manifest(path: Path, manifest: Mapping[str, Any]) -> None:
    manifest = json.loads(json.dumps({"format_version": FORMAT_VERSION, **manifest}, default=unboxed))
    write_json(path, manifest | {"checksum": _checksum(manifest)})


def describe_files(folder: Path, names: list[str], group: Group) -> dict[str, str]:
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

    def own_share() -> dict[str, str]:
        with concurrent.futures.ThreadPoolExecutor(_READERS) as pool:
            return dict(zip(own, pool.map(describe, own), strict=True))

    own = group.share_of(names)
    return {name: found for share in group.gather(own_share) for name, found in share.items()}


def _checksum(manifest: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(',', ':')).encode()):08x}"


def _stays_inside(manifest: Mapping[str, Any]) -> bool:
    files = manifest.get("files")
    inside = isinstance(files, dict) and not any(Path(x).is_absolute() or ".." in Path(x).parts for x in files)
    return inside and bool(ARRAYS.fullmatch(str(manifest.get("arrays"))))
