"""Paths in S3 and Google Cloud Storage, through fsspec.

A bucket holds whole objects. It has no folder, rename, link, lock or append.
"""

import contextlib
import dataclasses
import errno
import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from jengine.errors import CheckpointError, ConfigError, JengineError

LIBRARIES = {"s3": "s3fs", "gs": "gcsfs"}
_NO_BUCKET = "bucket does not exist"  # Only the message tells it from a missing object.
_GUARDS: dict[str, Callable[[], None]] = {}  # By folder. See `BucketPath.guarded`.


@dataclasses.dataclass(frozen=True, order=True)
class BucketPath:
    """What jengine uses of `Path`. It is no `os.PathLike`, so it cannot become a local folder by mistake.

    A missing object is a FileNotFoundError. Any other failure is a CheckpointError, so that an outage is never taken
    for a missing or damaged file.
    """

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(f"{self.url}/{name}") if name else self

    @property
    def scheme(self) -> str:
        return self.url.partition("://")[0]

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.url.rpartition("/")[0]) if "/" in self._key else self

    def with_name(self, name: str) -> "BucketPath":
        return self.parent / name

    def resolve(self) -> "BucketPath":
        return self

    def is_symlink(self) -> bool:
        return False

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder exists as soon as an object lies in it."""

    def check_bucket(self) -> None:
        """It lists only this folder, since the keys may allow no more."""
        try:
            with self._asking() as store:
                store.ls(self._key)
        except FileNotFoundError as error:
            if _NO_BUCKET in str(error):
                raise CheckpointError(f"{self}: the {_NO_BUCKET}; check its name, or create it") from None

    def size(self) -> int | None:
        """None unless it is an object."""
        with contextlib.suppress(FileNotFoundError), self._asking() as store:
            info = store.info(self._key)
            return info["size"] if info["type"] == "file" else None
        return None

    def is_file(self) -> bool:
        return self.size() is not None

    def exists(self) -> bool:
        # Some stores go on listing a folder that has been emptied.
        return self.is_file() or bool(self.files())

    def files(self) -> dict[str, str]:
        """The objects below it, by their relative names, each with a tag that changes with its content."""
        with contextlib.suppress(FileNotFoundError), self._asking() as store:
            return {
                key.removeprefix(f"{self._key}/"): f"{info['size']} {info.get('ETag') or info.get('generation')}"
                for key, info in store.find(self._key, detail=True).items()
                if key.startswith(f"{self._key}/") and not key.endswith("/") and info["type"] == "file"
            }
        return {}

    def glob(self, pattern: str) -> list["BucketPath"]:
        """Only the pattern's last part may have wildcards."""
        inner, _, pattern = pattern.rpartition("/")
        folder, listed = self / inner, []
        with contextlib.suppress(FileNotFoundError), self._asking() as store:
            listed = store.ls(folder._key, detail=True)  # noqa: SLF001
        types = {BucketPath(f"{self.scheme}://{info['name'].rstrip('/')}"): info["type"] for info in listed}
        found = [path for path in sorted(types) if path != folder and fnmatch.fnmatchcase(path.name, pattern)]
        return [path for path in found if types[path] == "file" or path.files()]

    @contextlib.contextmanager
    def open(self, mode: str) -> Iterator[IO[bytes]]:
        assert mode == "rb", "a stream that is closed by an error would leave half an object"
        with self._asking() as store, store.open(self._key, mode) as file:
            yield file

    def read_bytes(self) -> bytes:
        with self._asking() as store:
            return store.cat_file(self._key)

    def write_bytes(self, content: bytes) -> None:
        """All or nothing."""
        self._check_guards()
        with self._asking() as store:
            store.pipe_file(self._key, content)

    def upload(self, file: Path) -> None:
        self._check_guards()
        with self._asking() as store:
            store.put_file(str(file), self._key)

    def download(self, file: Path) -> None:
        with self._asking() as store:
            store.get_file(self._key, str(file))

    def unlink(self, missing_ok: bool = True) -> None:
        self._check_guards()
        with contextlib.suppress(FileNotFoundError), self._asking() as store:
            store.rm_file(self._key)

    def remove_tree(self) -> None:
        keys = [f"{self._key}/{name}" for name in self.files()]
        self._check_guards()
        with contextlib.suppress(FileNotFoundError), self._asking() as store:
            if plain := [key for key in keys if not has_wildcard(key)]:
                store.rm(plain)  # Many in one request, but it expands wildcards.
            for key in filter(has_wildcard, keys):
                store.rm_file(key)

    def move(self, target: "BucketPath") -> None:
        """The store copies every object, and only then are they deleted."""
        names = [""] if self.is_file() else list(self.files())
        target._check_guards()  # noqa: SLF001
        with self._asking() as store:
            if not names:
                raise FileNotFoundError
            for name in names:
                store.cp_file((self / name).url, (target / name).url)
        if names == [""]:
            self.unlink()
        else:
            self.remove_tree()

    @contextlib.contextmanager
    def guarded(self, check: Callable[[], None]) -> Iterator[None]:
        """Within the block, this process calls `check` before it replaces or deletes anything in this folder."""
        _GUARDS[self.url] = check
        try:
            yield
        finally:
            del _GUARDS[self.url]

    def _check_guards(self) -> None:
        for folder, check in list(_GUARDS.items()):
            if self.url.startswith(f"{folder}/"):
                check()

    def kvstore(self) -> dict[str, Any]:
        """TensorStore's spec for this folder. It reads none of the AWS client's settings for another server."""
        bucket, _, path = self._key.partition("/")
        spec: dict[str, Any] = {
            "driver": "gcs" if self.scheme == "gs" else "s3",
            "bucket": bucket,
            "path": path and f"{path}/",
        }
        if self.scheme == "s3":
            with self._asking() as store:
                client = store.s3.meta
            if not re.fullmatch(r"https://s3[\w.-]*\.amazonaws\.com", client.endpoint_url):
                region = "us-east-1" if client.region_name in (None, "aws-global") else client.region_name
                spec |= {"endpoint": client.endpoint_url.rstrip("/"), "aws_region": region}
                # Otherwise it asks first with an empty If-Match, which some servers refuse, and it asks for ever.
                spec["use_conditional_write"] = True
            if os.environ.get("AWS_ACCESS_KEY_ID"):  # Its default also takes these, but logs errors for ~/.aws.
                spec["aws_credentials"] = {"type": "environment"}
        return spec

    @property
    def _key(self) -> str:
        return self.url.partition("://")[2]

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Any]:
        try:
            yield _file_system(self.scheme)
        except FileNotFoundError as error:
            reason = str(error) if _NO_BUCKET in str(error) else os.strerror(errno.ENOENT)
            raise FileNotFoundError(errno.ENOENT, reason, self.url) from None
        except JengineError:
            raise
        except Exception as error:  # Each client raises errors of its own.
            raise CheckpointError(f"{self}: {type(error).__name__}: {error!s:.300}") from None


def has_wildcard(text: str) -> bool:
    return any(character in text for character in "*?[")


@functools.cache
def _file_system(scheme: str) -> Any:
    """The very client that Orbax uses."""
    os.environ.setdefault("EPATH_USE_TF", "false")  # Or Orbax would use TensorFlow's, where that is installed.
    from etils.epath import backend

    try:
        store = backend.fsspec_backend.fs(f"{scheme}://")
    except ImportError as error:
        raise ConfigError(f"{scheme}:// needs a working {LIBRARIES[scheme]}: {error.__cause__ or error}") from None
    # TensorStore and the other processes write behind its back.
    store.dircache.use_listings_cache = False
    store.dircache.clear()
    return store
