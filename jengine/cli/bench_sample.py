"""`jengine bench sample`: time the Sampler on one step's rollouts, from their prompts to their last tokens."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jengine.cards import CARDS
from jengine.cli.bench import WARMUP_STEPS, check_sizes, engine_for, peak_gib, run_details
from jengine.cli.workloads import SAMPLING, WORKLOADS, Rollout
from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.model import Model
from jengine.recipes.monitoring.compile_timer import XLA, CompileTimer
from jengine.sampling.request import Request
from jengine.sampling.sampler import Sampler


def bench_sample(*, steps: int, max_length: int | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Figures for the workload, which each device gets in full."""
    check_sizes(steps, max_length)
    engine = engine_for(WORKLOADS["chat"], overrides)  # The cache shares the card with a state, as it does in training.
    rollouts = SAMPLING.rollouts(engine.model.architecture.sizes.vocab_size, max_length)
    _, figures = time_sampling(engine, rollouts, steps)
    return {"workload": "sample"} | figures | run_details(engine, overrides, max_length)


def time_sampling(engine: Engine, rollouts: list[Rollout], steps: int) -> tuple[TrainState, dict[str, Any]]:
    """A new state, and the figures of sampling these rollouts from it in each step."""
    state, devices = jax.block_until_ready(engine.init()), engine.mesh.size
    with CompileTimer(events=[XLA]) as compiling:
        seconds = [time_rollouts(engine, state, rollouts * devices) for _ in range(steps)]
    usual = statistics.median(seconds[WARMUP_STEPS:])
    read = bytes_read(engine.model, rollouts) / usual / 1e9
    kind = engine.mesh.devices.flat[0].device_kind
    most = next((card.gb_per_second for card in CARDS.values() if card.device_kind == kind), None)
    return state, {
        "tokens_per_second": round(devices * sum(sum(x.lengths) for x in rollouts) / usual, 1),
        "gb_per_second": float(f"{read:.4g}"),
        "bandwidth_share": most and round(read / most, 3),
        "peak_gib": peak_gib(engine),
        "compile_seconds": round(compiling.seconds, 1),
        "step_seconds": [round(value, 3) for value in seconds],
    }


def time_rollouts(engine: Engine, state: TrainState, rollouts: Sequence[Rollout]) -> float:
    """The seconds that a new Sampler takes, since every optimizer step needs one."""
    requests = [Request(x.prompt, len(x.lengths), max_tokens=x.lengths, stop_tokens=()) for x in rollouts]
    start = time.perf_counter()
    with Sampler(engine, state) as sampler:
        groups = sampler.generate(requests)
    seconds = time.perf_counter() - start
    if [[len(x.tokens) for x in group] for group in groups] != [x.lengths for x in rollouts]:
        raise RuntimeError("the samples do not have the workload's lengths, so the figures are void")
    return seconds


def bytes_read(model: Model, rollouts: Sequence[Rollout]) -> int:
    """What decoding reads if all samples run at once: the weights at each step, and each token's keys and values."""
    architecture = model.architecture
    weights = sum(math.prod(spec.shape) for spec in architecture.tensors.values())
    of_place = sum(2 * spec.kv_heads * spec.head_dim for spec in architecture.sizes.attention)
    steps = max(max(x.lengths) for x in rollouts)
    places = sum(n * len(x.prompt) + n * (n - 1) // 2 for x in rollouts for n in x.lengths)
    return (steps * weights + places * of_place) * model.dtype.itemsize
