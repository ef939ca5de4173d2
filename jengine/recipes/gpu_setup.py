"""How `jengine.train` and the commands set a GPU up. This module imports no JAX."""

import os

# The share of a GPU's memory that JAX gets. The rest is for NCCL's buffers and CUDA itself. JAX's default is 75%.
MEMORY_SHARE = 0.9


def set_up_gpus() -> None:
    """Set the defaults that JAX reads when it first uses a device. The user's own values stay."""
    # XLA runs a loop from the host. Without a thread for that, a call would wait until the device is done.
    os.environ.setdefault("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "1")
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to have both names set.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(MEMORY_SHARE))
