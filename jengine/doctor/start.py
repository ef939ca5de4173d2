"""What the check before first use adds to an Engine's start, at Qwen3-1.7B's widths."""

import os
import tempfile
import time
from pathlib import Path

import jax
import optax

from jengine.doctor import models
from jengine.doctor.cases import Figures
from jengine.engine.engine import Engine
from jengine.errors import require
from jengine.parallel.mesh import make_mesh

_WIDTHS = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}


def check(_: str) -> Figures:
    """It leaves the micro-batch unset, so the Engine also fits one to the card."""
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        model = models.random_model(Path(folder), models.DENSE | _WIDTHS, dtype="bfloat16")
        for start in ("cold_seconds", "warm_seconds"):
            began = time.perf_counter()
            engine = Engine(model, optax.adamw(1e-5), mesh=make_mesh(devices=jax.local_devices()[:1]))
            figures[start] = time.perf_counter() - began
    verdicts = engine.runtime.kernels.verdicts
    require(verdicts and not verdicts.failed, "a kernel differs from its twin")
    return figures
