"""A mixture of experts with biases in the router and in every expert, and a clamped SwiGLU."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.kernels.experts import Experts
from jengine.kernels.matmul import product
from jengine.kernels.routes import one_hot
from jengine.model import Context, LayerOutput, parameter
from jengine_models.layers.config import DecoderConfig
from jengine_models.layers.moe.config import MoEConfig
from jengine_models.layers.moe.layer import ExpertWeights, route, with_routing
from jengine_models.layers.moe.router import Router


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """An Activation whose gate and up values alternate."""

    alpha: float
    limit: float

    def __call__(self, projected: jax.Array) -> jax.Array:
        pairs = projected.astype(jnp.float32).reshape(*projected.shape[:-1], -1, 2)
        gate = jnp.minimum(pairs[..., 0], self.limit)
        up = jnp.clip(pairs[..., 1], -self.limit, self.limit)
        return (up + 1) * gate * jax.nn.sigmoid(self.alpha * gate)


class _BiasedExperts(ExpertWeights):
    def __init__(self, sizes: DecoderConfig, config: MoEConfig, activation: ClampedSwiGLU) -> None:
        super().__init__(sizes, config, activation, "gate_up_pairs")
        self.gate_up_proj_bias = parameter(config.experts, 2 * config.expert_width, axes=("expert", "bias"))
        # Every shard holds these for all experts, and adds them after the rows have come back.
        self.down_proj_bias = parameter(config.experts, sizes.width, axes=(None, "bias"))

    def __call__(self) -> Experts:
        return dataclasses.replace(super().__call__(), gate_up_bias=self.gate_up_proj_bias[...])


class BiasedMixture(nnx.Module):
    def __init__(self, sizes: DecoderConfig, config: MoEConfig, activation: ClampedSwiGLU) -> None:
        self.router = Router(sizes, config, bias=True)
        self.experts = _BiasedExperts(sizes, config, activation)

    @jax.named_scope("moe")
    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        config, routing = self.router.config, route(self.router, x, context)
        y = context.mix_experts(x, routing.chosen, routing.weights, self.experts())
        shares = jnp.where(one_hot(routing.chosen, config.experts), routing.weights[..., None], 0.0).sum(axis=1)
        y += product(shares.astype(x.dtype), self.experts.down_proj_bias[...].T)
        return with_routing(y, routing, context, config)
