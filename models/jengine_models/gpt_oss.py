"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases."""

import logging
from collections.abc import Mapping
from typing import Any

from jengine.model import Architecture, Family
from jengine.model.checkpoint_map import TRANSPOSED, Spelling, whole
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.config import DECODER_DEFAULTS, DecoderConfig, factor, flag, with_layer_types
from jengine_models.layers.decoder import DecoderLayer
from jengine_models.layers.moe.biased import BiasedMixture, ClampedSwiGLU
from jengine_models.layers.moe.config import MOE_DEFAULTS, MoEConfig
from jengine_models.layers.moe.layer import moe_decoder
from jengine_models.layers.rope import Rope

logger = logging.getLogger(__name__)
DEFAULTS = {
    **DECODER_DEFAULTS,
    **MOE_DEFAULTS,
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 150000.0,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096},
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "output_router_logits": False,
}
# The published configs have this `router_aux_loss_coef`, switched off. A loss so strong would outweigh the text's.
_DORMANT_BALANCE = 0.9


def build(config: Mapping[str, Any]) -> Architecture:
    sizes = DecoderConfig.read(with_layer_types(config, period=2), sliding=True)
    routing = {**config, "norm_topk_prob": True}
    if config["router_aux_loss_coef"] == _DORMANT_BALANCE and not config["output_router_logits"]:
        logger.info("router_aux_loss_coef=0.9 is off, as in transformers; output_router_logits=true applies it")
        routing["router_aux_loss_coef"] = 0
    moe = MoEConfig.read(routing, "num_local_experts", "intermediate_size", layers=sizes.depth)
    mixture = BiasedMixture(sizes, moe, ClampedSwiGLU(factor(config, "swiglu_alpha"), factor(config, "swiglu_limit")))
    bias = flag(config, "attention_bias")
    kinds = {
        window: DecoderLayer(
            sizes, SelfAttention(sizes, qkv_bias=bias, out_bias=bias, window=window, sinks=True), mixture
        )
        for window in set(sizes.windows)
    }
    layers = [kinds[window] for window in sizes.windows]
    return moe_decoder(sizes, moe, layers, Rope.from_config(config, sizes.head_width)).replace(spellings=_spellings)


def _spellings(name: str, shape: tuple[int, ...]) -> list[Spelling]:
    """Experts are stored as [expert, in, out]."""
    return [{name: TRANSPOSED} if len(shape) == 3 else whole(name)]


FAMILY = Family(DEFAULTS, build, synonyms={"num_experts": "num_local_experts"})
