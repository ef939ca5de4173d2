"""The text that `jengine plan` and `jengine verify` print."""

from collections.abc import Mapping
from typing import Any

from jengine.cli.terminal import plain
from jengine.parallel.mesh import describe
from jengine.recipes.plan import CARD_BYTES, GIB, USABLE_SHARE
from jengine.recipes.verify import Verdict

# What JAX takes of a card unless told otherwise.
_DEFAULT_SHARE = 0.75


def plan_text(figures: Mapping[str, Any]) -> str:
    total, strategy = sum(figures["memory_bytes"].values()), figures["context_strategy"]
    verdict = "It fits" if figures["fits"] else "It does not fit"
    lines = [
        f"{plain(figures['model'])} on {figures['devices']} device(s): {describe(figures['mesh'])}, "
        f"{figures['recompute']} recomputation{f', attention by {strategy}' if strategy else ''}",
        f"A step is {figures['microbatches']} micro-batch(es) of {figures['microbatch_tokens']:,} tokens a data shard.",
        *_table("Memory a device", figures["memory_bytes"]),
        f"{verdict} an 80 GB card, of which {USABLE_SHARE * CARD_BYTES / GIB:.1f} GiB can be used.",
    ]
    if figures["fits"] and total > _DEFAULT_SHARE * CARD_BYTES:
        lines.append(f"Outside jengine train, set XLA_PYTHON_CLIENT_MEM_FRACTION={USABLE_SHARE}; JAX takes 75%.")
    lines += _table("Sent by a device in a step", figures["sent_bytes"])
    lines += ["", f"Pipeline bubble: {figures['bubble']:.1%}, with the layers cut as {figures['layers']}", ""]
    if not figures["meshes_that_fit"]:
        return "\n".join([*lines, "No mesh fits: use more devices, or a lower train.microbatch_tokens."])
    lines.append("Meshes that fit, least wasteful first (GiB held, bubble, GiB sent):")
    for other in figures["meshes_that_fit"]:
        held, sent = (sum(other[name].values()) / GIB for name in ("memory_bytes", "sent_bytes"))
        lines.append(f"  {held:5.1f} {other['bubble']:6.1%} {sent:9.1f}  {_overrides(other, figures)}")
    return "\n".join(lines)


def _table(title: str, parts: Mapping[str, int]) -> list[str]:
    rows = {**parts, "total": sum(parts.values())}
    return ["", f"{title:<28}{'GiB':>9}", *(f"  {name:<26}{size / GIB:9.1f}" for name, size in rows.items())]


def _overrides(other: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """The words to add to the command line."""
    axes = dict.fromkeys([*other["mesh"], *given["mesh"]]) or ["data"]
    words = [f"mesh.{axis}={other['mesh'].get(axis, 1)}" for axis in axes]
    words += [f"train.recompute={other['recompute']}"] * (other["recompute"] != given["recompute"])
    if "pipeline" in other["mesh"] and other["pipeline_chunks"] != given["pipeline_chunks"]:
        words.append(f"train.pipeline_chunks={other['pipeline_chunks']}")
    return " ".join(words)


def verdict_text(verdict: Verdict) -> str:
    lines = [f"{verdict.samples} sample(s) on {verdict.layouts[0]}, against one at a time on {verdict.layouts[1]}"]
    lines.append(f"{'Relative difference':<20}{'largest':>9}{'rms':>9}")
    for name, found in verdict.differences.items():
        where = plain(found[verdict.measure].where)
        lines.append(f"  {name:<18}{found['largest'].size:9.1e}{found['rms'].size:9.1e}  {where}".rstrip())
    outcome = "PASSED" if verdict.passed else "FAILED"
    return "\n".join([*lines, f"{outcome}: the limit on the {verdict.measure} difference is {verdict.tolerance:g}"])
