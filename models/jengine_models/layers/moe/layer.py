"""The mixture of experts that takes an MLP's place, and a decoder that has such layers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.batching.batch import Tokens
from jengine.batching.statistics import Statistic
from jengine.fp8.layer import expert_scales
from jengine.kernels.experts import Activation, Experts, silu_gated
from jengine.kernels.low_rank import LowRank
from jengine.kernels.mlp import sigmoid_gated
from jengine.model import Architecture, Context, LayerOutput, parameter
from jengine.model.checkpoint_map import Spelling, whole
from jengine.model.tensors import Axis
from jengine.parallel.expert import log_expert_kernel
from jengine.transforms.lora import adapter_of
from jengine_models.layers.basic import GatedMLP, Linear
from jengine_models.layers.config import DecoderConfig
from jengine_models.layers.decoder import decoder
from jengine_models.layers.moe.balance import COUNTS, load_info, update_router_bias
from jengine_models.layers.moe.config import MoEConfig
from jengine_models.layers.moe.losses import router_losses
from jengine_models.layers.moe.replay import ROUTES, check_routes
from jengine_models.layers.moe.router import Router, Routing
from jengine_models.layers.prediction import PredictionLayer

_POOLED = "router_loss_scope=microbatch: the router losses and their gradient depend on how Datums share micro-batches"


class ExpertWeights(nnx.Module):
    def __init__(
        self, sizes: DecoderConfig, config: MoEConfig, activation: Activation = silu_gated, rows: Axis = "gate_up"
    ) -> None:
        self.activation = activation
        stack = functools.partial(parameter, config.experts, std=sizes.std, adaptable=True, scalable=True)
        self.gate_up_proj = stack(2 * config.expert_width, sizes.width, axes=("expert", rows, "embed"))
        self.down_proj = stack(sizes.width, config.expert_width, axes=("expert", "embed", "mlp"))

    def __call__(self) -> Experts:
        return experts_of(self, "gate_up_proj", "down_proj", self.activation)


def experts_of(module: nnx.Module, gate_up: str, down: str, activation: Activation) -> Experts:
    """From the module's two tensors of these names, with their adapters or FP8 scales."""

    def update(tensor: str) -> LowRank | None:
        adapter = adapter_of(module, tensor)
        return None if adapter is None else adapter.low_rank()

    weights = getattr(module, gate_up)[...], getattr(module, down)[...]
    return Experts(
        *weights,
        activation=activation,
        gate_up_update=update(gate_up),
        down_update=update(down),
        fp8_scales=expert_scales(module, gate_up, down),
    )


def route(router: Router, x: jax.Array, context: Context) -> Routing:
    return router(x, context.tokens.datum >= 0, context.tokens.layer_inputs.get(ROUTES))


def with_routing(y: jax.Array, routing: Routing, context: Context, config: MoEConfig) -> LayerOutput:
    """The experts' result, with the router's losses, counts and choices."""
    counts = Statistic(routing.picked.sum(axis=0, dtype=jnp.int32))
    return LayerOutput(y, router_losses(routing, context, config), {COUNTS: counts}, {ROUTES: routing.chosen})


class MixtureOfExperts(nnx.Module):
    def __init__(self, sizes: DecoderConfig, config: MoEConfig, *, shared: int = 0) -> None:
        """Every token also runs `shared` experts, which are stored as one wide MLP."""
        self.gate, self.experts = Router(sizes, config), ExpertWeights(sizes, config)
        width = shared * config.expert_width
        self.shared_experts = GatedMLP(sizes.width, width, bias=False, std=sizes.std) if shared else None

    @jax.named_scope("moe")
    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        routing = route(self.gate, x, context)
        y = context.mix_experts(x, routing.chosen, routing.weights, self.experts())
        if self.shared_experts is not None:
            y += self.shared_experts(x, context).hidden
        return with_routing(y, routing, context, self.gate.config)


class MixtureWithGatedExpert(MixtureOfExperts):
    """Every token also runs one shared expert, whose output a sigmoid gate scales."""

    def __init__(self, sizes: DecoderConfig, config: MoEConfig, shared_width: int) -> None:
        super().__init__(sizes, config)
        self.shared_expert = GatedMLP(sizes.width, shared_width, bias=False, std=sizes.std)
        self.shared_expert_gate = Linear(sizes.width, 1, bias=False, std=sizes.std)

    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        routed = super().__call__(x, context)
        shared = sigmoid_gated(self.shared_expert(x, context).hidden, self.shared_expert_gate(x))
        return dataclasses.replace(routed, hidden=routed.hidden + shared)


def moe_decoder(
    sizes: DecoderConfig,
    config: MoEConfig,
    layers: Sequence[nnx.Module],
    rope: Callable[[Tokens], Any],
    *,
    embedding: nnx.Module | None = None,
    head: nnx.Module | None = None,
) -> Architecture:
    paths = {layer: _router_path(layer) for layer in set(layers)}
    sparse = [n for n, layer in enumerate(layers) if paths[layer]]
    routers = [f"model.layers.{n}.{paths[layers[n]]}" for n in sparse]
    architecture = decoder(sizes, layers, rope, top_k=config.top_k, embedding=embedding, head=head)
    if not routers:
        return architecture
    # A sampler runs no predictor, and so records no route for it.
    sampled = sum(not isinstance(layer, PredictionLayer) for layer in layers)
    recorded = [n for n in sparse if n < sampled]
    check = functools.partial(check_routes, config, recorded, sampled, len(layers))
    routed_width = config.latent_width or sizes.width
    # As `Experts.widths` gives them, since the kernel is checked under those.
    widths = (routed_width, config.expert_width, *([] if config.gated else [config.expert_width]))
    return architecture.replace(
        routed_width=routed_width,
        auxiliary_gradient=bool(config.balance_coef or config.z_coef),
        layer_inputs={ROUTES: check} if recorded else {},
        links={"router_bias": update_router_bias(routers, config.sigmoid.bias_speed)} if config.sigmoid else {},
        post_batch_info=load_info,
        spellings=_spellings,
        warnings=[_POOLED] if config.scope == "microbatch" else [],
        logs=[functools.partial(log_expert_kernel, widths)],
    )


def _router_path(layer: nnx.Module) -> str | None:
    return next((".".join(map(str, path)) for path, node in nnx.iter_graph(layer) if isinstance(node, Router)), None)


def _spellings(name: str, shape: tuple[int, ...]) -> list[Spelling]:
    """Experts are usually stored a matrix at a time, and otherwise fused, as here."""
    prefix, _, tensor = name.rpartition(".")
    if not prefix.endswith(".experts"):
        return [whole(name)]
    parts = ("gate_proj", "up_proj") if tensor == "gate_up_proj" else (tensor,)
    return [by_expert(prefix, parts, shape), whole(name)]


def by_expert(prefix: str, parts: Sequence[str], shape: tuple[int, ...]) -> Spelling:
    """Each expert's rows are those of the named `parts`, in turn."""
    rows = shape[1] // len(parts)
    return {
        f"{prefix}.{expert}.{part}.weight": (expert, slice(n * rows, (n + 1) * rows))
        for expert in range(shape[0])
        for n, part in enumerate(parts)
    }
