"""Put an export in place of an earlier one. Its weight files list what it wrote, and nothing else is deleted."""

import contextlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path

from jengine.errors import ConfigError
from jengine.io.buckets import BucketPath
from jengine.io.folders import files_in, move, sync
from jengine.io.hub import WEIGHT_FILES, read_json
from jengine.io.locations import Location

logger = logging.getLogger(__name__)
_WRITTEN = "jengine_files"
_LONGEST_HEADER = 10**8  # As safetensors has it.


def file_notes(scratch: Path, weight_files: Iterable[str]) -> dict[str, str]:
    """For the headers of the weight files, which are written last."""
    return {_WRITTEN: json.dumps(sorted({*files_in(scratch), *weight_files}))}


def move_into_place(scratch: Location, folder: Location, config: str, shadowing: Iterable[str]) -> None:
    """Files that fit the `shadowing` patterns would be read in place of the new ones, so they cannot stay.

    Nothing opens a folder without its `config`, so that file comes last.
    """
    written, earlier = files_in(scratch), _written_earlier(folder)
    sync(*(scratch / name for name in written))
    if isinstance(folder, BucketPath):
        # Moving is copying there, and takes long. A kill must not leave a mix of two exports that opens.
        (folder / config).unlink()
    for name in written:
        if name != config:
            (folder / name).parent.mkdir(exist_ok=True)
            move(scratch / name, folder / name)
    for file in sorted({file for pattern in shadowing for file in folder.glob(pattern)}, key=str):
        if (name := str(file).removeprefix(f"{folder}/")) in written:
            continue
        if name in earlier:
            file.unlink()
            continue
        aside = file
        while aside.exists():
            aside = aside.with_name(f"{aside.name}.old")
        move(file, aside)
        logger.warning("%s would be read as a part of the export, so it is now %s", file, aside.name)
    move(scratch / config, folder / config)


def _written_earlier(folder: Location) -> set[str]:
    names: set[str] = set()
    for path in folder.glob("*.safetensors"):
        with contextlib.suppress(OSError, LookupError, RecursionError, TypeError, ValueError):
            with path.open("rb") as file:
                header = file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER))
            listed = json.loads(json.loads(header)["__metadata__"][_WRITTEN])
            names.update(listed if path.name in listed else ())  # A copy under another name is the user's.
    # An export without the list is known by its config, since transformers writes only one of these keys.
    with contextlib.suppress(ConfigError):
        if not names and read_json(folder / "config.json").keys() >= {"dtype", "torch_dtype"}:
            names.update(file.name for pattern in WEIGHT_FILES for file in folder.glob(pattern))
    return names
