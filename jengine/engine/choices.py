"""What an Engine says at start-up: what it chose, and which choices cost speed or memory."""

import logging

from jengine.kernels.attention import BLOCKWISE_GPU
from jengine.kernels.gate import Verdicts, judged_by
from jengine.model import Model
from jengine.parallel.context import ContextSplit
from jengine.parallel.layout import WeightLayout
from jengine.parallel.mesh import WEIGHT_AXES, axes_across_nodes, describe, weight_shards

logger = logging.getLogger(__name__)


def log_choices(
    model: Model, layout: WeightLayout, split: ContextSplit, recompute: str, tokens: int, verdicts: Verdicts | None
) -> None:
    mesh, device = layout.mesh, layout.mesh.devices.flat[0]
    refused = verdicts is not None and any(use.kernel == split.kernel.check_name for use in verdicts.failed)
    attention = BLOCKWISE_GPU if refused else split.kernel
    logger.info(
        "%s on %d x %s (%s): %s, %s attention%s, %s recomputation, %d tokens a micro-batch",
        *(model.name, mesh.size, device.device_kind, describe(mesh.shape), model.dtype),
        *(attention.name, f" by {split.strategy}" * (split.shards > 1), recompute, tokens),
    )
    if layout.stages > 1:
        logger.info("layers a %s: %s", "stage" if layout.chunks == 1 else "chunk", layout.counts)
    if len(layout.slots) > 1.25 * max(layout.counts):
        logger.warning(
            "the stages' layers differ in kind, or in what is frozen or adapted, so each has room for %d, not %d",
            *(len(layout.slots) * layout.chunks, max(layout.counts) * layout.chunks),
        )
    for warning in model.architecture.warnings:
        logger.warning("%s", warning)
    with judged_by(verdicts):
        for log in model.architecture.logs:
            log(device, model.dtype, attention)
    for axis in axes_across_nodes(mesh):
        logger.warning("the %s axis talks in every layer, and here it crosses nodes", axis)
    if weight_shards(mesh) > 1 and (share := layout.unsplit_share()) > 0.1:
        logger.warning(
            "%s divides no axis of %.0f%% of the weights, so every device holds those whole; "
            "move a factor to replica to save memory",
            *(describe({axis: mesh.shape[axis] for axis in WEIGHT_AXES}), 100 * share),
        )
