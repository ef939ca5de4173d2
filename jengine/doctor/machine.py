"""The card, the driver and the libraries, and what the cases would miss here."""

import csv
import importlib.util
import os
import platform
import subprocess
from typing import Any

import jax
import jax.numpy as jnp

from jengine import installation
from jengine.doctor.cases import Figures
from jengine.errors import require
from jengine.kernels import fp8, hopper, jla
from jengine.kernels.attention import cudnn_obstacle, te_obstacle

_LIBRARIES = ("nvidia-nccl-cu12", "nvidia-nccl-cu13", "flax", "optax", "orbax-checkpoint", "transformers", "jengine")
# The width of the heads, and whether they are packed.
_CUDNN_NEEDS = {
    "cudnn": (128, False),
    "packed cudnn": (128, True),
    "wide cudnn": (256, True),
    "latent cudnn": (192, False),
}


def describe() -> Figures:
    device, listed = jax.local_devices()[0], _ask_driver()
    limit = (device.memory_stats() or {}).get("bytes_limit")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "devices": jax.local_device_count(),
        "compute_capability": getattr(device, "compute_capability", None),
        "memory_gib": limit and round(limit / 2**30, 1),  # What JAX may take.
        "driver": listed.get("driver_version"),
        "cuda": device.client.platform_version.split("\n")[-1] if device.platform == "gpu" else None,
        "exclusive": device.platform == "gpu" and listed.get("compute_mode") == "Exclusive_Process",
        "cores": cores,
        "python": platform.python_version(),
        "libraries": installation.versions(*installation.KERNEL_LIBRARIES, *_LIBRARIES),
        "lacks": lacks(device, listed),
    }


def lacks(device: Any, listed: dict[str, str]) -> dict[str, str]:
    """For each need of a case that this machine does not meet, the reason."""
    found = {}
    if jax.local_device_count() == 1:
        found["devices"] = "needs several devices"
    if device.platform != "gpu":
        # A card that JAX was not told to leave alone, and does not use, is the fault that `card` reports.
        unused = listed and os.environ.get("JAX_PLATFORMS") != "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
        needs = ["gpu", "hopper", *_CUDNN_NEEDS, "fp8", "te", "deltanet"] + ([] if unused else ["driver"])
        return found | dict.fromkeys(needs, "needs an NVIDIA GPU")
    bfloat16 = jnp.dtype(jnp.bfloat16)
    if not (hopper.read_switch() and hopper.serves(bfloat16, device)):
        found["hopper"] = f"needs a Hopper card, JAX 0.11.2 or later, and {hopper.SWITCH} other than 0"
    if obstacle := found.get("hopper") or jla.delta_rule_obstacle(bfloat16, 128, 128, device):
        found["deltanet"] = obstacle
    for need, (head_dim, packing) in _CUDNN_NEEDS.items():
        if obstacle := cudnn_obstacle(device, bfloat16, head_dim, packing):
            found[need] = obstacle
    if not fp8.has_hardware(device):
        found["fp8"] = "needs a GPU from Ada on"
    if not importlib.util.find_spec("transformer_engine_jax"):
        found["te"] = "needs the te extra"
    elif obstacle := te_obstacle(device, bfloat16, 128, packing=True):
        found["te"] = obstacle
    return found


def check(_: str) -> Figures:
    """JAX uses the card that the driver lists, and can tell its memory."""
    device = jax.local_devices()[0]
    require(
        device.platform == "gpu",
        f"the driver lists {_ask_driver().get('name')}, but JAX runs on the {device.platform}; "
        "install jengine's cuda13 or cuda12 extra",
    )
    require(device.memory_stats().get("bytes_limit", 0) > 2**30, "JAX may take less than 1 GiB of the card")
    ones = jnp.ones((512, 512), jnp.bfloat16)
    require((ones @ ones == 512).all(), "a product of ones is wrong")
    return {}


def _ask_driver() -> dict[str, str]:
    """What nvidia-smi says of the first card. Empty where there is no driver or no card."""
    fields = ("name", "driver_version", "compute_mode")
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {}
    return dict(zip(fields, next(csv.reader(lines, skipinitialspace=True), []), strict=False))
