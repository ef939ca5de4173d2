"""JAX's persistent compilation cache, where it is safe."""

import contextlib
import logging
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from jengine.engine.installation import cache_folder

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def cached_compilation(mesh: Mesh) -> Iterator[None]:
    """In JAX's own folder if one is set, and otherwise in the user's cache. Never in output_dir: it holds code."""
    given, processes = jax.config.values["jax_compilation_cache_dir"], jax.process_count()
    safe = is_safe(mesh.devices.flat[0].platform, mesh.size, processes, jax.__version_info__)
    if given and not safe:
        logger.warning("the compilation cache is off, as cached programs abort or hang on this CPU mesh")
    wanted = safe and jax.config.values["jax_enable_compilation_cache"]
    # Several processes need a folder that all share, which only the user can know.
    _use((given or (_own_folder() if processes == 1 else None)) if wanted else None)
    try:
        yield
    finally:
        _use(given)


def is_safe(platform: str, devices: int, processes: int, jax_version: tuple[int, ...]) -> bool:
    """On CPUs, cached programs abort across devices before JAX 0.12, and hang across processes on 0.12.1."""
    return platform != "cpu" or devices == 1 or (processes == 1 and jax_version >= (0, 12))


def _own_folder() -> str | None:
    folder = cache_folder("compiled")
    return None if folder is None else str(folder)


def _use(folder: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()
