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
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jengine.errors import CheckpointError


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
    """Every process calls `start` and `wait`, and then the first calls `finish`. A failure is an OSError."""

    def __init__(self, folder: Path, items: Mapping[str, Mapping[str, jax.Array]]) -> None:
        # Trained float32 values hardly compress, and trying takes cores from the run.
        self._handler, self._writes = ocp.PyTreeCheckpointHandler(use_compression=False), list[Any]()
        self._items = {epath.Path(folder / item): arrays for item, arrays in items.items()}
        self._folders = list(self._items)

    def start(self) -> None:
        """Returns once this process's shards are in host memory, so that the arrays may be donated."""

        async def start() -> None:
            while self._items:
                folder, arrays = self._items.popitem()
                folder.mkdir(parents=True, exist_ok=True)
                self._writes += await self._handler.async_save(folder, args=ocp.args.PyTreeSave(arrays))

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
                self._handler.finalize(folder)


def read(folder: Path, like: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Some of a folder's arrays, each with the sharding of its `like`."""
    return _restore(folder, ocp.checkpoint_utils.construct_restore_args(dict(like))) if like else {}


def read_on_host(folder: Path, name: str) -> np.ndarray:
    return _restore(folder, {name: ocp.RestoreArgs(restore_type=np.ndarray)})[name]


def _restore(folder: Path, how: dict[str, Any]) -> dict[str, Any]:
    args = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), restore_args=how, partial_restore=True)
    try:
        return ocp.PyTreeCheckpointHandler().restore(epath.Path(folder), args=args)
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
