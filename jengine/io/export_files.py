"""Put an export in place of an earlier one. Its weight files list what it wrote, and nothing else is deleted."""

import contextlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path

from jengine.errors import ConfigError
from jengine.io.folders import sync
from jengine.io.hub import WEIGHT_FILES, read_json
from jengine.io.stored import TensorFile

logger = logging.getLogger(__name__)
_WRITTEN = "jengine_files"


def file_notes(scratch: Path, weight_files: Iterable[str]) -> dict[str, str]:
    """For the headers of the weight files, which are written last."""
    return {_WRITTEN: json.dumps(sorted({*_files(scratch), *weight_files}))}


def move_into_place(scratch: Path, folder: Path, shadowing: Iterable[str]) -> None:
    """Files that fit the `shadowing` patterns would be read in place of the new ones, so they cannot stay."""
    written, earlier = _files(scratch), _written_earlier(folder)
    sync(*(scratch / name for name in written))
    for name in written:
        (folder / name).parent.mkdir(exist_ok=True)
        (scratch / name).replace(folder / name)
    for file in sorted({file for pattern in shadowing for file in folder.glob(pattern)}):
        if (name := file.relative_to(folder).as_posix()) in written:
            continue
        if name in earlier:
            file.unlink()
            continue
        aside = file
        while aside.exists():
            aside = aside.with_name(f"{aside.name}.old")
        file.rename(aside)
        logger.warning("%s would be read as a part of the export, so it is now %s", file, aside.name)


def _files(folder: Path) -> set[str]:
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def _written_earlier(folder: Path) -> set[str]:
    names: set[str] = set()
    for path in folder.glob("*.safetensors"):
        with contextlib.suppress(ConfigError, ValueError, TypeError):
            file = TensorFile(path)
            with file.open() as content:
                listed = json.loads((content.metadata() or {}).get(_WRITTEN, "[]"))
            names.update(listed if path.name in listed else ())  # A copy under another name is the user's.
    # An export without the list is known by its config, since transformers writes only one of these keys.
    with contextlib.suppress(ConfigError):
        if not names and read_json(folder / "config.json").keys() >= {"dtype", "torch_dtype"}:
            names.update(file.name for pattern in WEIGHT_FILES for file in folder.glob(pattern))
    return names
