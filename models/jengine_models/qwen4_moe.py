"""Qwen4 with Qwen3-Next's experts in every layer, and n-gram embeddings in some. Qwen3.8-Flash-Next is one too."""

from collections.abc import Mapping
from typing import Any

from jengine.model import Architecture
from jengine_models import qwen3_5, qwen4
from jengine_models.layers.config import count
from jengine_models.layers.hybrid import hybrid_decoder, hybrid_sizes
from jengine_models.layers.moe.config import MOE_DEFAULTS, MoEConfig
from jengine_models.layers.moe.layer import MixtureWithGatedExpert, moe_decoder
from jengine_models.layers.ngram_memory import MEMORY_DEFAULTS, memories, with_memories
from jengine_models.layers.rope import Rope
from jengine_models.layers.streams import Streams

TEXT_DEFAULTS = {
    **qwen4.TEXT_DEFAULTS,
    **MOE_DEFAULTS,
    **MEMORY_DEFAULTS,
    "indexer_n_heads": 4,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}


def _language(config: Mapping[str, Any]) -> Architecture:
    sizes = hybrid_sizes(config)
    rope, by_layer = Rope.partial(config, sizes.head_width), memories(config, sizes, Streams.read(config))
    moe = MoEConfig.read(config, "num_experts", "moe_intermediate_size", layers=sizes.depth)
    mixture = MixtureWithGatedExpert(sizes, moe, count(config, "shared_expert_intermediate_size"))
    layers = qwen4.stream_layers(config, sizes, rope, mixture, by_layer)
    decoder = moe_decoder(sizes, moe, layers, rope, **qwen4.stream_ends(config, sizes))
    return hybrid_decoder(config, with_memories(config, decoder, by_layer))


FAMILY, TEXT_FAMILY = qwen3_5.families(TEXT_DEFAULTS, _language, out_hidden_size=2048)
