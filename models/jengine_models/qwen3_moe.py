"""Qwen3 with experts, in every `decoder_sparse_step`-th layer."""

from collections.abc import Mapping
from typing import Any

from jengine.model import Architecture, Family
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.basic import GatedMLP
from jengine_models.layers.config import DECODER_DEFAULTS, DecoderConfig, flag
from jengine_models.layers.decoder import DecoderLayer
from jengine_models.layers.moe.config import MOE_DEFAULTS, MoEConfig, sparse_layers
from jengine_models.layers.moe.layer import MixtureOfExperts, moe_decoder
from jengine_models.layers.rope import Rope

DEFAULTS = {
    **DECODER_DEFAULTS,
    **MOE_DEFAULTS,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "attention_bias": False,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}


def build(config: Mapping[str, Any]) -> Architecture:
    sizes = DecoderConfig.read(config)
    sparse = sparse_layers(config, sizes.depth)
    moe = MoEConfig.read(config, "num_experts", "moe_intermediate_size", layers=sum(sparse))
    bias = flag(config, "attention_bias")
    attention = SelfAttention(sizes, qkv_bias=bias, out_bias=bias, qk_norm=True)
    plain = DecoderLayer(sizes, attention, GatedMLP(sizes.width, sizes.mlp_width, bias=False, std=sizes.std))
    mixed = DecoderLayer(sizes, attention, MixtureOfExperts(sizes, moe))
    return moe_decoder(sizes, moe, [mixed if x else plain for x in sparse], Rope.from_config(config, sizes.head_width))


FAMILY = Family(DEFAULTS, build, synonyms={"num_local_experts": "num_experts"})
