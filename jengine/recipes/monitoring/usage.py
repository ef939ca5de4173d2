"""How much of the machine a step used."""

import resource
import sys
from typing import Any

from jax.sharding import Mesh

from jengine import cards


def speed(flops_per_second: float, mesh: Mesh, peak_tflops: float | None) -> dict[str, float | None]:
    kind = mesh.devices.flat[0].device_kind
    tflops = flops_per_second / mesh.size / 1e12
    peak = peak_tflops or cards.peak_tflops(kind)
    return {"tflops_per_device": tflops, "mfu": peak and tflops / peak}


def memory(devices: list[Any]) -> dict[str, float | None]:
    """The peak memory so far of this process, and of its fullest device. A CPU device reports nothing."""
    peaks = [stats["peak_bytes_in_use"] for device in devices if (stats := device.memory_stats())]
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"device_memory_gib": max(peaks) / cards.GIB if peaks else None, "host_memory_gib": host / cards.GIB}
