"""What follows from the experts' counts: the batch info, and the update of the routers' selection bias."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jengine.batching.statistics import Statistic, ratio
from jengine.model import Tensors
from jengine.model.info import BatchForwardInfo

COUNTS = "expert_counts"


def load_info(statistics: dict[str, Statistic]) -> BatchForwardInfo:
    """`maxvio` is how far the busiest expert is above the mean, as a share of it, averaged over the layers."""
    counts = statistics[COUNTS].value
    mean = counts.mean(axis=1, dtype=jnp.float32)
    return BatchForwardInfo({COUNTS: counts, "maxvio": ratio(counts.max(axis=1) - mean, mean).mean()})


def update_router_bias(routers: Sequence[str], speed: float) -> optax.GradientTransformationExtraArgs:
    """Move each expert's bias by `speed` towards an even load. `routers` are named in the order of their layers."""

    def update(
        updates: Tensors,
        state: Any,
        params: Any = None,
        *,
        statistics: dict[str, Statistic],
        trainable: Collection[str],
        **_: Any,
    ) -> Any:
        moves = speed * _towards_mean(statistics[COUNTS].value)
        return updates | {
            f"{router}.e_score_correction_bias": moves[layer]
            for layer, router in enumerate(routers)
            if f"{router}.weight" in trainable
        }, state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)


def _towards_mean(counts: jax.Array) -> jax.Array:
    """sign(mean - count) in integers, as float32 cannot tell large counts apart."""
    floor, rest = jnp.divmod(counts.sum(axis=1, keepdims=True), counts.shape[1])
    return jnp.where(counts == floor, rest > 0, jnp.sign(floor - counts)).astype(jnp.float32)
