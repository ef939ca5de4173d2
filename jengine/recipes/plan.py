"""What a config will need on a number of 80 GB GPUs."""

import logging
from typing import Any

from jengine.errors import ConfigError
from jengine.parallel.mesh import resolve_sizes
from jengine.planning.memory import memory
from jengine.planning.run import Run
from jengine.planning.search import alternatives
from jengine.planning.traffic import traffic
from jengine.recipes.config import Config
from jengine.recipes.setup import open_model

logger = logging.getLogger(__name__)
GIB = 2**30
# What an "80 GB" card offers, and the share of it that leaves room for NCCL's buffers and for fragments.
CARD_BYTES, USABLE_SHARE = 79.1 * GIB, 0.9
MAX_DEVICES, MAX_SAMPLES = 2**14, 2**16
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
    sizes = resolve_sizes(config.mesh.model_dump(), devices)
    without_gpu = {"dtype": config.model.dtype or "bfloat16", "kernels": "auto"}
    model = open_model(config.model.model_copy(update=without_gpu), pretrained=False)
    if model.architecture.encoder:
        logger.warning("the plan counts the vision tower's weights, but not its activations or traffic")
    settings = train.microbatch_tokens, train.recompute, train.pipeline_chunks, train.context_strategy
    # A sample's last token is only a target.
    run = Run(model, sizes, train.batch_size, config.data.max_length - 1, *settings)
    fitting = alternatives(run, devices, USABLE_SHARE * CARD_BYTES)[:_LISTED]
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
        "fits": sum(parts.values()) <= USABLE_SHARE * CARD_BYTES,
        "bubble": round(run.bubble, 4),
        "sent_bytes": traffic(run),
    }
