"""Seconds from the start of the quickstart to the end of its first step, with an empty cache and then a full one.

python benchmarks/cold_start.py [CHECKOUT]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The quickstart does not install PyTorch, and transformers imports it where it is found.
COMMAND = "import sys; sys.modules['torch'] = None; import jengine.__main__"
RUNS = {"cold": [], "another_rate_and_length": ["optimizer.learning_rate=3e-5", "train.steps=40"]}


def seconds_to_first_step(checkout: Path, cache: Path, overrides: list[str]) -> float:
    command = [sys.executable, "-c", COMMAND, "train", "configs/quickstart.yaml", *overrides]
    variables = os.environ | {
        "PYTHONPATH": f"{checkout}:{checkout / 'models'}",
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=checkout, env=variables, stderr=subprocess.PIPE, text=True) as run:
        for line in run.stderr:
            seconds = time.perf_counter() - start
            print(f"{seconds:5.1f} {line}", end="", file=sys.stderr)
            if "step 1/" in line:
                run.kill()
                return round(seconds, 1)
    raise SystemExit("the run ended before its first step")


def main() -> None:
    checkout = Path(sys.argv[1] if sys.argv[1:] else ".").resolve()
    with tempfile.TemporaryDirectory() as folder:
        seconds = {
            name: seconds_to_first_step(checkout, Path(folder, "cache"), [*overrides, f"output_dir={folder}/{name}"])
            for name, overrides in RUNS.items()
        }
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
