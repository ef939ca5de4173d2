"""JAX's persistent compilation cache, where it is safe."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from jengine.errors import CheckpointError
from jengine.io.folders import staging
from jengine.parallel.group import Group

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def cached_compilation(mesh: Mesh) -> Iterator[None]:
    """In JAX's own folder if one is set, and otherwise in the user's cache. Never in output_dir: it holds code."""
    given = jax.config.values["jax_compilation_cache_dir"]
    safe = is_safe(mesh.devices.flat[0].platform, mesh.size, jax.__version_info__)
    if given and not safe:
        logger.warning("the compilation cache is off: before JAX 0.12, its programs abort on several CPU devices")
    wanted = safe and jax.config.values["jax_enable_compilation_cache"]
    _use((given or _own_folder(Group.of(mesh))) if wanted else None)
    try:
        yield
    finally:
        _use(given)


def is_safe(platform: str, devices: int, jax_version: tuple[int, ...]) -> bool:
    return platform != "cpu" or devices == 1 or jax_version >= (0, 12)


def _own_folder(group: Group) -> str | None:
    """Only the first process writes, and GPUs share their autotuning: a hit on one alone would stall the others."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jengine" / "compiled"
    try:
        with staging(folder, group):
            return str(folder)
    except CheckpointError as error:
        logger.info("the compilation cache is off: %s", error)
        return None


def _use(folder: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()
