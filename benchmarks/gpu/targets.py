"""The workloads that are measured, most valuable first, and the speed that each must reach."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpu.variants import VARIANTS


class Target(NamedTuple):
    """The rate must be `ratio` times that of the `peer`, or of jengine's own workload `beside`."""

    ratio: float | None = None
    peer: str | None = None
    beside: str | None = None


TARGETS = {
    "train": Target(0.95, beside="chat"),
    "dense": Target(1.12, "torchtitan"),
    "chat": Target(1.25, "torchtitan"),
    "moe": Target(1.5, "torchtitan"),
    "dense-fp8": Target(1.2, "torchtitan"),
    "lora": Target(1.35, "transformers"),
    "vlm": Target(2.0, "transformers"),
    "hybrid": Target(1.2, "transformers"),
    "sample": Target(5.0, "generate"),
    "short": Target(0.9, beside="chat"),
    "long": Target(),
}
# Variants come last, and the manual leaves them out.
TIMED = TARGETS | {name: Target(beside=variant.workload) for name, variant in VARIANTS.items()}


def ratio(name: str, workloads: Mapping[str, Any]) -> float | None:
    """The measured rate over the one that its target refers to. None unless both are of one source."""
    entry, beside = workloads.get(name), TIMED[name].beside
    if entry is None:
        return None
    if beside is None:
        return entry["peer"] and entry["jengine"] / entry["peer"]
    other = entry.get("beside") or rate_beside(name, entry["source"], workloads)
    return other and entry["jengine"] / other


def rate_beside(name: str, source: str, workloads: Mapping[str, Any]) -> float | None:
    """That of the workload that this one is held to, if it was measured with this source."""
    other = workloads.get(TIMED[name].beside or "")
    return other["jengine"] if other and other["source"] == source else None
