"""Hand a folder to Orbax, which knows gs:// and local paths. TensorStore, which it writes with, also knows s3://."""

import functools
from typing import Any

from etils import epath

from jengine.io.buckets import BucketPath
from jengine.io.locations import Location

_STAND_IN = "/jengine-s3/"
_FILE_BYTES = 400 * 2**20  # As Orbax chooses for gs://. A file is one request, and is sent again if that fails.


def for_orbax(folder: Location) -> epath.Path:
    if isinstance(folder, BucketPath):
        if folder.scheme == "s3":
            _teach_s3()
        return epath.Path(folder.url)
    # epath takes a local /gs/... or /s3/... for a bucket. A second slash names the same folder.
    return epath.Path(f"/{folder}" if "://" in str(epath.Path(folder)) else folder)


@functools.cache
def _teach_s3() -> None:
    """Orbax makes all its TensorStore specs in one function, which has no hook. Other paths pass through unchanged."""
    from orbax.checkpoint._src.serialization import tensorstore_utils

    build = tensorstore_utils.build_kvstore_tspec

    def build_for_s3(directory: str, *args: Any, **settings: Any) -> Any:
        if not directory.startswith("s3://"):
            return build(directory, *args, **settings)
        return _on_s3(build(directory.replace("s3://", _STAND_IN, 1), *args, **settings))

    tensorstore_utils.build_kvstore_tspec = build_for_s3


def _on_s3(spec: Any) -> Any:
    """The spec for a local stand-in, with the bucket in its place."""
    if isinstance(spec, str):
        spec = {"driver": "file", "path": spec.removeprefix("file://")}
    if spec["driver"] == "file":
        return BucketPath(spec["path"].replace(_STAND_IN, "s3://", 1).rstrip("/")).kvstore()
    # Only a local folder needs a store of its own for the manifest.
    spec = {key: x for key, x in spec.items() if key != "manifest"} | {"base": _on_s3(spec["base"])}
    if spec.get("target_data_file_size"):
        spec["target_data_file_size"] = _FILE_BYTES
    return spec
