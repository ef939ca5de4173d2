"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with grouped-query attention that rotates half of each head."""

from collections.abc import Mapping
from typing import Any

from jengine.model import Architecture, Family
from jengine_models import deepseek_v3
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.config import DecoderConfig, flag
from jengine_models.layers.rope import Rope

DEFAULTS = deepseek_v3.SHARED_DEFAULTS | {
    "vocab_size": 151552,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "use_qk_norm": False,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}


def build(config: Mapping[str, Any]) -> Architecture:
    sizes = DecoderConfig.read({**config, "partial_rotary_factor": 1})
    bias, qk_norm = flag(config, "attention_bias"), flag(config, "use_qk_norm")
    attention = SelfAttention(sizes, qkv_bias=bias, out_bias=False, qk_norm=qk_norm)
    return deepseek_v3.with_experts(config, sizes, attention, Rope.partial(config, sizes.head_width))


FAMILY = Family(DEFAULTS, build, synonyms=deepseek_v3.SYNONYMS)
