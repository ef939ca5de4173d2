"""A sandwich decoder whose embedding gives each layer an input of its own, and whose layers may have experts too."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels.experts import gelu_gated
from jengine.kernels.matmul import EXPENSIVE
from jengine.kernels.mlp import geglu
from jengine.model import AttentionSpec, Context, LayerOutput, buffer, look_up, parameter
from jengine_models.layers.basic import Linear, RMSNorm, scaled
from jengine_models.layers.config import DecoderConfig
from jengine_models.layers.moe.config import MoEConfig
from jengine_models.layers.moe.layer import ExpertWeights, with_routing
from jengine_models.layers.moe.scaled_router import ScaledRouter
from jengine_models.layers.sandwich import SandwichLayer, ScaledEmbedding, rows_scaled
from jengine_models.layers.shared_attention import SharedAttention, nothing_lent

_INPUT = "per-layer input"


class PerLayerTable(NamedTuple):
    rows: int
    width: int  # For each layer.


class _PerLayerInputs(nnx.Module):
    def __init__(self, config: DecoderConfig, table: PerLayerTable) -> None:
        self.width, self.pad_id = table.width, config.pad_id
        self.weight = parameter(table.rows, config.depth * table.width, std=config.std, axes=("vocab",))

    def __call__(self, context: Context) -> jax.Array:
        """An image's tokens read the pad token's row."""
        ids, media_rows = context.tokens.input_ids, context.tokens.media_rows
        if media_rows is not None and self.pad_id is not None:
            ids = jnp.where(media_rows >= 0, self.pad_id, ids)
        rows = rows_scaled(look_up(self, "weight", ids, self.pad_id), self.width**0.5, context.dtype)
        return rows.reshape(len(ids), -1, self.width)


class PerLayerEmbedding(ScaledEmbedding):
    def __init__(self, config: DecoderConfig, table: PerLayerTable | None, lent: Mapping[str, AttentionSpec]) -> None:
        """`lent` has the attention of each kind of layer that shares its keys."""
        super().__init__(config)
        self.lent, self.has_table = tuple(lent.items()), table is not None
        if table is not None:
            self.embed_tokens_per_layer = _PerLayerInputs(config, table)
            outputs = config.depth * table.width
            self.per_layer_model_projection = Linear(config.width, outputs, bias=False, std=config.std, scalable=False)
            self.per_layer_projection_norm = RMSNorm(table.width, config.eps)

    def __call__(self, context: Context) -> LayerOutput:
        x = self.rows(context)
        carried = {name: y for kind, spec in self.lent for name, y in nothing_lent(kind, spec, context).items()}
        if not self.has_table:
            return LayerOutput(x, carried=carried)
        looked_up = self.embed_tokens_per_layer(context)
        projected = scaled(self.per_layer_model_projection(context.with_images(x)), x.shape[1] ** -0.5)
        inputs = looked_up + self.per_layer_projection_norm(projected.reshape(looked_up.shape))
        return LayerOutput(x, carried=carried, by_layer={_INPUT: scaled(inputs, 2**-0.5)})


class ScaledLayer(SandwichLayer):
    """It ends by multiplying with a stored number. Experts run beside its MLP, each side with its own norms."""

    def __init__(
        self, config: DecoderConfig, attention: SharedAttention, table: PerLayerTable | None, moe: MoEConfig | None
    ) -> None:
        super().__init__(config, attention.kind, attention)
        self.layer_scalar = buffer(1, value=1.0)
        self.has_input, self.moe = table is not None, moe
        if table is not None:
            self.per_layer_input_gate = Linear(config.width, table.width, bias=False, std=config.std)
            self.per_layer_projection = Linear(table.width, config.width, bias=False, std=config.std)
            self.post_per_layer_input_norm = RMSNorm(config.width, config.eps)
        if moe is not None:
            self.router, self.experts = ScaledRouter(config, moe), ExpertWeights(config, moe, gelu_gated)
            self.post_feedforward_layernorm_1 = RMSNorm(config.width, config.eps)
            self.pre_feedforward_layernorm_2 = RMSNorm(config.width, config.eps)
            self.post_feedforward_layernorm_2 = RMSNorm(config.width, config.eps)

    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        output = super().__call__(x, context)
        x = output.hidden
        if self.has_input:
            gated = geglu(self.per_layer_input_gate(x), context.carried[_INPUT])
            x += self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return dataclasses.replace(output, hidden=(x * self.layer_scalar[...][None]).astype(x.dtype))

    @property
    def dense(self) -> bool:
        return self.moe is None

    def feed_forward(self, normed: jax.Array, residual: jax.Array, context: Context) -> LayerOutput:
        dense = self.mlp(normed, context)
        if self.moe is None:
            return dense
        with jax.named_scope("moe"):
            routing = self.router(residual, context)
            x = self.pre_feedforward_layernorm_2(residual)
            sparse = context.mix_experts(x, routing.chosen, routing.weights, self.experts())
        sparse = checkpoint_name(sparse, EXPENSIVE)  # The norm's gradient needs it.
        y = self.post_feedforward_layernorm_1(dense.hidden) + self.post_feedforward_layernorm_2(sparse)
        return with_routing(y, routing, context, self.moe)
