"""What children.py's server imports once, and what each of its forks runs."""

import gc
import os
import runpy
import sys
import threading

gc.disable()  # A child lives for seconds.
sys.modules["torch"] = None  # jengine does not need it, and transformers would take seconds to import it.

import jax  # noqa: E402
from tqdm import tqdm  # noqa: E402
from transformers import AutoTokenizer, PreTrainedTokenizerFast  # noqa: E402, F401

import jengine.recipes.train  # noqa: E402, F401
import quick_compile  # noqa: E402
from jengine.io import visibility  # noqa: E402
from jengine.parallel import launch  # noqa: E402


def run(words, environment, log, devices):
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    quick_compile.install()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_log_compiles", "JAX_LOG_COMPILES" in environment)
    launch.HEARTBEAT_SECONDS = 10
    visibility.PATIENCE_SECONDS = 5
    tqdm.set_lock(threading.RLock())  # A kill would leak its semaphore.
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            quick_compile.on_a_large_stack(runpy.run_module, words[1], None, "__main__")
        else:
            sys.argv = words
            quick_compile.on_a_large_stack(runpy.run_path, words[0], None, "__main__")
    finally:
        jax.distributed.shutdown()  # A forked process runs no exit handlers.
