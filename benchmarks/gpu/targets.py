"""The workloads that are measured, most valuable first, and the speed that each must reach."""

from collections.abc import Mapping
from typing import Any, NamedTuple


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


def ratio(name: str, workloads: Mapping[str, Any]) -> float | None:
    """The measured rate over the one that its target refers to. None unless both are of one source."""
    entry, beside = workloads.get(name), TARGETS[name].beside
    if entry is None:
        return None
    if beside is None:
        return entry["peer"] and entry["jengine"] / entry["peer"]
    other = workloads.get(beside)
    return entry["jengine"] / other["jengine"] if other and other["source"] == entry["source"] else None


def furthest(workloads: Mapping[str, Any]) -> str:
    """The training workload that is furthest below its target, or `dense` while no ratio is known."""
    shares = {
        name: found / target.ratio
        for name, target in TARGETS.items()
        if name not in ("train", "sample") and target.ratio and (found := ratio(name, workloads))
    }
    return min(shares, key=shares.__getitem__, default="dense")
