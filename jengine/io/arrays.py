"""Flat dicts of arrays in Orbax folders.

These call Orbax's handler and not its checkpointer, at whose barriers the other processes would wait out a timeout when
one fails. The caller keeps the processes in step.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jengine.errors import CheckpointError
from jengine.io.folders import make_folder
from jengine.io.locations import Location
from jengine.io.orbax_paths import for_orbax

_METADATA = "array_metadatas"
_CLIENTS = ("aiobotocore", "aiohttp", "botocore", "gcsfs", "google")  # Of buckets. Their errors have no common class.


def flatten(tree: Any) -> dict[str, Any]:
    """Leaves by path, so that the format depends on names and not on Python classes. Orbax refuses empty arrays."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size}


def unflatten(like: Any, arrays: Mapping[str, jax.Array]) -> Any:
    def leaf(path: Any, x: Any) -> jax.Array:
        return arrays[_name(path)] if x.size else jax.numpy.zeros(x.shape, x.dtype, device=x.sharding)

    return jax.tree.map_with_path(leaf, like)


def describe(arrays: Mapping[str, Any]) -> dict[str, str]:
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}


class Writer:
    """The first process calls `prepare`, all call `start` and `wait`, and the first `finish`. Failures are OSErrors."""

    def __init__(self, folder: Location, items: Mapping[str, Mapping[str, jax.Array]]) -> None:
        # Trained float32 values hardly compress, and trying takes cores from the run.
        # XLA's pool of pinned memory holds 64 GB at most, and never shrinks, so the copies stay out of it.
        self._handler = ocp.PyTreeCheckpointHandler(use_compression=False, enable_pinned_host_transfer=False)
        self._writes: list[Any] = []
        self._items = {folder / item: arrays for item, arrays in items.items()}
        self._folders = list(self._items)

    def prepare(self) -> list[str]:
        """Make the folders that Orbax's other processes would wait for, and give their names."""
        for folder in self._folders:
            make_folder(folder / _METADATA)
        return [f"{folder.name}/{_METADATA}" for folder in self._folders]

    def shares(self) -> list[str]:
        """The files by which `finish` finds what each process wrote. One that had no shard has written fewer."""
        own = jax.process_index()
        files = (f"ocdbt.process_{own}/manifest.ocdbt", f"{_METADATA}/process_{own}")
        return [f"{folder.name}/{file}" for folder in self._folders for file in files if (folder / file).exists()]

    def start(self) -> None:
        """Returns once this process's shards are in host memory, so that the arrays may be donated."""

        async def start() -> None:
            while self._items:
                folder, arrays = self._items.popitem()
                self._writes += await self._handler.async_save(for_orbax(folder), args=ocp.args.PyTreeSave(arrays))

        # In a thread of its own, because a notebook's already runs an event loop.
        with _as_os_error(), concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, start()).result()

    def wait(self) -> None:
        with _as_os_error(), contextlib.ExitStack() as waits:  # It waits for each, whichever fails.
            while self._writes:
                waits.callback(self._writes.pop().result)

    def finish(self) -> None:
        with _as_os_error():
            for folder in self._folders:
                self._handler.finalize(for_orbax(folder))


def read(folder: Location, like: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Some of a folder's arrays, each with the sharding of its `like`."""
    return _restore(folder, ocp.checkpoint_utils.construct_restore_args(dict(like))) if like else {}


def read_on_host(folder: Location, name: str) -> np.ndarray:
    return _restore(folder, {name: ocp.RestoreArgs(restore_type=np.ndarray)})[name]


def _restore(folder: Location, how: dict[str, Any]) -> dict[str, Any]:
    args = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), restore_args=how, partial_restore=True)
    try:
        return ocp.PyTreeCheckpointHandler().restore(for_orbax(folder), args=args)
    except Exception as error:  # Orbax wraps the failure of a read in plain Exception.
        raise CheckpointError(f"{folder} cannot be read: {error!s:.300}") from None


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=":") or "value"


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # How TensorStore reports a full disk, among pages of detail.
        code = re.search(r"os_error_code='(\d+)'", str(error))
        raise OSError(os.strerror(int(code[1])) if code else f"{error!s:.600}") from None
    except Exception as error:
        if type(error).__module__.partition(".")[0] in _CLIENTS:
            raise OSError(f"{type(error).__name__}: {error!s:.600}") from None
        raise
