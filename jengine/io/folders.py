"""Write into a folder without harming what it holds if the write fails."""

import contextlib
import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jengine.errors import CheckpointError, unboxed
from jengine.parallel.group import Group, Result

PARTIAL = ".partial-"
_OWN_SCRATCH = re.compile(r"\.partial-(\w{8}|(step|old)-\d+)")  # `mkdtemp` adds eight characters.
_IN_USE: set[Path] = set()  # A save in the background may share its folder with an export.


@contextlib.contextmanager
def staging(folder: Path, group: Group) -> Iterator[Path]:
    """A scratch folder inside `folder`, from which finished files can be renamed into place. All processes see it."""

    def make() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=PARTIAL, dir=folder)).name

    def check_visible() -> None:
        if not scratch.is_dir():
            raise CheckpointError(f"{folder} must be on a file system that every process shares")

    scratch = folder / write_once(folder, group, make)
    _IN_USE.add(scratch.resolve())
    try:
        with writing(folder):
            group.together(check_visible)
            yield scratch
    finally:
        _IN_USE.discard(scratch.resolve())
        if group.first:
            shutil.rmtree(scratch, ignore_errors=True)


def remove_partial(folder: Path) -> None:
    """Delete the scratch folders that killed processes left."""
    for scratch in folder.glob(f"{PARTIAL}*"):
        if _OWN_SCRATCH.fullmatch(scratch.name) and scratch.resolve() not in _IN_USE:
            shutil.rmtree(scratch, ignore_errors=True)


def write_once(folder: Path, group: Group, write: Callable[[], Result]) -> Result:
    """Run `write` on the first process. The others wait for it, and share its result or its failure."""
    return group.on_first(writing(folder)(write))


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot write to {folder}: {error}") from None


def sync(*paths: Path) -> None:
    """Bring files, and folders' lists of names, to the disk, so that they outlast a power cut."""
    for path in paths:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot do it for a folder.
                raise
        finally:
            os.close(handle)


def write_json(path: Path, content: Any) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(json.dumps(content, indent=2, default=unboxed) + "\n")
        file.flush()
        os.fsync(file.fileno())
