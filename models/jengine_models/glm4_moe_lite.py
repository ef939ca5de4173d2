"""GLM-4.7-Flash: DeepSeek-V3 in other sizes."""

from collections.abc import Mapping
from typing import Any

from jengine.errors import ConfigError
from jengine.model import Architecture, Family
from jengine_models import deepseek_v3
from jengine_models.layers.config import require_fixed

# Only the first layer is dense. vLLM reads that from this key, and transformers from `mlp_layer_types`.
_FIXED = {"first_k_dense_replace": 1}
DEFAULTS = {
    **deepseek_v3.DEFAULTS,
    **_FIXED,
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}


def build(config: Mapping[str, Any]) -> Architecture:
    require_fixed(config, _FIXED)
    return deepseek_v3.build(config)


def _as_published(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Without the list that transformers saves, which would not fit an overridden depth."""
    kinds = config.get("mlp_layer_types")
    if kinds is not None and (not isinstance(kinds, list) or kinds != ["dense", *["sparse"] * (len(kinds) - 1)]):
        raise ConfigError(f"mlp_layer_types: expected 'dense' and then only 'sparse', got {kinds!r:.200}")
    return {key: x for key, x in config.items() if key != "mlp_layer_types"}


FAMILY = Family(DEFAULTS, build, synonyms=deepseek_v3.SYNONYMS, respell=_as_published)
