"""Granite with experts: four constant multipliers, and a softmax over each token's chosen experts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jengine.model import Architecture, Family
from jengine.model.checkpoint_map import Spelling, whole
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.config import DECODER_DEFAULTS, DecoderConfig, factor, flag
from jengine_models.layers.decoder import DecoderLayer
from jengine_models.layers.moe.config import MOE_DEFAULTS, MoEConfig
from jengine_models.layers.moe.layer import MixtureOfExperts, moe_decoder
from jengine_models.layers.rope import Rope

DEFAULTS = {
    **DECODER_DEFAULTS,
    **MOE_DEFAULTS,
    "vocab_size": 32000,
    "intermediate_size": 11008,
    "num_key_value_heads": None,
    "max_position_embeddings": 2048,
    "attention_bias": False,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    **dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
}
# A tensor's names under `block_sparse_moe`: on the Hub, and in transformers 5.
_STORED = {
    "gate.weight": ("router.layer.weight", "router.weight"),
    "experts.gate_up_proj": ("input_linear.weight", "experts.gate_up_proj"),
    "experts.down_proj": ("output_linear.weight", "experts.down_proj"),
}


def build(config: Mapping[str, Any]) -> Architecture:
    sizes = dataclasses.replace(
        DecoderConfig.read(config),
        embedding_scale=factor(config, "embedding_multiplier"),
        residual_scale=factor(config, "residual_multiplier"),
        logit_scale=1 / factor(config, "logits_scaling"),
    )
    moe = MoEConfig.read(
        {**config, "norm_topk_prob": True}, "num_local_experts", "intermediate_size", layers=sizes.depth
    )
    bias = flag(config, "attention_bias")
    attention = SelfAttention(sizes, qkv_bias=bias, out_bias=bias, scale=factor(config, "attention_multiplier"))
    layers = [DecoderLayer(sizes, attention, MixtureOfExperts(sizes, moe))] * sizes.depth
    architecture = moe_decoder(sizes, moe, layers, Rope.from_config(config, sizes.head_width))
    return architecture.replace(spellings=_spellings)


def _spellings(name: str, _: tuple[int, ...]) -> list[Spelling]:
    layer, found, tensor = name.partition(".mlp.")
    return [whole(f"{layer}.block_sparse_moe.{stored}") for stored in _STORED[tensor]] if found else [whole(name)]


FAMILY = Family(DEFAULTS, build)
