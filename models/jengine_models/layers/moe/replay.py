"""Recorded routes, which a Datum may carry so that training repeats the sampler's choices."""

from collections.abc import Sequence

import numpy as np

from jengine.batching.samples import refuse
from jengine.errors import DatumError
from jengine_models.layers.moe.config import MoEConfig

ROUTES = "routed_experts"


def check_routes(config: MoEConfig, sparse: Sequence[int], depth: int, total: int, routes: np.ndarray) -> np.ndarray:
    """[tokens, total layers, k] ids, from those of the first `depth` layers or of the `sparse` ones alone."""
    if routes.dtype.kind not in "iu" or routes.shape[1:] not in ((depth, config.top_k), (len(sparse), config.top_k)):
        layers = " or ".join(map(str, sorted({len(sparse), depth})))
        raise DatumError(
            f"{ROUTES}: expected integers of shape [tokens, {layers} layers, {config.top_k}], "
            f"got {routes.dtype} of shape {list(routes.shape)}"
        )
    own = routes[:, sparse] if routes.shape[1] == depth else routes
    refuse(ROUTES, own, (own < -1) | (own >= config.experts), f"an expert from 0 to {config.experts - 1}, or -1")
    ordered = np.sort(own, axis=2)
    repeated = (ordered[..., 1:] == ordered[..., :-1]).any(axis=2) | (ordered[..., 0] < 0)
    refuse(ROUTES, own, repeated & (ordered[..., -1] >= 0), "different experts, or -1 for all of a layer's")
    whole = np.full((len(routes), total, config.top_k), -1, np.int16 if config.experts <= 2**15 else np.int32)
    whole[:, sparse] = own
    return whole
