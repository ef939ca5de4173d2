"""Granite 3 and 4.1, dense: Llama with four constant multipliers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jengine.model import Architecture, Family
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.basic import GatedMLP
from jengine_models.layers.config import DECODER_DEFAULTS, DecoderConfig, factor, flag
from jengine_models.layers.decoder import DecoderLayer, decoder
from jengine_models.layers.rope import Rope

# Granite with experts has these too.
SHARED_DEFAULTS = {
    **DECODER_DEFAULTS,
    "vocab_size": 32000,
    "intermediate_size": 11008,
    "num_key_value_heads": None,
    "max_position_embeddings": 2048,
    "attention_bias": False,
    **dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
}
DEFAULTS = SHARED_DEFAULTS | {"mlp_bias": False}


def sizes_and_attention(config: Mapping[str, Any]) -> tuple[DecoderConfig, SelfAttention]:
    sizes = dataclasses.replace(
        DecoderConfig.read(config),
        embedding_scale=factor(config, "embedding_multiplier"),
        residual_scale=factor(config, "residual_multiplier"),
        logit_scale=1 / factor(config, "logits_scaling"),
    )
    bias = flag(config, "attention_bias")
    return sizes, SelfAttention(sizes, qkv_bias=bias, out_bias=bias, scale=factor(config, "attention_multiplier"))


def build(config: Mapping[str, Any]) -> Architecture:
    sizes, attention = sizes_and_attention(config)
    mlp = GatedMLP(sizes.width, sizes.mlp_width, bias=flag(config, "mlp_bias"), std=sizes.std)
    layers = [DecoderLayer(sizes, attention, mlp)] * sizes.depth
    return decoder(sizes, layers, Rope.from_config(config, sizes.head_width))


FAMILY = Family(DEFAULTS, build)
