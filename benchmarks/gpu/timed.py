"""Time a `jengine bench` command once the card is free, and then profile one more step. Each prints a line of JSON.

python -m gpu.timed TURN TRACE bench WORKLOAD ...

It traces its programs and loads them from the cache at once, which takes none of the card's memory. It goes on when
the file TURN exists. The profile goes to the file TRACE.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import jax

from gpu import precompile, top_kernels
from jengine.cli import bench, bench_sample
from jengine.cli.commands import parse
from jengine.cli.workloads import SAMPLING, WORKLOADS
from jengine.recipes.config.parse import merge, parse_assignments

# A whole step of `sample` has too many kernels for a profile.
_PROFILED_TOKENS = 64
_PARENT = os.getppid()


def training(args: argparse.Namespace, turn: Path, trace: Path) -> None:
    start = time.perf_counter()
    engine, steps = precompile.for_bench(args)
    prepared = round(time.perf_counter() - start, 1)
    wait_for(turn)
    state, figures = bench.time_steps(engine, steps)
    show(figures | {"prepare_seconds": prepared, "jax": jax.__version__})

    def step() -> Any:
        return engine.optim_step(engine.forward_backward(state, steps[-1], outputs=False)[0])

    show(top_kernels.profile(step, jax.default_backend(), trace))


def sampling(args: argparse.Namespace, turn: Path, trace: Path) -> None:
    """The sampler sizes its cache by the card's free memory, so it compiles in its first step."""
    wait_for(turn)
    engine = bench.engine_for(WORKLOADS["chat"], merge(parse_assignments(args.settings)))
    rollouts = SAMPLING.rollouts(engine.model.architecture.sizes.vocab_size, args.max_length)
    state, figures = bench_sample.time_sampling(engine, rollouts, args.steps)
    show(figures | {"jax": jax.__version__})
    cut = [x._replace(lengths=[min(length, _PROFILED_TOKENS) for length in x.lengths]) for x in rollouts]
    show(top_kernels.profile(lambda: bench_sample.time_rollouts(engine, state, cut), jax.default_backend(), trace))


def wait_for(turn: Path) -> None:
    while not turn.exists():
        if os.getppid() != _PARENT:
            sys.exit("the measuring run was killed")
        time.sleep(0.02)


def show(figures: dict[str, Any]) -> None:
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    precompile.set_up()
    command = parse(sys.argv[3:])
    (sampling if command.workload == "sample" else training)(command, Path(sys.argv[1]), Path(sys.argv[2]))
