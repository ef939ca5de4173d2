"""`jengine plan`: what a config will need on a number of 80 GB GPUs."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from jengine.cards import H100
from jengine.cli.terminal import plain
from jengine.errors import ConfigError
from jengine.kernels.attention import attention_on
from jengine.parallel.mesh import describe, resolve_sizes
from jengine.planning.memory import memory
from jengine.planning.run import Run
from jengine.planning.search import alternatives, with_fitting_tokens
from jengine.planning.traffic import traffic
from jengine.recipes.config.schema import Config
from jengine.recipes.gpu_setup import MEMORY_SHARE
from jengine.recipes.open_model import open_model

GIB = 2**30
CARD_BYTES = 79.1 * GIB  # What an "80 GB" card offers.
USABLE_BYTES = MEMORY_SHARE * CARD_BYTES
# What JAX takes of a card unless told otherwise.
_DEFAULT_SHARE = 0.75
MAX_DEVICES = 2**14
MAX_SAMPLES = 2**16
_LISTED = 5


def plan(config: Config, devices: int) -> dict[str, Any]:
    """Reads only the model's config.json, and takes every sample to have `data.max_length` tokens."""
    train = config.train
    for setting, value, most in (
        ("--devices", devices, MAX_DEVICES),
        ("train.batch_size", train.batch_size, MAX_SAMPLES),
    ):
        if not 0 < value <= most:
            raise ConfigError(f"{setting}: plan takes 1 to {most:,}, got {value}")
    if (train.microbatch_tokens or math.inf) < config.data.max_length - 1:
        raise ConfigError(
            f"a sample of data.max_length={config.data.max_length} tokens does not fit "
            f"train.microbatch_tokens={train.microbatch_tokens}; raise that, or lower data.max_length"
        )
    sizes = resolve_sizes(config.mesh.model_dump(), devices)
    without_gpu = {"dtype": config.model.dtype or "bfloat16", "kernels": "auto"}
    model = open_model(config.model.model_copy(update=without_gpu), pretrained=False)
    settings = train.microbatch_tokens, train.recompute, train.pipeline_chunks, train.context_strategy
    kernel_for = functools.partial(attention_on, H100, packing=train.packing)
    # A sample's last token is only a target.
    run = Run(model, sizes, train.batch_size, config.data.max_length - 1, *settings, kernel_for=kernel_for)
    fitting = alternatives(run, devices, USABLE_BYTES)[:_LISTED]
    run = with_fitting_tokens(run, USABLE_BYTES)
    return {"model": model.name, "devices": devices, **_figures(run), "meshes_that_fit": [*map(_figures, fitting)]}


def _figures(run: Run) -> dict[str, Any]:
    parts = memory(run)
    return {
        "mesh": {axis: size for axis, size in run.sizes.items() if size > 1},
        "recompute": run.recompute,
        "pipeline_chunks": run.pipeline_chunks,
        "context_strategy": run.split.strategy if run.split.shards > 1 else None,
        "layers": run.layout.counts,
        "microbatch_tokens": run.tokens,
        "microbatches": run.microbatches,
        "memory_bytes": parts,
        "fits": sum(parts.values()) <= USABLE_BYTES,
        "bubble": round(run.bubble, 4),
        "sent_bytes": traffic(run),
    }


def plan_text(figures: Mapping[str, Any]) -> str:
    total = sum(figures["memory_bytes"].values())
    strategy = figures["context_strategy"]
    verdict = "It fits" if figures["fits"] else "It does not fit"
    lines = [
        f"{plain(figures['model'])} on {figures['devices']} device(s): {describe(figures['mesh'])}, "
        f"{figures['recompute']} recomputation{f', attention by {strategy}' if strategy else ''}",
        f"A step is {figures['microbatches']} micro-batch(es) of {figures['microbatch_tokens']:,} tokens a data shard.",
        *_table("Memory a device", figures["memory_bytes"]),
        f"{verdict} an 80 GB card, of which {USABLE_BYTES / GIB:.1f} GiB can be used.",
    ]
    if figures["fits"] and total > _DEFAULT_SHARE * CARD_BYTES:
        lines.append(f"Outside jengine train, set XLA_PYTHON_CLIENT_MEM_FRACTION={MEMORY_SHARE}; JAX takes 75%.")
    lines += _table("Sent by a device in a step", figures["sent_bytes"])
    lines += ["", f"Pipeline bubble: {figures['bubble']:.1%}, with the layers cut as {figures['layers']}", ""]
    if not figures["meshes_that_fit"]:
        return "\n".join([*lines, "No mesh fits: use more devices, or a lower data.max_length and micro-batch."])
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
    if other["recompute"] != given["recompute"]:
        words.append(f"train.recompute={other['recompute']}")
    if "pipeline" in other["mesh"] and other["pipeline_chunks"] != given["pipeline_chunks"]:
        words.append(f"train.pipeline_chunks={other['pipeline_chunks']}")
    return " ".join(words)
