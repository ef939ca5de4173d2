"""A router with a norm in front, and a learned factor on each expert's weight."""

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.kernels.norm import rms_norm
from jengine.kernels.routes import one_hot
from jengine.model import Context, parameter
from jengine_models.layers.config import DecoderConfig
from jengine_models.layers.moe.config import MoEConfig
from jengine_models.layers.moe.layer import route
from jengine_models.layers.moe.router import Router, Routing


class ScaledRouter(nnx.Module):
    def __init__(self, sizes: DecoderConfig, config: MoEConfig) -> None:
        self.eps = sizes.eps
        self.proj = Router(sizes, config)
        self.scale = parameter(sizes.width, mean=1.0, float32=True)
        self.per_expert_scale = parameter(config.experts, mean=1.0, float32=True)

    def __call__(self, x: jax.Array, context: Context) -> Routing:
        normed = rms_norm(x.astype(jnp.float32), self.scale[...] * x.shape[1] ** -0.5, self.eps)
        routing, factors = route(self.proj, normed, context), self.per_expert_scale[...]
        own = jnp.where(one_hot(routing.chosen, len(factors)), factors[None, None], 0.0).sum(axis=2)
        return routing._replace(weights=routing.weights * own)
