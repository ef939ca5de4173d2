"""Shorten tracing and compilation, where tiny models spend most of their time. It leans on JAX's private parts."""

import gc
import hashlib
import os
from pathlib import Path

import jax

FLAGS = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_opt_preset=FAST_COMPILE"
)
if jax.__version_info__ < (0, 11):  # The older emitters compile twice as fast, and JAX 0.11 has dropped them.
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
# Each kernel of a program takes memory maps, and XLA crashes at Linux's limit of 65,530.
_MAPS, _MOST_MAPS = Path("/proc/self/maps"), 45_000
_kept = {}


def on_a_large_stack(function, *args):
    """Call it with room for thousands of frames in one block of CPython's stack.

    Blocks are otherwise 16 KiB, and each call that crosses their edge maps and unmaps one. Tracing does that often.
    """
    return function(*args)


# A frame of 560 KB gets a block of 1 MiB, and the frames above it use the rest.
on_a_large_stack.__code__ = on_a_large_stack.__code__.replace(co_stacksize=70_000)


def make_room():
    """Drop compiled programs, if the process is running out of maps. JAX's caches go last, as they hold traces too."""
    for drop, limit in ((_kept.clear, _MOST_MAPS), (jax.clear_caches, _MOST_MAPS - 5_000)):
        if not _MAPS.exists() or _MAPS.read_bytes().count(b"\n") <= limit:
            return
        drop()
        gc.collect()


def install():
    """Skip LLVM's optimisations, and before JAX 0.12 let engines with the same program share it."""
    os.environ.setdefault("XLA_FLAGS", FLAGS)
    # For the processes that start after this. A tenth of a compilation is malloc, and as much is page faults.
    os.environ.setdefault(
        "GLIBC_TUNABLES", "glibc.malloc.tcache_count=4096:glibc.malloc.top_pad=67108864:glibc.malloc.hugetlb=1"
    )
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if jax.__version_info__ >= (0, 12):
        return
    from jax._src import compiler

    compile_ = compiler.backend_compile_and_load

    # In memory, because programs from JAX's own cache abort on a CPU mesh.
    def compile_once(backend, module, devices, options, host_callbacks):
        if host_callbacks:
            return compile_(backend, module, devices, options, host_callbacks)
        text = module.operation.get_asm(binary=True, enable_debug_info=False)
        key = hashlib.sha1(text).digest(), tuple(devices), options.SerializeAsString()
        if key not in _kept:
            _kept[key] = compile_(backend, module, devices, options, ())
        return _kept[key]

    compiler.backend_compile_and_load = compile_once
