"""Shorten compilation, where tiny models spend most of their time. It leans on JAX's private parts."""

import gc
import os
import time
from pathlib import Path

import jax

FLAGS = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
if jax.__version_info__ < (0, 11):  # The older emitters compile twice as fast, and JAX 0.11 has dropped them.
    FLAGS += " --xla_cpu_use_fusion_emitters=false --xla_cpu_opt_preset=FAST_COMPILE"
# Each kernel of a program takes memory maps, and XLA crashes at Linux's limit of 65,530.
_MAPS, _MOST_MAPS = Path("/proc/self/maps"), 45_000
_kept = {}


def make_room():
    """Drop every compiled program, if the process is running out of maps."""
    if _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > _MOST_MAPS:
        _kept.clear()
        jax.clear_caches()
        gc.collect()


def install():
    """Skip LLVM's optimisations, and before JAX 0.12 let engines with the same program share it."""
    os.environ.setdefault("XLA_FLAGS", FLAGS)
    # For xdist's workers, which start after this: a tenth of a compilation is malloc.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=4096:glibc.malloc.top_pad=67108864")
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if jax.__version_info__ >= (0, 12):
        return
    from jax._src import compiler

    compile_ = compiler.backend_compile_and_load

    # In memory, because programs from JAX's own cache abort on a CPU mesh.
    def compile_once(backend, module, devices, options, host_callbacks):
        if host_callbacks:
            return compile_(backend, module, devices, options, host_callbacks)
        key = module.operation.get_asm(enable_debug_info=False), tuple(devices), options.SerializeAsString()
        if key in _kept:
            return _kept[key]
        start, program = time.monotonic(), compile_(backend, module, devices, options, ())
        if time.monotonic() - start > 1:
            _kept[key] = program
        return program

    compiler.backend_compile_and_load = compile_once
