"""The router's losses, as terms of the loss's numerator.

Each Datum adds its weight sum times its own loss, so the total does not depend on how Datums are batched.
"""

import jax
import jax.numpy as jnp

from jengine.batching.statistics import ratio
from jengine.model import Context, Tensors
from jengine_models.layers.moe.config import MoEConfig
from jengine_models.layers.moe.router import Routing


def router_losses(routing: Routing, context: Context, config: MoEConfig) -> Tensors:
    """Over T tokens with counts c, balance is Σₑ (E·cₑ / (k·T)) · mean(shareₑ), and z is mean(logsumexp(logits)²)."""
    real = context.tokens.datum >= 0
    tokens = context.total(real, config.scope).astype(jnp.float32)
    # A token's part in its Datum's mean, times the Datum's weight sum. Only its own shard counts it.
    parts = jnp.where(real, ratio(context.total(context.tokens.weights, config.scope), tokens), 0.0)
    balance = z = jnp.zeros((), jnp.float32)
    if config.balance_coef:
        counts = context.total(routing.picked, config.scope)
        loads = ratio((counts * routing.shares).sum(axis=1), tokens) * (config.experts / config.top_k)
        balance = config.balance_coef * (parts * loads).sum()
    if config.z_coef:
        z = config.z_coef * (parts * jnp.square(jax.nn.logsumexp(routing.logits, axis=1))).sum()
    return {"balance_loss": balance, "z_loss": z}
