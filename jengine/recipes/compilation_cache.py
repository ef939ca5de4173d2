"""JAX's persistent compilation cache, where it is safe."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from jengine.installation import cache_folder

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def cached_compilation(mesh: Mesh) -> Iterator[None]:
    """Cache in JAX's own folder if one is set, and otherwise in the user's cache. JAX's settings are put back after.

    The cache holds executable code, so it never lies in `output_dir`, which may come from someone else.
    """
    changes = _settings_for(mesh)
    before = {name: jax.config.values[name] for name in changes}
    _apply(changes)
    try:
        yield
    finally:
        _apply(before)


def is_safe(platform: str, devices: int, processes: int, jax_version: tuple[int, ...]) -> bool:
    """On CPUs, cached programs abort across devices before JAX 0.12, and hang across processes on 0.12.1."""
    return platform != "cpu" or devices == 1 or (processes == 1 and jax_version >= (0, 12))


def _settings_for(mesh: Mesh) -> dict[str, Any]:
    given = jax.config.values["jax_compilation_cache_dir"]
    if not is_safe(mesh.devices.flat[0].platform, mesh.size, jax.process_count(), jax.__version_info__):
        if given:
            logger.warning("the compilation cache is off, as cached programs abort or hang on this CPU mesh")
        return {"jax_compilation_cache_dir": None}
    # Several processes need a folder that all share, which only the user can know.
    if given or jax.process_count() > 1 or not jax.config.values["jax_enable_compilation_cache"]:
        return {}
    folder = cache_folder("compiled")
    # By default JAX would leave out the programs that compile in under a second.
    return {"jax_compilation_cache_dir": folder and str(folder), "jax_persistent_cache_min_compile_time_secs": 0}


def _apply(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
