"""What is installed on this machine, and where jengine keeps its caches."""

import contextlib
import hashlib
import os
from importlib import metadata
from pathlib import Path

# The libraries that decide what a kernel computes. NVIDIA's have another name for each version of CUDA.
KERNEL_LIBRARIES = (
    "jax",
    "jaxlib",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "jax-linear-attention",
    "nvidia-cublas",
    "nvidia-cublas-cu12",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
    "transformer-engine",
)


def versions(*libraries: str) -> dict[str, str]:
    """The version of each of these libraries that is installed."""
    found = {}
    for name in libraries:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def source_digest(*packages: Path) -> str:
    """A short text that changes whenever a Python file in these folders does."""
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def cache_folder(name: str) -> Path | None:
    """A folder in the user's cache, or None if it cannot be written."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jengine" / name
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None
