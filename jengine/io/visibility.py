"""See what another host has just written. NFS remembers for up to a minute that a name was missing."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from jengine.errors import CheckpointError
from jengine.io.locations import Location
from jengine.parallel.group import Group

PATIENCE_SECONDS = 90  # NFS trusts what it knows of a folder for `acdirmax`, which is 60 by default.
_PAUSE_SECONDS = 0.5


def refresh(path: Location) -> None:
    """Opening a folder makes NFS ask the server, and forget its names if it has changed."""
    if isinstance(path, Path):
        for folder in reversed(path.absolute().parents):
            with contextlib.suppress(OSError):
                os.listdir(folder)


def exists(path: Location) -> bool:
    """A miss is checked with the server."""
    if path.exists():
        return True
    refresh(path)
    return path.exists()


def wait_for(paths: Iterable[Location], folder: Location) -> None:
    """They are in `folder`, and another process has seen them."""
    # A bucket shows an object to all at once.
    deadline = time.monotonic() + (PATIENCE_SECONDS if isinstance(folder, Path) else 0)
    for path in paths:
        while not exists(path):
            if time.monotonic() >= deadline:
                raise CheckpointError(
                    f"{folder} must be on a file system that every process shares, and this one does not see {path}"
                )
            time.sleep(_PAUSE_SECONDS)


def catch_up(folder: Location, group: Group, names: Callable[[], Iterable[str]]) -> None:
    """Returns once all see those of the `names` that the first process sees. Only the first calls `names`."""

    def look() -> None:
        if seen and not group.first:
            refresh(folder / seen[0])  # A name that is known may lead to a file that has been replaced.
            wait_for([folder / name for name in seen], folder)

    if not group.alone:
        seen = group.on_first(lambda: [name for name in names() if exists(folder / name)])
        group.together(look)
