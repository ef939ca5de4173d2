"""Qwen3-Next: Gated DeltaNet in three of four layers, and experts beside a gated shared one."""

from collections.abc import Mapping
from typing import Any

from jengine.model import Architecture, Family
from jengine_models.layers.basic import GatedMLP
from jengine_models.layers.config import count
from jengine_models.layers.hybrid import HYBRID_DEFAULTS, hybrid_layers, hybrid_sizes, with_predictor
from jengine_models.layers.moe.config import MOE_DEFAULTS, MoEConfig, sparse_layers
from jengine_models.layers.moe.layer import MixtureWithGatedExpert, moe_decoder
from jengine_models.layers.prediction import PREDICTION_DEFAULTS
from jengine_models.layers.rope import Rope

DEFAULTS = {
    **HYBRID_DEFAULTS,
    **MOE_DEFAULTS,
    **PREDICTION_DEFAULTS,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_key_value_heads": 2,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}


def build(config: Mapping[str, Any], *, interleaved: bool = True) -> Architecture:
    sizes = hybrid_sizes(config)
    sparse = sparse_layers(config, sizes.depth)
    moe = MoEConfig.read(config, "num_experts", "moe_intermediate_size", layers=sum(sparse))
    plain = GatedMLP(sizes.width, sizes.mlp_width, bias=False, std=sizes.std)
    mixed = MixtureWithGatedExpert(sizes, moe, count(config, "shared_expert_intermediate_size"))
    layers = hybrid_layers(config, sizes, [mixed if x else plain for x in sparse], interleaved=interleaved)
    return with_predictor(config, sizes, moe_decoder(sizes, moe, layers, Rope.partial(config, sizes.head_width)))


FAMILY = Family(DEFAULTS, build)
