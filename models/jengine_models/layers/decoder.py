"""A pre-norm decoder, and its tensors' names in a Hugging Face checkpoint."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels.matmul import EXPENSIVE, linear
from jengine.model import Architecture, Blueprint, Context, LayerOutput, Part, parameter
from jengine_models.layers.basic import RMSNorm
from jengine_models.layers.config import DecoderConfig
from jengine_models.layers.rope import Rope

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Embedding(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.weight = parameter(config.vocab_size, config.width, std=config.std)
        self.pad_id = config.pad_id

    def __call__(self, context: Context) -> jax.Array:
        ids = context.tokens.input_ids
        rows = self.weight[...][ids]
        if self.pad_id is not None:  # As in transformers, looking up the pad token gives its row no gradient.
            rows = jnp.where((ids == self.pad_id)[:, None], jax.lax.stop_gradient(rows), rows)
        # Cast after the lookup, so that the gradients of a repeated token add up in float32.
        return rows.astype(context.dtype)


class DecoderLayer(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        attention: Callable[[jax.Array, Context], jax.Array],
        mlp: Callable[[jax.Array], jax.Array],
    ) -> None:
        self.input_layernorm = RMSNorm(config.width, config.eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(config.width, config.eps)
        self.mlp = mlp

    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        normed, x = self.input_layernorm.with_residual(x)
        # The sum is kept instead of the projection, which lets the matrix product do the adding.
        x = checkpoint_name(x + self.self_attn(normed, context), EXPENSIVE)
        normed, x = self.post_attention_layernorm.with_residual(x)
        return LayerOutput(x + self.mlp(normed))


class Head(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.norm = RMSNorm(config.width, config.eps)
        self.weight = parameter(config.vocab_size, config.width, std=config.std)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return linear(hidden, self.weight[...])


def decoder(config: DecoderConfig, layer: nnx.Module, rope: Rope) -> Architecture:
    """An embedding, `config.depth` layers like `layer`, and a head."""
    blueprint = Blueprint.of(layer)
    head_names = {"norm.weight": "model.norm.weight", "weight": _EMBEDDING if config.tied else _HEAD}
    return Architecture(
        embed=Part(Blueprint.of(Embedding(config)), {"weight": _EMBEDDING}),
        layers=[Part.under(f"model.layers.{index}", blueprint) for index in range(config.depth)],
        head=Part(Blueprint.of(Head(config)), head_names),
        positional=rope,
        vocab_size=config.vocab_size,
        attention_width=config.head_width,
        attention_heads=(config.heads, config.kv_heads),
        flops_per_token=config.flops_per_token,
        aliases={_HEAD: _EMBEDDING} if config.tied else {},
    )
