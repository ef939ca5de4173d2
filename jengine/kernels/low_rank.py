"""An adapter's update of a matrix. It is not added to the weight, where bfloat16 would round a small one away."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels.matmul import EXPENSIVE, product


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """An [out, in] weight, or each expert's, acts as W + scale · B·A."""

    a: jax.Array  # [rank, in], or [experts, rank, in]
    b: jax.Array  # [out, rank], or [experts, out, rank]
    scale: float = dataclasses.field(metadata={"static": True})

    def scaled(self, x: jax.Array) -> jax.Array:
        return (self.scale * x.astype(jnp.float32)).astype(x.dtype)


def narrowed(x: jax.Array, updates: Sequence[LowRank]) -> list[jax.Array]:
    """Each update's scale · x·Aᵀ. They share one product, since its cost is that of reading `x`."""
    joined = product(x, jnp.concatenate([update.a for update in updates]))
    ends = list(itertools.accumulate(len(update.a) for update in updates))
    parts = zip(updates, jnp.split(joined, ends[:-1], axis=1), strict=True)
    return [checkpoint_name(update.scaled(part), EXPENSIVE) for update, part in parts]
