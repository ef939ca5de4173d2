"""DeepSeek-V3: latent attention, dense first layers, shared experts, and a sigmoid router with a selection bias."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jengine.errors import ConfigError
from jengine.model import Architecture, Family
from jengine_models.layers.basic import GatedMLP
from jengine_models.layers.config import DECODER_DEFAULTS, DecoderConfig, count, require_fixed
from jengine_models.layers.decoder import DecoderLayer
from jengine_models.layers.latent_attention import LatentAttention
from jengine_models.layers.moe.config import MOE_DEFAULTS, MoEConfig, SigmoidRouting
from jengine_models.layers.moe.layer import MixtureOfExperts, moe_decoder
from jengine_models.layers.prediction import PREDICTION_DEFAULTS, PredictionLayer, predicts, with_prediction
from jengine_models.layers.rope import Rope

SYNONYMS = {"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"}
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
# Of every family that has these experts.
SHARED_DEFAULTS = {
    **DECODER_DEFAULTS,
    **MOE_DEFAULTS,
    **PREDICTION_DEFAULTS,
    **_FIXED,
    "num_nextn_predict_layers": 1,
    "attention_bias": False,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "router_bias_update_speed": 0.001,
}
DEFAULTS = SHARED_DEFAULTS | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "max_position_embeddings": 4096,
    "num_attention_heads": 128,
    "num_key_value_heads": None,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}


def build(config: Mapping[str, Any]) -> Architecture:
    if (rotated := count(config, "qk_rope_head_dim")) % 2:
        raise ConfigError(f"qk_rope_head_dim: RoPE needs an even size, got {rotated}")
    # Every head has its own keys, whatever num_key_value_heads says.
    sizes = DecoderConfig.read({**config, "head_dim": rotated, "num_key_value_heads": None})
    rope = Rope.from_config(config, rotated)
    return with_experts(config, sizes, LatentAttention(sizes, config), rope)


def with_experts(config: Mapping[str, Any], sizes: DecoderConfig, attention: Any, rope: Rope) -> Architecture:
    """A decoder with this attention in every layer."""
    require_fixed(config, _FIXED)
    dense = min(count(config, "first_k_dense_replace", least=0), sizes.depth)
    moe = MoEConfig.read(config, "n_routed_experts", "moe_intermediate_size", layers=sizes.depth - dense)
    moe = dataclasses.replace(moe, sigmoid=SigmoidRouting.read(config, moe.experts, moe.top_k))
    plain = DecoderLayer(sizes, attention, GatedMLP(sizes.width, sizes.mlp_width, bias=False, std=sizes.std))
    mixture = MixtureOfExperts(sizes, moe, shared=count(config, "n_shared_experts"))
    layers = [plain] * dense + [DecoderLayer(sizes, attention, mixture)] * (sizes.depth - dense)
    if predicts(config, "num_nextn_predict_layers"):
        layers.append(PredictionLayer(sizes, attention, mixture))
        return _training_predictor(config, sizes, moe_decoder(sizes, moe, layers, rope))
    return _copying_predictors(config, sizes, moe_decoder(sizes, moe, layers, rope))


def _training_predictor(config: Mapping[str, Any], sizes: DecoderConfig, architecture: Architecture) -> Architecture:
    own = f"model.layers.{sizes.depth}"
    # The layer shares the model's tables, which most files hold a second time under its name.
    repeats = {
        f"{own}.embed_tokens.weight": architecture.embed.names["weight"],
        f"{own}.shared_head.head.weight": "lm_head.weight",
    }
    return with_prediction(config, sizes, architecture, own, {"norm": f"{own}.shared_head.norm"}).replace(
        repeats=repeats
    )


def _copying_predictors(config: Mapping[str, Any], sizes: DecoderConfig, architecture: Architecture) -> Architecture:
    predictors = range(sizes.depth, sizes.depth + min(count(config, "num_nextn_predict_layers", least=0), sizes.depth))
    left_out = {f"model.layers.{layer}.": "a multi-token-prediction layer" for layer in predictors}
    # An ordinary layer has such a number too, in a model that an override has cut short.
    signs = [f"{prefix}eh_proj." for prefix in left_out]
    return architecture.replace(left_out=left_out, left_out_counts={"num_nextn_predict_layers": signs})


FAMILY = Family(DEFAULTS, build, synonyms=SYNONYMS)
