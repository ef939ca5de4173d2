"""`jengine bench`: time whole optimizer steps through the public engine, collation included."""

import dataclasses
import json
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jengine.batching.batch import Batch
from jengine.cli.workloads import WORKLOADS, Workload
from jengine.datum import Datum
from jengine.engine.engine import Engine
from jengine.engine.results import OptimStepResult
from jengine.engine.state import TrainState
from jengine.errors import ConfigError, require_choice, require_positive
from jengine.io.load import load_model
from jengine.recipes.monitoring.compile_timer import XLA, CompileTimer
from jengine.step.stage import Recompute

WARMUP_STEPS = 2


def bench(
    name: str,
    *,
    steps: int = 6,
    microbatch_tokens: int | None = None,
    recompute: Recompute | None = None,
    own_jit: bool = False,
    max_length: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Figures for a workload, which each device gets in full. `max_length` and `overrides` shrink it for a trial."""
    check_sizes(steps, max_length)
    overrides = dict(overrides or {})
    workload = configured(name, microbatch_tokens, recompute)
    engine = engine_for(workload, overrides)
    _, figures = time_steps(engine, datums_of_steps(workload, engine, steps, max_length), own_jit=own_jit)
    settings = {"microbatch_tokens": workload.microbatch_tokens, "recompute": workload.recompute, "own_jit": own_jit}
    return {"workload": name} | figures | settings | run_details(engine, overrides, max_length)


def time_steps(
    engine: Engine, steps: Iterable[list[Datum]], *, own_jit: bool = False
) -> tuple[TrainState, dict[str, Any]]:
    """The state after these steps from a new one, and their figures."""
    state = jax.block_until_ready(engine.init())

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, OptimStepResult]:
        return engine.optim_step(engine.forward_backward(state, batch, outputs=False)[0])

    run = jax.jit(step, donate_argnums=0, compiler_options=engine.compiler_options) if own_jit else step
    seconds, rates, flops, padding = [], [], [], []
    with CompileTimer(events=[XLA]) as compiling:
        for datums in steps:
            start = time.perf_counter()
            state, result = jax.block_until_ready(run(state, engine.collate(datums)))
            seconds.append(time.perf_counter() - start)
            if result.skipped:
                raise RuntimeError(f"a step was skipped with reason {result.skip_reason}, so the figures are void")
            rates.append(sum(len(datum.model_inputs["input_ids"]) for datum in datums) / seconds[-1])
            flops.append(engine.model.architecture.flops(result.info.data) / seconds[-1])
            padding.append(float(result.info["padding_share"]))
    return state, {
        "tokens_per_second": round(statistics.median(rates[WARMUP_STEPS:]), 1),
        "tflops_per_second": float(f"{statistics.median(flops[WARMUP_STEPS:]) / 1e12:.4g}"),
        "peak_gib": peak_gib(engine),
        "compile_seconds": round(compiling.seconds, 1),
        "step_seconds": [round(value, 3) for value in seconds],
        "padding_share": round(statistics.mean(padding[WARMUP_STEPS:]), 4),
        "loss": round(float(result.loss), 4),
    }


def check_sizes(steps: int, max_length: int | None) -> None:
    if steps <= WARMUP_STEPS:
        raise ConfigError(f"steps: expected more than the {WARMUP_STEPS} warm-up steps, got {steps}")
    if max_length is not None:
        require_positive("max_length", max_length, integer=True)


def peak_gib(engine: Engine) -> float | None:
    peaks = [stats["peak_bytes_in_use"] for device in engine.mesh.devices.flat if (stats := device.memory_stats())]
    return round(max(peaks) / 2**30, 2) if peaks else None


def run_details(engine: Engine, overrides: Mapping[str, Any], max_length: int | None) -> dict[str, Any]:
    return {
        "device": engine.mesh.devices.flat[0].device_kind,
        "devices": engine.mesh.size,
        "changes": dict(overrides) | ({} if max_length is None else {"max_length": max_length}),
        "jax": jax.__version__,
    }


def configured(name: str, microbatch_tokens: int | None, recompute: Recompute | None) -> Workload:
    """The workload, with the settings that are given in place of its own."""
    require_choice("workload", name, [*WORKLOADS, "sample"])  # That one has a command of its own.
    given: dict[str, Any] = {"microbatch_tokens": microbatch_tokens, "recompute": recompute}
    return dataclasses.replace(WORKLOADS[name], **{key: value for key, value in given.items() if value is not None})


def engine_for(workload: Workload, overrides: Mapping[str, Any]) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(workload.config))
        model = load_model(folder, **{**workload.settings, **overrides})
    return Engine(model, optax.adamw(1e-5), microbatch_tokens=workload.microbatch_tokens, recompute=workload.recompute)


def datums_of_steps(workload: Workload, engine: Engine, steps: int, max_length: int | None) -> Iterator[list[Datum]]:
    # Lengths have a generator of their own, so that they are those which the peers are timed on.
    length_rng, token_rng = np.random.default_rng(0), np.random.default_rng(1)
    for _ in range(steps):
        lengths = np.concatenate([workload.lengths(length_rng) for _ in range(engine.mesh.size)]).clip(1, max_length)
        yield workload.datums(lengths, engine.model, token_rng)
