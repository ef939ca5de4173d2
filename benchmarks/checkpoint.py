"""Time a checkpoint, and measure the host memory of import and export. Linux only.

python benchmarks/checkpoint.py [MODEL] [FOLDER]
"""

import contextlib
import dataclasses
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import jax
import optax

import jengine
from jengine.io.export import export_checkpoint


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@contextlib.contextmanager
def measured(name):
    """`extra_mib` is the peak above what the process holds before or after, whichever is more."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = resident_mib("VmRSS"), time.perf_counter()
    yield
    seconds, kept = time.perf_counter() - start, resident_mib("VmRSS") - before
    extra = resident_mib("VmHWM") - before - max(kept, 0)
    print(json.dumps({"what": name, "seconds": round(seconds, 2), "kept_mib": round(kept), "extra_mib": round(extra)}))


def noise(x):
    return x + jax.random.normal(jax.random.key(0), x.shape) if x.ndim else x


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", parent=None):
    model = jengine.load_model(name)
    with measured("import"):
        jax.block_until_ready(kept := jengine.Engine(model).init())
    del kept
    engine = jengine.Engine(model, optax.adamw(1e-5))
    state = engine.init()
    # Moments of zero would compress to nothing.
    state = jax.block_until_ready(dataclasses.replace(state, opt_state=jax.tree.map(noise, state.opt_state)))
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        folder = Path(scratch)
        with measured("save: training waits"):
            saving = jengine.save_checkpoint(folder / "saved", engine, state, wait=False)
        with measured("save: in the background"):
            saving.result()
        jengine.export_model(folder / "model", engine, state)  # The first imports transformers.
        with measured("export_model"):
            jengine.export_model(folder / "model", engine, state)
        del state
        with measured("jengine export"):
            export_checkpoint(folder / "saved", folder / "model")
        with measured("load_checkpoint"):
            jax.block_until_ready(kept := jengine.load_checkpoint(folder / "saved", engine))
        size = sum(file.stat().st_size for file in (folder / "saved").rglob("*") if file.is_file())
        print(json.dumps({"checkpoint_mib": round(size / 2**20), "tensors": len(kept.params)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
