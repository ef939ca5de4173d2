"""A decoder with a norm on both sides of each block, GELU gates, a RoPE for each type of layer, and a scaled table."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.model import Context, LayerOutput, look_up
from jengine_models.layers.basic import GatedMLP, RMSNorm, takes_tiles
from jengine_models.layers.config import DECODER_DEFAULTS, DecoderConfig, factor, require_fixed
from jengine_models.layers.decoder import Embedding

_FIXED = {"hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": None}
SANDWICH_DEFAULTS: dict[str, Any] = {
    **DECODER_DEFAULTS,
    **_FIXED,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attention_bias": False,
    "max_position_embeddings": 131072,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
    "final_logit_softcapping": None,
}


def sandwich_sizes(config: Mapping[str, Any], *, norm_offset: float) -> DecoderConfig:
    require_fixed(config, _FIXED)
    # These families read `hidden_activation`. Some configs also have a `hidden_act`, which nothing reads.
    sizes = DecoderConfig.read({**config, "hidden_act": None}, sliding=True)
    cap = None if config["final_logit_softcapping"] is None else factor(config, "final_logit_softcapping")
    return dataclasses.replace(sizes, embedding_scale=sizes.width**0.5, logit_cap=cap, norm_offset=norm_offset)


def rows_scaled(rows: jax.Array, scale: float, dtype: jnp.dtype) -> jax.Array:
    """The factor is rounded to the compute type, as it is in transformers."""
    return (rows * float(jnp.dtype(dtype).type(scale))).astype(dtype)


class ScaledEmbedding(Embedding):
    def __call__(self, context: Context) -> jax.Array | LayerOutput:
        return self.rows(context)

    def rows(self, context: Context) -> jax.Array:
        return rows_scaled(look_up(self, "weight", context.tokens.input_ids, self.pad_id), self.scale, context.dtype)


class SandwichLayer(nnx.Module):
    def __init__(
        self, config: DecoderConfig, kind: str, attention: Callable[[jax.Array, Context], jax.Array | LayerOutput]
    ) -> None:
        """`kind` is its entry of `layer_types`, which picks its rotation from a `RopeByType`."""
        self.kind = kind
        self.self_attn = attention
        self.mlp = GatedMLP(config.width, config.mlp_width, bias=False, std=config.std, activation="gelu")
        self.input_layernorm = RMSNorm(config.width, config.eps, config.norm_offset)
        self.post_attention_layernorm = RMSNorm(config.width, config.eps, config.norm_offset)
        self.pre_feedforward_layernorm = RMSNorm(config.width, config.eps, config.norm_offset)
        self.post_feedforward_layernorm = RMSNorm(config.width, config.eps, config.norm_offset)

    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        normed, x = self.input_layernorm.with_residual(x)
        attended = self.self_attn(normed, dataclasses.replace(context, positional=context.positional[self.kind]))
        if not isinstance(attended, LayerOutput):
            attended = LayerOutput(attended)
        x += self.post_attention_layernorm(attended.hidden)
        if self.dense:
            output = LayerOutput(context.by_tiles(lambda rows: self._second_half(rows, context).hidden, x))
        else:
            output = self._second_half(x, context)
        return dataclasses.replace(output, carried=attended.carried)

    @property
    def dense(self) -> bool:
        """Whether `feed_forward` is an MLP alone."""
        return type(self).feed_forward is SandwichLayer.feed_forward and takes_tiles(self.mlp)

    def _second_half(self, x: jax.Array, context: Context) -> LayerOutput:
        normed, x = self.pre_feedforward_layernorm.with_residual(x)
        added = self.feed_forward(normed, x, context)
        return dataclasses.replace(added, hidden=x + self.post_feedforward_layernorm(added.hidden))

    def feed_forward(self, normed: jax.Array, residual: jax.Array, context: Context) -> LayerOutput:
        return self.mlp(normed, context)
