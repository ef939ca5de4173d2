"""Write into a folder, local or in a bucket, without harming what it holds if the write fails."""

import contextlib
import errno
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jengine.errors import CheckpointError, unboxed
from jengine.io import visibility
from jengine.io.buckets import BucketPath
from jengine.io.locations import Location
from jengine.parallel.group import Group, Result

PARTIAL = ".partial-"
_OWN_SCRATCH = re.compile(r"\.partial-(\w{8}|(step|old)-\d+)")  # `mkdtemp` adds eight characters.
_IN_USE: set[Location] = set()  # A save in the background may share its folder with an export.
_PLACEHOLDER = ".folder"  # A bucket has no empty folders.


@contextlib.contextmanager
def staging(folder: Location, group: Group) -> Iterator[Location]:
    """A scratch folder inside `folder`, from which finished files can be moved into place. All processes see it."""

    def make() -> str:
        if isinstance(folder, BucketPath):
            make_folder(folder / (name := f"{PARTIAL}{uuid.uuid4().hex[:8]}"))
            return name
        folder.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=PARTIAL, dir=folder)).name

    scratch = folder / write_once(folder, group, make)
    _IN_USE.add(scratch.resolve())
    try:
        with writing(folder):
            group.together(lambda: visibility.wait_for([scratch], folder))
            yield scratch
    finally:
        _IN_USE.discard(scratch.resolve())
        if group.first:
            remove_tree(scratch)


def make_folder(folder: Location) -> None:
    """So that others can see it."""
    if isinstance(folder, BucketPath):
        (folder / _PLACEHOLDER).write_bytes(b"")
    else:
        folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def local_side(folder: Location) -> Iterator[Path]:
    """Where to write files for `folder`: itself, or a temporary folder from which to `hand_over` to a bucket."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="jengine-") as local:
        yield Path(local)


def hand_over(local: Path, folder: Location, *names: str) -> None:
    """Move these files, or all, from the `local_side` of `folder`."""
    if isinstance(folder, BucketPath):
        for name in names or files_in(local):
            (folder / name).upload(local / name)
            (local / name).unlink()


def draft(final: Location) -> Location:
    """Where to write a step's folder, which does not count until `publish`.

    A bucket cannot rename. There the folder is written in its place, and a marker beside it says that it is partial.
    """
    if isinstance(final, Path):
        return _partial(final)
    _partial(final).write_bytes(b"")
    return final


def publish(final: Location) -> None:
    if isinstance(final, Path):
        move(_partial(final), final)
        sync(final.parent, final.parent.parent)
    else:
        _partial(final).unlink()


def withdraw(final: Location) -> None:
    """At one stroke, leave a step's folder to `remove_partial`."""
    if isinstance(final, Path):
        final.rename(final.with_name(PARTIAL + final.name.replace("step", "old")))
    else:
        draft(final)


def is_draft(final: Location) -> bool:
    return isinstance(final, BucketPath) and _partial(final).is_file()


def _partial(final: Location) -> Location:
    return final.with_name(PARTIAL + final.name)


def remove_partial(folder: Location) -> None:
    """Delete the scratch folders that killed processes left."""
    for scratch in folder.glob(f"{PARTIAL}*"):
        if not _OWN_SCRATCH.fullmatch(scratch.name) or scratch.resolve() in _IN_USE:
            continue
        if isinstance(scratch, BucketPath) and scratch.name.startswith(f"{PARTIAL}step-") and scratch.is_file():
            with contextlib.suppress(CheckpointError):  # The marker must outlast its folder.
                scratch.with_name(scratch.name.removeprefix(PARTIAL)).remove_tree()
                scratch.unlink()
        else:
            remove_tree(scratch)


def remove_tree(folder: Location) -> None:
    """As far as it can be. A later run or save removes the rest."""
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        with contextlib.suppress(CheckpointError):
            folder.remove_tree()


def move(source: Location, target: Location) -> None:
    """A file replaces its target at one stroke. Both are on one file system, or in one bucket."""
    if isinstance(source, BucketPath):
        assert isinstance(target, BucketPath)
        source.move(target)
    else:
        assert isinstance(target, Path)
        source.replace(target)


def files_in(folder: Location) -> list[str]:
    """At any depth, by their relative names."""
    if isinstance(folder, BucketPath):
        return sorted(name for name in folder.files() if (folder / name).name != _PLACEHOLDER)
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def write_once(folder: Location, group: Group, write: Callable[[], Result]) -> Result:
    """Run `write` on the first process. The others wait for it, and share its result or its failure."""
    return group.on_first(writing(folder)(write))


@contextlib.contextmanager
def writing(folder: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot write to {folder}: {error}") from None


def sync(*paths: Location) -> None:
    """Bring files, and folders' lists of names, to the disk, so that they outlast a power cut."""
    for path in paths:
        if isinstance(path, BucketPath):  # An object is safe once it is written.
            continue
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot do it for a folder.
                raise
        finally:
            os.close(handle)


def write_json(path: Location, content: Any) -> None:
    path.write_bytes(json.dumps(content, indent=2, default=unboxed).encode() + b"\n")
    sync(path)
