"""A process of `jengine train`, forked by test_faults.py from a server that has done the imports."""

import os
import sys
import threading

import jax
from tqdm import tqdm
from transformers import AutoTokenizer, PreTrainedTokenizerFast  # noqa: F401

import jengine.recipes.train  # noqa: F401
import quick_compile
from jengine.cli.main import main
from jengine.parallel import launch


def run(words, variables, log, cache):
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "JAX_"))]:
        del os.environ[name]
    os.environ.update(variables, XLA_FLAGS=quick_compile.FLAGS, XDG_CACHE_HOME=cache, MPLCONFIGDIR=cache)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    launch.HEARTBEAT_SECONDS = 10
    tqdm.set_lock(threading.RLock())  # A kill would leak its semaphore.
    status = 1
    try:
        status = main(words)
    except SystemExit as stop:
        status = stop.code
    jax.distributed.shutdown()  # A forked process runs no exit handlers.
    sys.exit(status)
