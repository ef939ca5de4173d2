"""Granite with experts: a softmax over each token's chosen experts."""

from collections.abc import Mapping
from typing import Any

from jengine.model import Architecture, Family
from jengine.model.checkpoint_map import Spelling, whole
from jengine_models import granite
from jengine_models.layers.decoder import DecoderLayer
from jengine_models.layers.moe.config import MOE_DEFAULTS, MoEConfig
from jengine_models.layers.moe.layer import MixtureOfExperts, moe_decoder
from jengine_models.layers.rope import Rope

DEFAULTS = granite.SHARED_DEFAULTS | MOE_DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
# A tensor's names under `block_sparse_moe`: on the Hub, and in transformers 5.
_STORED = {
    "gate.weight": ("router.layer.weight", "router.weight"),
    "experts.gate_up_proj": ("input_linear.weight", "experts.gate_up_proj"),
    "experts.down_proj": ("output_linear.weight", "experts.down_proj"),
}


def build(config: Mapping[str, Any]) -> Architecture:
    sizes, attention = granite.sizes_and_attention(config)
    moe = MoEConfig.read(
        {**config, "norm_topk_prob": True}, "num_local_experts", "intermediate_size", layers=sizes.depth
    )
    layers = [DecoderLayer(sizes, attention, MixtureOfExperts(sizes, moe))] * sizes.depth
    architecture = moe_decoder(sizes, moe, layers, Rope.from_config(config, sizes.head_width))
    return architecture.replace(spellings=_spellings)


def _spellings(name: str, _: tuple[int, ...]) -> list[Spelling]:
    layer, found, tensor = name.partition(".mlp.")
    return [whole(f"{layer}.block_sparse_moe.{stored}") for stored in _STORED[tensor]] if found else [whole(name)]


FAMILY = Family(DEFAULTS, build)
