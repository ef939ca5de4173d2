"""Olmo 3: a norm after each block and none before, and a window in three of four layers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from jengine.errors import ConfigError
from jengine.kernels.rotary import rotate
from jengine.model import Architecture, Context, Family, LayerOutput
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.basic import GatedMLP, RMSNorm
from jengine_models.layers.config import DECODER_DEFAULTS, DecoderConfig, flag, require_fixed, with_layer_types
from jengine_models.layers.decoder import decoder
from jengine_models.layers.rope import RopeByType, without_window_rope

# Versions of transformers disagree on whether another value holds for the layers with a window.
_THETA = 500000
DEFAULTS = DECODER_DEFAULTS | {
    "vocab_size": 50304,
    "intermediate_size": 11008,
    "num_key_value_heads": None,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": _THETA,
    "pad_token_id": 1,
    "attention_bias": False,
    "sliding_window": 4096,
}


class JointNormAttention(SelfAttention):
    """The norms of queries and keys span all heads."""

    def __init__(self, sizes: DecoderConfig, window: int | None, *, bias: bool) -> None:
        super().__init__(sizes, qkv_bias=bias, out_bias=bias, window=window)
        self.q_norm = nnx.data(RMSNorm(sizes.heads * sizes.head_width, sizes.eps))
        self.k_norm = nnx.data(RMSNorm(sizes.kv_heads * sizes.head_width, sizes.eps))

    def position(self, q: jax.Array, k: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
        def positioned(x: jax.Array, norm: Any) -> jax.Array:
            return rotate(norm(x.reshape(len(x), -1)).reshape(x.shape), context.positional)

        return positioned(q, self.q_norm), positioned(k, self.k_norm)


class PostNormLayer(nnx.Module):
    def __init__(self, sizes: DecoderConfig, kind: str, attention: SelfAttention) -> None:
        """`kind` is its entry of `layer_types`, which picks its rotation."""
        self.kind = kind
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(sizes.width, sizes.eps)
        self.mlp = GatedMLP(sizes.width, sizes.mlp_width, bias=False, std=sizes.std)
        self.post_feedforward_layernorm = RMSNorm(sizes.width, sizes.eps)

    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        attended = self.self_attn(x, dataclasses.replace(context, positional=context.positional[self.kind]))
        x += self.post_attention_layernorm(attended)

        def second_half(x: jax.Array) -> jax.Array:
            return x + self.post_feedforward_layernorm(self.mlp(x, context).hidden)

        return LayerOutput(context.by_tiles(second_half, x))


def build(config: Mapping[str, Any]) -> Architecture:
    require_fixed(config, {"rope_theta": _THETA})
    config = with_layer_types(config, period=4)
    sizes, bias = DecoderConfig.read(config, sliding=True), flag(config, "attention_bias")
    windows = dict(zip(config["layer_types"], sizes.windows, strict=True))
    kinds = {kind: PostNormLayer(sizes, kind, JointNormAttention(sizes, x, bias=bias)) for kind, x in windows.items()}
    rope = RopeByType.unscaled_in_windows(config, sizes.head_width, _THETA)
    return decoder(sizes, [kinds[kind] for kind in config["layer_types"]], rope)


def _as_published(config: Mapping[str, Any]) -> Mapping[str, Any]:
    config, theta = without_window_rope(config)
    if theta not in (None, _THETA):
        raise ConfigError(f"rope_theta: only {_THETA} is supported, got {theta!r:.80}")
    return config


FAMILY = Family(DEFAULTS, build, respell=_as_published)
