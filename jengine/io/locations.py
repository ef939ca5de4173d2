"""From what a user typed to a local path or a place in a bucket."""

import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from jengine.errors import ConfigError
from jengine.io.buckets import LIBRARIES, BucketPath, has_wildcard

Location = Path | BucketPath
Given = str | os.PathLike[str] | BucketPath
# With one slash too, since that is what `Path` makes of two.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def is_url(given: Any) -> bool:
    return bool(_SCHEME.match(_text(given)))


def local_path(given: Given) -> Path:
    """For what cannot be in a bucket."""
    if is_url(given):
        raise ConfigError(f"{_text(given)!r}: expected a local path, and not a URL")
    path = Path(os.path.expanduser(_text(given)))
    # `Path` drops a leading "./", and then a folder such as "exp:" would read as a scheme.
    return path.absolute() if is_url(path / "file") else path


def location(given: Given) -> Location:
    """It opens no connection."""
    text = _text(given)
    if not (match := _SCHEME.match(text)):
        return local_path(text)
    scheme = match[1]
    if scheme not in LIBRARIES:
        raise ConfigError(f"{text!r}: {scheme}:// is not supported; expected a local path, gs:// or s3://")
    if not text.startswith(f"{scheme}://"):
        raise ConfigError(f"{text!r}: expected {scheme}://BUCKET/FOLDER, as text; a pathlib.Path drops a slash")
    bucket, *parts = text.removeprefix(f"{scheme}://").rstrip("/").split("/")
    if not re.fullmatch(r"\w[\w.-]*", bucket, re.ASCII) or {"", ".", ".."} & set(parts):
        raise ConfigError(f"{text!r}: expected {scheme}://BUCKET/FOLDER, without empty parts or dots for parts")
    if has_wildcard(text) or "#" in text or not text.isprintable():
        raise ConfigError(f"{text!r}: a path in a bucket cannot have *, ?, [, # or a control character")
    if importlib.util.find_spec(LIBRARIES[scheme]) is None:
        raise ConfigError(f"{scheme}:// needs jengine's {scheme} extra, or pip install {LIBRARIES[scheme]}")
    return BucketPath(text.rstrip("/"))


def _text(given: Any) -> str:
    return str(given) if isinstance(given, BucketPath) else os.fspath(given)
