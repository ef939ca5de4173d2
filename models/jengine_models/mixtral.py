"""Mixtral: Mistral with experts in every layer, and a softmax over each token's chosen experts."""

from collections.abc import Mapping
from typing import Any

from jengine.model import Architecture, Family
from jengine.model.checkpoint_map import Spelling, whole
from jengine_models import mistral
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.config import require_fixed, with_one_window
from jengine_models.layers.decoder import DecoderLayer
from jengine_models.layers.moe.config import MOE_DEFAULTS, MoEConfig
from jengine_models.layers.moe.layer import MixtureOfExperts, by_expert, moe_decoder
from jengine_models.layers.rope import Rope

_FIXED = {"router_jitter_noise": 0}
DEFAULTS = {
    **mistral.DEFAULTS,
    **MOE_DEFAULTS,
    **_FIXED,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_PUBLISHED_PARTS = {"experts.gate_up_proj": ("w1", "w3"), "experts.down_proj": ("w2",)}


def build(config: Mapping[str, Any]) -> Architecture:
    require_fixed(config, _FIXED)
    sizes, window = with_one_window(config)
    routing = {**config, "norm_topk_prob": True}
    moe = MoEConfig.read(routing, "num_local_experts", "intermediate_size", layers=sizes.depth)
    attention = SelfAttention(sizes, qkv_bias=False, out_bias=False, window=window)
    layers = [DecoderLayer(sizes, attention, MixtureOfExperts(sizes, moe))] * sizes.depth
    return moe_decoder(sizes, moe, layers, Rope.from_config(config, sizes.head_width)).replace(spellings=_spellings)


def _spellings(name: str, shape: tuple[int, ...]) -> list[Spelling]:
    """As published, and as transformers holds it."""
    layer, found, tensor = name.partition(".mlp.")
    if not found:
        return [whole(name)]
    if tensor in _PUBLISHED_PARTS:
        return [by_expert(f"{layer}.block_sparse_moe.experts", _PUBLISHED_PARTS[tensor], shape), whole(name)]
    return [whole(f"{layer}.block_sparse_moe.{tensor}"), whole(name)]


FAMILY = Family(DEFAULTS, build, synonyms={"num_experts": "num_local_experts"})
