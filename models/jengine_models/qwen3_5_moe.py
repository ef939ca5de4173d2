"""Qwen3.5 with Qwen3-Next's experts in every layer."""

from collections.abc import Mapping
from typing import Any

from jengine.model import Architecture
from jengine_models import qwen3_5, qwen3_next
from jengine_models.layers.config import require_fixed

_FIXED = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
TEXT_DEFAULTS = {
    **qwen3_next.DEFAULTS,
    **_FIXED,
    "vocab_size": 248320,
    "num_hidden_layers": 40,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}


def _language(config: Mapping[str, Any]) -> Architecture:
    require_fixed(config, _FIXED)
    return qwen3_next.build({**config, **_FIXED}, interleaved=False)


FAMILY, TEXT_FAMILY = qwen3_5.families(TEXT_DEFAULTS, _language)
