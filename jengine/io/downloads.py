"""Local copies of a bucket's files, for the libraries that read only local ones."""

import fnmatch
import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

import filelock

from jengine.errors import ConfigError
from jengine.installation import cache_folder
from jengine.io.locations import Location


def local_copy(folder: Location, patterns: Sequence[str]) -> Path:
    """A folder in the user's cache with the files that match. It is another one once the bucket's files change."""
    if isinstance(folder, Path):
        return folder
    files = {name: tag for name, tag in folder.files().items() if not name.startswith(".")}
    if not files:
        raise ConfigError(f"{folder}: no such folder")
    if (cache := cache_folder("buckets")) is None:
        raise ConfigError(f"{folder} is read through the cache, which cannot be written; set XDG_CACHE_HOME")
    home = cache / _digest(folder.url)
    copy = home / _digest(sorted(files.items()))
    wanted = [name for name in files if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
    try:
        copy.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home.with_suffix(".lock")):  # The processes of a host download once.
            for outdated in set(home.iterdir()) - {copy}:
                shutil.rmtree(outdated, ignore_errors=True)
            for name in wanted:
                if ".." not in name.split("/") and not (copy / name).exists():
                    (copy / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).download(copy / ".partial")
                    (copy / ".partial").replace(copy / name)
    except OSError as error:
        raise ConfigError(f"{folder} cannot be copied to {cache}: {error}") from None
    return copy


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
