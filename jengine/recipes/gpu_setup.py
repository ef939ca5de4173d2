"""How `jengine.train` and the commands set a GPU up. This module imports no JAX."""

import os

from jengine.errors import HOST_LIMIT

# The share of a GPU's memory that JAX gets. The rest is for NCCL's buffers and CUDA itself. JAX's default is 75%.
MEMORY_SHARE = 0.9
_NO_HOST_LIMIT_GIB = 2**14


def set_up_gpus() -> None:
    """Set the defaults that JAX reads when it first uses a device. The user's own values stay."""
    # XLA runs a loop from the host. Without a thread for that, a call would wait until the device is done.
    os.environ.setdefault("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "1")
    # XLA pins at most 64 GiB of host memory unless told otherwise, and only as it needs it. Offload may need more.
    os.environ.setdefault(HOST_LIMIT, str(_NO_HOST_LIMIT_GIB))
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to have both names set.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(MEMORY_SHARE))
