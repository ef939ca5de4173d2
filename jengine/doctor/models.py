"""Small models at widths that every fast kernel takes, and Datums of awkward lengths for them."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jengine.datum import Datum
from jengine.io.load import load_model
from jengine.model import Model

_TEXT_IDS, _IMAGE = 500, 501
_LENGTHS = (600, 900, 300, 65, 7, 1)
DENSE: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 503,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
WINDOWED = DENSE | {"model_type": "mistral", "sliding_window": 77, "head_dim": 64}
# Every token takes every expert, so that rounding flips no route.
MOE = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 3,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "router_aux_loss_coef": 0.01,
    "router_z_loss_coef": 0.01,
}
SPARSE_MOE = MOE | {"num_experts": 16}
# The heads have DeepSeek-V3's own widths.
LATENT = DENSE | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 2,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 3,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 128,
}
PREDICTION = DENSE | {
    "model_type": "glm4_moe",
    "n_routed_experts": 3,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "mtp_loss_coef": 1.0,
}
# The heads have Phi-3's own width, and only the longest Datum takes the long factors.
FUSED = DENSE | {
    "model_type": "phi3",
    "hidden_size": 768,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 96,
    "pad_token_id": None,
    "original_max_position_embeddings": 768,
    "rope_scaling": {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48},
}
# The heads have Qwen3.5's own widths.
HYBRID = DENSE | {
    "model_type": "qwen3_5_text",
    "head_dim": 256,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
# As in gpt-oss, tiles do not divide the experts' width.
SINKS = WINDOWED | {"model_type": "gpt_oss", "num_local_experts": 3, "num_experts_per_tok": 3, "intermediate_size": 192}
MXFP4 = SINKS | {"quantization_config": {"quant_method": "mxfp4"}}
# The heads have Gemma 4's own widths.
SANDWICH = DENSE | {
    "model_type": "gemma4_text",
    "head_dim": 256,
    "sliding_window": 77,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": 503,
    "final_logit_softcapping": 30.0,
}
# Mamba's heads have Nemotron 3's own widths, and tiles do not divide the experts'.
MAMBA = DENSE | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*",
    "num_hidden_layers": 3,
    "tie_word_embeddings": False,
    "n_groups": 2,
    "mamba_num_heads": 4,
    "n_routed_experts": 3,
    "num_experts_per_tok": 3,
    "moe_latent_size": 128,
    "moe_intermediate_size": 192,
    "moe_shared_expert_intermediate_size": 256,
}
# Only the longest Datum outgrows the budget, so that rounding changes few of the indexer's choices.
STREAMS = HYBRID | {
    "model_type": "qwen4_moe_text",
    "num_experts": 3,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "hc_lowrank": 32,
    "indexer_budget": 768,
    "ple_layer_ids": [1],
    "ngram_vocab_size_base": 100,
    "eos_token_id": 0,
}
# The n-gram gate takes a square root, whose slope at 0 magnifies rounding. These means keep its scores away from 0.
STREAM_MEANS = {
    "model.embed_tokens.weight": 0.01,
    "model.layers.0.ple.ple_embedding.ngram_embedding.weight": 0.02,
    "model.layers.0.ple.key_proj.weight": 0.002,
}
VISION = {
    "model_type": "qwen3_vl",
    "text_config": DENSE | {"model_type": "qwen3_vl_text"},
    "vision_config": {
        "depth": 2,
        "hidden_size": 144,
        "intermediate_size": 200,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 256,
        "num_position_embeddings": 25,
        "deepstack_visual_indexes": [0],
    },
    "image_token_id": _IMAGE,
    "video_token_id": _IMAGE + 1,
}


def random_model(
    folder: Path, config: Mapping[str, Any], means: Mapping[str, float] | None = None, **settings: Any
) -> Model:
    """Its weights are drawn on the host, so every device gets the same. An adapter's B is random too."""
    (folder / "config.json").write_text(json.dumps(config))
    model, rng = load_model(folder, pretrained=False, **settings), np.random.default_rng(0)
    specs = {name: spec for name, spec in model.architecture.tensors.items() if not spec.derived}
    weights = {
        name: spec.mean + 0.02 * rng.standard_normal(spec.shape, np.float32) for name, spec in sorted(specs.items())
    }
    for name, mean in (means or {}).items():
        weights[name] += mean
    return dataclasses.replace(model, preset=weights)


def random_datums(model: Model) -> list[Datum]:
    """With fractional weights, of which a third are 0. A model that takes images gets one in each long Datum."""
    rng, datums = np.random.default_rng(0), []
    for length in _LENGTHS:
        ids, weights = rng.integers(_TEXT_IDS, size=length + 1), 2 * rng.random(length) * (np.arange(length) % 3 != 1)
        inputs: dict[str, Any] = {"input_ids": ids[:-1].copy()}
        if model.architecture.vision.media is not None and length > 60:
            rows, columns = 2 * (length // 60), 14
            inputs["input_ids"][3 : 3 + rows * columns // 4] = _IMAGE
            inputs["pixel_values"] = rng.standard_normal((rows * columns, 96), np.float32)
            inputs["image_grid_thw"] = [(1, rows, columns)]
        datums.append(Datum(inputs, {"target_tokens": ids[1:], "weights": weights}))
    return datums
