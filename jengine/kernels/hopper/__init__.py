"""Mosaic GPU kernels for Hopper cards (H100, H200), in bfloat16."""

import contextlib
import importlib
import os
import re
from typing import Any

import jax
import jax.numpy as jnp

from jengine.errors import require_choice

SWITCH = "JENGINE_HOPPER_KERNELS"
# The widest heads of the usual attention kernel, and of the one that makes a pass for each gradient.
NARROW_HEADS, WIDE_HEADS = 128, 512
# The heads that the norm rotates. From JAX 0.12 on, a store must fill whole cache lines, and half of 64 does not.
ROTATED_WIDTHS = (64, 128) if jax.__version_info__ < (0, 12) else (128,)


# JAX keys its caches on this value, so a layer that was traced under the other setting is traced again.
_switch = jax.make_user_context(True)
# Within `short_blocks(True)`, one card launches its kernels as each of several would, so that it can check them.
short_blocks = jax.make_user_context(False)


def read_switch() -> bool:
    """Whether the environment allows these kernels. An Engine asks once, when it is built."""
    setting = os.environ.get(SWITCH) or "1"
    require_choice(SWITCH, setting, ("0", "1"))
    return setting == "1"


def switched(on: bool) -> contextlib.AbstractContextManager[None]:
    return _switch(on)


def serves(dtype: jnp.dtype, device: Any = None) -> bool:
    """Whether these kernels run on a device, by default that of the mesh being traced for."""
    device = device or jax.sharding.get_abstract_mesh().abstract_device
    is_hopper = re.search(r"\bG?H(100|200|800|20)\b", getattr(device, "device_kind", "")) is not None
    return _switch.value and is_hopper and dtype == jnp.bfloat16 and jax.__version_info__ >= (0, 11, 2)


def load(name: str) -> Any:
    """A kernel's module. Importing Mosaic takes a second, and older JAX lacks parts of it."""
    return importlib.import_module(f"{__name__}.{name}")
