"""Check that the tests can fail: plant one fault at a time in a copy of the checkout, and run them there.

    python tests/plant_faults.py [NAME ...]

Each fault is given to one file of tests. If that passes, add a test to it, or name the file that notices.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
MOE = "models/jengine_models/layers/moe"
# By name: the source file, what to replace and with what, and the tests.
FAULTS = {
    "missing-psum": (
        "jengine/parallel/fsdp.py",
        ("lax.psum)(gradient, axes)", "lax.psum)(gradient, tuple(x for x in axes if x != 'replica'))"),
        "layouts",
    ),
    "accumulator-added-again": (
        "jengine/parallel/fsdp.py",
        ("jnp.where(lax.axis_index(axes) == 0, gradient, 0.0) if axes else gradient", "gradient"),
        "layouts",
    ),
    "doubled-count": (
        "jengine/step/executor.py",
        ("context.tokens.weights.sum()", "batch.tokens.weights[microbatch].sum()"),
        "parallel",
    ),
    "leak-across-datums": (
        "jengine/kernels/spans.py",
        (".set(starts, mode=", ".set(jnp.maximum(starts - 1, 0), mode="),
        "layouts",
    ),
    "per-shard-clip": (
        "jengine/optim/transforms.py",
        (
            "optax.tree.scale(max_grad_norm / jnp.maximum(grad_norm, max_grad_norm), updates)",
            "{name: x * jnp.minimum(1, max_grad_norm / (grad_norm if len(x) % 8 else jnp.linalg.norm("
            "x.reshape(8, -1), axis=1).repeat(x.size // 8).reshape(x.shape))) for name, x in updates.items()}",
        ),
        "optim_step",
    ),
    "reduced-in-bfloat16": (
        "jengine/parallel/context.py",
        ("pieces.size).astype(jnp.float32)", "pieces.size)"),
        "fsdp",
    ),
    "window-lost-in-gather": (
        "jengine/parallel/context.py",
        ("tokens.segments, count, spec.window)", "tokens.segments, count)"),
        "attention",
    ),
    "counts-pooled-across-datums": (
        f"{MOE}/losses.py",
        ("context.total(routing.picked, config.scope)", "context.total(routing.picked, 'microbatch')"),
        "router",
    ),
    "maxima-summed": (
        "jengine/parallel/fsdp.py",
        ("(lax.pmax if placement.spec.role is Role.OBSERVED else lax.psum)", "(lax.psum)"),
        "fp8_scales",
    ),
    "padding-sets-a-scale": (
        "jengine/fp8/layer.py",
        ("jnp.where(self.real[len(x)][:, None], x, 0)", "x"),
        "fp8_scales",
    ),
    "padding-is-routed": (f"{MOE}/router.py", ("jnp.where(real[:, None], best, -1)", "best"), "router"),
    "router-loss-on-one-stage": (
        "jengine/step/executor.py",
        ("jnp.full_like(x[0], self.auxiliary)", "jnp.full_like(x[0], self.auxiliary) * (now.virtual_stage == 0)"),
        "moe",
    ),
    "features-stay-on-a-stage": (
        "jengine/step/stage.py",
        ("used = self._layout.counts[0]", "used = len(activations.additions)"),
        "vision",
    ),
    "experts-adapter-unscaled": (
        "jengine/transforms/lora.py",
        ("self.b[...], self.scale)", "self.b[...], 1.0)"),
        "lora",
    ),
    "skipped-step-counts": ("jengine/engine/programs.py", ("step + ~skipped", "step + 1"), "optim_step"),
    "unweighted-nan-leaks": (
        "jengine/step/head.py",
        ("x, lax.stop_gradient(x))", "x, x)"),
        "losses",
    ),
}


def first_failure(source, change, tests):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("jengine", "models", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        Path(folder, source).write_text((ROOT / source).read_text().replace(*change))
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=line", "--show-capture=no", "-m", "not slow"]
        command.append(f"tests/test_{tests}.py")
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([folder, f"{folder}/models"]), "COLUMNS": "250"}
        run = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    return re.search(r"^FAILED (.*)", run.stdout, re.M)[1] if run.returncode else None


def main(names):
    for name in names:
        source, (old, _), _ = FAULTS[name]
        if (ROOT / source).read_text().count(old) != 1:
            sys.exit(f"{name}: {source} no longer has {old!r} exactly once")
    survivors = 0
    for name in names:
        failure = first_failure(*FAULTS[name])
        survivors += failure is None
        print(f"{name}: {failure or 'SURVIVED'}", flush=True)
    return survivors


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(FAULTS)))
