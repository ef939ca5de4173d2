"""Profile a call, and sum the time of its kernels."""

import collections
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

TOP = 25


def profile(call: Callable[[], Any], platform: str, keep: Path) -> dict[str, Any]:
    """The call's time and its dearest kernels. The whole trace goes to the file `keep`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the host.
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            start = time.perf_counter()
            jax.block_until_ready(call())
            seconds = time.perf_counter() - start
        [trace] = Path(folder).rglob("*.xplane.pb")
        shutil.move(trace, keep)
    return {"step_ms": round(1000 * seconds, 2)} | summarize(jax.profiler.ProfileData.from_file(str(keep)), platform)


def summarize(profile: Any, platform: str) -> dict[str, Any]:
    milliseconds: dict[str, float] = collections.defaultdict(float)
    calls: collections.Counter[str] = collections.Counter()
    for event in kernel_events(profile, platform):
        milliseconds[event.name] += event.duration_ns / 1e6
        calls[event.name] += 1
    if not calls:
        sys.exit(f"the profile has no kernels; its planes are {[plane.name for plane in profile.planes]}")
    top = sorted(milliseconds, key=milliseconds.__getitem__, reverse=True)[:TOP]
    kernels = [{"name": name[:200], "ms": round(milliseconds[name], 3), "calls": calls[name]} for name in top]
    return {"kernel_ms": round(sum(milliseconds.values()), 2), "kernels": kernels}


def kernel_events(profile: Any, platform: str) -> Iterator[Any]:
    """A card's kernels lie on its streams, which other lines sum up again. A CPU's lie among the host's events."""
    for plane in profile.planes:
        for line in plane.lines:
            if platform != "gpu":
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                yield from line.events
