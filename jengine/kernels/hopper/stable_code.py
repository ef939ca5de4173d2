"""Make a kernel's code the same in every process, so that JAX's compilation cache finds the programs that hold it.

JAX 0.11 writes into each kernel how many were lowered before it, as a name for debugging dumps. A start that checks its
kernels would then compile another step than a start that does not. JAX 0.12 leaves the name out.
"""

from typing import Any

import jax
from jax.experimental.mosaic import gpu

_NAME = "mosaic_gpu.dump_basename"


def install() -> None:
    dialect: Any = gpu.dialect
    if jax.__version_info__ >= (0, 12) or not hasattr(dialect, "get_or_set_dump_options"):
        return
    name_module = dialect.get_or_set_dump_options

    def without_the_name(module: Any) -> Any:
        options = name_module(module)
        if _NAME in module.operation.attributes:
            del module.operation.attributes[_NAME]
        return options

    dialect.get_or_set_dump_options = without_the_name
