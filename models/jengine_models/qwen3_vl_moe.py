"""Qwen3-VL in front of Qwen3's mixture of experts."""

from collections.abc import Mapping
from typing import Any

from jengine.model import Architecture, Family
from jengine.model.checkpoint_map import TRANSPOSED, Spelling
from jengine_models import qwen3_moe, qwen3_vl
from jengine_models.layers.config import require_fixed
from jengine_models.layers.vision.compose import text_config

_FIXED = {"norm_topk_prob": True}
DEFAULTS = qwen3_vl.DEFAULTS | {
    "text_config": {
        **qwen3_moe.DEFAULTS,
        **_FIXED,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "rope_theta": 5e5,
        "max_position_embeddings": 128000,
    },
    "tie_word_embeddings": False,
}


def build(config: Mapping[str, Any]) -> Architecture:
    text = text_config(config)
    require_fixed(text, _FIXED)
    language = qwen3_vl.with_mrope(qwen3_moe.build, text | _FIXED, qwen3_vl.MROPE_SECTION)

    def spellings(name: str, shape: tuple[int, ...]) -> list[Spelling]:
        """Published experts are [expert, in, out]. As in transformers, square ones are taken as [expert, out, in]."""
        transposed = name.rpartition(".")[0].endswith(".experts") and shape[1] != shape[2]
        return [{name: TRANSPOSED}] * transposed + list(language.checkpoint.spellings(name, shape))

    return qwen3_vl.with_images(config, language.replace(spellings=spellings))


FAMILY = Family(DEFAULTS, build, synonyms=qwen3_moe.FAMILY.synonyms)
