"""What `jengine plan` prints."""

import shlex
from collections.abc import Mapping
from typing import Any

from jengine.cards import CARDS, GIB
from jengine.cli.terminal import plain
from jengine.parallel.mesh import describe
from jengine.recipes.gpu_setup import MEMORY_SHARE

# What JAX takes of a card unless told otherwise.
_DEFAULT_SHARE = 0.75
Figures = Mapping[str, Any]


def plan_text(figures: Figures) -> str:
    strategy, usable = figures["context_strategy"], figures["usable_bytes"]
    verdict = "It fits" if figures["fits"] else "It does not fit"
    lines = [
        f"{plain(figures['model'])} on {figures['devices']} device(s): {describe(figures['mesh'])}, "
        f"{figures['recompute']} recomputation{f', attention by {strategy}' if strategy else ''}",
        f"A step is {figures['microbatches']} micro-batch(es) of {figures['microbatch_tokens']:,} tokens a data shard.",
        *_table("Memory a device", figures["memory_bytes"]),
        f"{verdict} {_card(figures)}, of which {usable / GIB:.1f} GiB can be used.",
    ]
    if figures["fits"] and sum(figures["memory_bytes"].values()) > _DEFAULT_SHARE / MEMORY_SHARE * usable:
        lines.append(f"Outside jengine train, set XLA_PYTHON_CLIENT_MEM_FRACTION={MEMORY_SHARE}; JAX takes 75%.")
    if figures["host_bytes"]:
        lines += _table("Host memory for a device", figures["host_bytes"])
    lines += _table("Sent by a device in a step", figures["sent_bytes"])
    lines += ["", f"Pipeline bubble: {figures['bubble']:.1%}, with the layers cut as {figures['layers']}", ""]
    return "\n".join([*lines, *_meshes(figures), *_changes(figures)])


def _card(figures: Figures) -> str:
    if figures["gpu_memory_gib"] is not None:
        return f"a card of {figures['gpu_memory_gib']:g} GiB"
    size = CARDS[figures["gpu"]].memory_gb
    return f"{'an' if size == 80 else 'a'} {size} GB card ({figures['gpu']})"


def _meshes(figures: Figures) -> list[str]:
    if not figures["meshes_that_fit"]:
        return [
            "No mesh fits."
            if figures["changes_that_fit"]
            else "No mesh fits: use more devices, or a lower data.max_length and micro-batch."
        ]
    lines = ["Meshes that fit, least wasteful first (GiB held, bubble, GiB sent):"]
    for other in figures["meshes_that_fit"]:
        held, sent = _gib(other["memory_bytes"]), _gib(other["sent_bytes"])
        lines.append(f"  {held:5.1f} {other['bubble']:6.1%} {sent:9.1f}  {_overrides(other, figures)}")
    return lines


def _changes(figures: Figures) -> list[str]:
    lines = [
        f"  {_gib(other['memory_bytes']):5.1f} {_gib(other['host_bytes']):7.1f}  {shlex.join(other['overrides'])}"
        for other in figures["changes_that_fit"]
    ]
    return (
        ["", "Changes that fit on this mesh, closest to the config first (GiB held, GiB on the host):", *lines]
        if lines
        else []
    )


def _gib(parts: Mapping[str, int]) -> float:
    return sum(parts.values()) / GIB


def _table(title: str, parts: Mapping[str, int]) -> list[str]:
    rows = {**parts, "total": sum(parts.values())}
    return ["", f"{title:<28}{'GiB':>9}", *(f"  {name:<26}{size / GIB:9.1f}" for name, size in rows.items())]


def _overrides(other: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """The words to add to the command line."""
    axes = dict.fromkeys([*other["mesh"], *given["mesh"]]) or ["data"]
    words = [f"mesh.{axis}={other['mesh'].get(axis, 1)}" for axis in axes]
    if other["recompute"] != given["recompute"]:
        words.append(f"train.recompute={other['recompute']}")
    if "pipeline" in other["mesh"] and other["pipeline_chunks"] != given["pipeline_chunks"]:
        words.append(f"train.pipeline_chunks={other['pipeline_chunks']}")
    return " ".join(words)
