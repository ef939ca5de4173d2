"""Time the quickstart from the start of `jengine train` to the end of its first step, with an empty compilation cache.

python benchmarks/cold_start.py [key=value ...]

It prints each line of the command's log after the wall and CPU seconds that have passed. It needs Linux, and the model
in the Hugging Face cache. To time another commit, put its checkout and that checkout's `models` on PYTHONPATH.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

# The quickstart does not install PyTorch, and transformers imports it wherever it is found.
MAIN = "import sys; sys.modules['torch'] = None; from jengine.cli.main import main; sys.exit(main())"
JENGINE = [sys.executable, "-c", MAIN]


def cpu_seconds(pid: int) -> float:
    """The user and system time of all of a process's threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"XDG_CACHE_HOME": folder, "HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
        variables.pop("JAX_COMPILATION_CACHE_DIR", None)
        subprocess.run([*JENGINE, "init"], cwd=folder, stdout=subprocess.DEVNULL, check=True)
        command = [*JENGINE, "train", "config.yaml", *sys.argv[1:]]
        print(f"{'wall':>6} {'CPU':>6}")
        start = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, env=variables, stderr=subprocess.PIPE, text=True) as run:
            for line in run.stderr:
                print(f"{time.perf_counter() - start:6.1f} {cpu_seconds(run.pid):6.1f}  {line}", end="", flush=True)
                if line.startswith("step 1/"):
                    run.kill()
                    return
    sys.exit("The run ended before its first step.")


if __name__ == "__main__":
    main()
