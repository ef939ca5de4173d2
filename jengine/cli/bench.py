"""`jengine bench`: time whole optimizer steps through the public engine, collation included."""

import json
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jengine.batching.batch import Batch
from jengine.cli.workloads import WORKLOADS
from jengine.engine.engine import Engine
from jengine.engine.results import OptimStepResult
from jengine.engine.state import TrainState
from jengine.errors import ConfigError, require_choice, require_positive
from jengine.io.load import load_model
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
    require_choice("workload", name, WORKLOADS)
    if steps <= WARMUP_STEPS:
        raise ConfigError(f"steps: expected more than the {WARMUP_STEPS} warm-up steps, got {steps}")
    if max_length is not None:
        require_positive("max_length", max_length, integer=True)
    workload, overrides = WORKLOADS[name], dict(overrides or {})
    microbatch_tokens = workload.microbatch_tokens if microbatch_tokens is None else microbatch_tokens
    recompute = workload.recompute if recompute is None else recompute
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(workload.config))
        settings: dict[str, Any] = {
            "dtype": "bfloat16",
            "pretrained": False,
            "lora": workload.lora,
            "fp8": workload.fp8,
        }
        model = load_model(folder, **settings | overrides)
    engine = Engine(model, optax.adamw(1e-5), microbatch_tokens=microbatch_tokens, recompute=recompute)
    devices, architecture = list(engine.mesh.devices.flat), model.architecture
    state = jax.block_until_ready(engine.init())

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, OptimStepResult]:
        return engine.optim_step(engine.forward_backward(state, batch, outputs=False)[0])

    run = jax.jit(step, donate_argnums=0, compiler_options=engine.compiler_options) if own_jit else step
    # Lengths have a generator of their own, so that they are those which the peers are timed on.
    length_rng, token_rng = np.random.default_rng(0), np.random.default_rng(1)
    seconds, rates, flops, padding = [], [], [], []
    with _CompileTimer() as compiling:
        for _ in range(steps):
            lengths = np.concatenate([workload.lengths(length_rng) for _ in devices]).clip(1, max_length)
            datums = workload.datums(lengths, model, token_rng)
            start = time.perf_counter()
            state, result = jax.block_until_ready(run(state, engine.collate(datums)))
            seconds.append(time.perf_counter() - start)
            if result.skipped:
                raise RuntimeError(f"a step was skipped with reason {result.skip_reason}, so the figures are void")
            rates.append(int(lengths.sum()) / seconds[-1])
            flops.append(architecture.flops(result.info.data) / seconds[-1])
            padding.append(float(result.info["padding_share"]))
    peaks = [stats["peak_bytes_in_use"] for device in devices if (stats := device.memory_stats())]
    return {
        "workload": name,
        "tokens_per_second": round(statistics.median(rates[WARMUP_STEPS:]), 1),
        "tflops_per_second": float(f"{statistics.median(flops[WARMUP_STEPS:]) / 1e12:.4g}"),
        "peak_gib": round(max(peaks) / 2**30, 2) if peaks else None,
        "compile_seconds": round(compiling.seconds, 1),
        "step_seconds": [round(value, 3) for value in seconds],
        "padding_share": round(statistics.mean(padding[WARMUP_STEPS:]), 4),
        "loss": round(float(result.loss), 4),
        "device": devices[0].device_kind,
        "devices": len(devices),
        "microbatch_tokens": microbatch_tokens,
        "recompute": recompute,
        "own_jit": own_jit,
        "changes": overrides | ({} if max_length is None else {"max_length": max_length}),
        "jax": jax.__version__,
    }


class _CompileTimer:
    """Adds up the time that XLA spends compiling."""

    seconds = 0.0

    def __enter__(self) -> "_CompileTimer":
        jax.monitoring.register_event_duration_secs_listener(self)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_duration_listener(self)

    def __call__(self, event: str, duration_secs: float, **_: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            self.seconds += duration_secs
