"""What an Engine says at start-up: what it chose, and which choices cost speed or memory."""

import logging

from jengine.engine.runtime import Runtime
from jengine.kernels.attention import BLOCKWISE_GPU, SINKS_CHECK_NAME
from jengine.parallel.context import ContextSplit
from jengine.parallel.mesh import WEIGHT_AXES, axes_across_nodes, describe, weight_shards

logger = logging.getLogger(__name__)


def log_choices(runtime: Runtime, split: ContextSplit, recompute: str, tokens: int) -> None:
    model, layout, verdicts = runtime.model, runtime.layout, runtime.kernels.verdicts
    mesh = layout.mesh
    device = mesh.devices.flat[0]
    checks = split.kernel.check_name, split.kernel.variant_check_name(SINKS_CHECK_NAME)
    refused = verdicts is not None and any(use.kernel in checks for use in verdicts.failed)
    attention = BLOCKWISE_GPU if refused else split.kernel
    logger.info(
        "%s on %d x %s (%s): %s, %s attention%s, %s recomputation, %d tokens a micro-batch",
        *(model.name, mesh.size, device.device_kind, describe(mesh.shape), model.dtype),
        *(attention.name, f" by {split.strategy}" if mesh.shape["context"] > 1 else "", recompute, tokens),
    )
    for head_dim, kernel in split.narrower:
        logger.info("%s attention for heads of %d", kernel.name, head_dim)
    if layout.stages > 1:
        logger.info("layers a %s: %s", "stage" if layout.chunks == 1 else "chunk", layout.counts)
    if len(layout.slots) > 1.25 * max(layout.counts):
        logger.warning(
            "the stages' layers differ in kind, or in what is frozen or adapted, so each has room for %d, not %d",
            *(len(layout.slots) * layout.chunks, max(layout.counts) * layout.chunks),
        )
    if split.tensor > 1:
        logger.info(
            "the tensor axis splits %.0f%% of the layers' weights, and gathers the rest", 100 * layout.cut_share()
        )
    for warning in model.architecture.reporting.warnings:
        logger.warning("%s", warning)
    with runtime.kernels.in_force():
        for log in model.architecture.reporting.logs:
            log(device, model.dtype, attention)
    for axis in axes_across_nodes(mesh):
        logger.warning("the %s axis talks in every layer, and here it crosses nodes", axis)
    if weight_shards(mesh) > 1 and (share := layout.unsplit_share()) > 0.1:
        logger.warning(
            "%s divides no axis of %.0f%% of the weights, so every device holds those whole; "
            "move a factor to replica to save memory",
            *(describe({axis: mesh.shape.get(axis, 1) for axis in WEIGHT_AXES}), 100 * share),
        )
