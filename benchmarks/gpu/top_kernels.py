"""Profile one step of a `jengine bench` command, whose arguments it takes, and print its dearest kernels as JSON."""

import argparse
import collections
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jengine.cli import bench
from jengine.cli.commands import parse
from jengine.recipes.config.parse import merge, parse_assignments

TOP = 25


def main(args: argparse.Namespace) -> None:
    workload = bench.configured(args.workload, args.microbatch_tokens, args.recompute)
    engine = bench.engine_for(workload, merge(parse_assignments(args.settings)))
    [datums], state = bench.datums_of_steps(workload, engine, 1, args.max_length), engine.init()

    def step(state: Any) -> Any:
        return jax.block_until_ready(engine.optim_step(engine.forward_backward(state, datums, outputs=False)[0])[0])

    for _ in range(bench.WARMUP_STEPS):
        state = step(state)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the host.
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            start = time.perf_counter()
            step(state)
            seconds = time.perf_counter() - start
        [trace] = Path(folder).rglob("*.xplane.pb")
        figures = summarize(jax.profiler.ProfileData.from_file(str(trace)), engine.mesh.devices.flat[0].platform)
    print(json.dumps({"step_ms": round(1000 * seconds, 2)} | figures))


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


if __name__ == "__main__":
    main(parse(sys.argv[1:]))
