"""Number each program's kernels from 0, so that JAX's compilation cache finds the program again in another process.

JAX 0.11 writes into each kernel how many the process has lowered, as a name for debugging dumps. A start that checks
its kernels would then compile another step than a start that does not. JAX 0.12 leaves the name out.

One name for all would not do. XLA merges equal calls, and would then keep what a backward pass means to make again.
"""

import threading
from typing import Any

import jax

_NAME = "mosaic_gpu.dump_basename"
_lowered = threading.local()


def restart() -> None:
    """Call it before a program is lowered."""
    _lowered.count = 0


def install() -> None:
    """Call it once, before a kernel is lowered. It imports Mosaic."""
    from jax.experimental.mosaic import gpu
    from jax.extend.mlir import ir

    dialect: Any = gpu.dialect
    if jax.__version_info__ >= (0, 12) or not hasattr(dialect, "get_or_set_dump_options"):
        return
    dump_options = dialect.get_or_set_dump_options

    def with_own_number(kernel: Any) -> Any:
        if _NAME not in kernel.operation.attributes:
            _lowered.count = getattr(_lowered, "count", 0) + 1
            kernel.operation.attributes[_NAME] = ir.StringAttr.get(f"kernel_{_lowered.count}", kernel.context)
        return dump_options(kernel)

    dialect.get_or_set_dump_options = with_own_number
