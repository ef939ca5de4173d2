"""A mixture of ungated ReLU² experts beside a shared one. The routed experts may work on narrower, latent rows."""

import functools

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels.experts import Experts, relu_squared
from jengine.kernels.matmul import EXPENSIVE
from jengine.model import Context, LayerOutput, parameter
from jengine_models.layers.basic import Linear, UngatedMLP
from jengine_models.layers.config import DecoderConfig
from jengine_models.layers.moe.config import MoEConfig
from jengine_models.layers.moe.layer import experts_of, route, with_routing
from jengine_models.layers.moe.router import Router


class _UngatedExperts(nnx.Module):
    def __init__(self, width: int, config: MoEConfig, std: float) -> None:
        stack = functools.partial(parameter, config.experts, std=std, adaptable=True, scalable=True)
        self.up_proj = stack(config.expert_width, width, axes=("expert", "mlp", "embed"))
        self.down_proj = stack(width, config.expert_width, axes=("expert", "embed", "mlp"))

    def __call__(self) -> Experts:
        return experts_of(self, "up_proj", "down_proj", relu_squared)


class UngatedMixture(nnx.Module):
    def __init__(self, sizes: DecoderConfig, config: MoEConfig, shared_width: int, *, bias: bool) -> None:
        """The routed experts have no `bias`."""
        self.gate = Router(sizes, config)
        self.experts = _UngatedExperts(config.latent_width or sizes.width, config, sizes.std)
        self.shared_experts = UngatedMLP(sizes.width, shared_width, bias=bias, std=sizes.std)
        if config.latent_width is not None:
            self.fc1_latent_proj = Linear(sizes.width, config.latent_width, bias=bias, std=sizes.std)
            self.fc2_latent_proj = Linear(config.latent_width, sizes.width, bias=bias, std=sizes.std)

    @jax.named_scope("moe")
    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        config, routing = self.gate.config, route(self.gate, x, context)
        mix = functools.partial(context.mix_experts, chosen=routing.chosen, weights=routing.weights)
        if config.latent_width is None:
            y = mix(x, experts=self.experts())
        else:
            latent = mix(self.fc1_latent_proj(x), experts=self.experts())
            y = self.fc2_latent_proj(checkpoint_name(latent, EXPENSIVE))  # Its weight's gradient needs the input.
        return with_routing(y + self.shared_experts(x, context).hidden, routing, context, config)
