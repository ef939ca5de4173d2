"""Qwen4: Qwen3.5 with several residual streams, and an indexer that chooses the keys of its attention."""

from collections.abc import Mapping
from typing import Any

from jengine.errors import ConfigError, require_choice
from jengine.model import Architecture
from jengine_models import qwen3_5
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.basic import GatedMLP
from jengine_models.layers.config import FULL, DecoderConfig, flag, require_fixed
from jengine_models.layers.decoder import decoder
from jengine_models.layers.deltanet import DeltaNetConfig, GatedDeltaNet
from jengine_models.layers.hybrid import HYBRID_DEFAULTS, hybrid_decoder, hybrid_sizes, linear_layers
from jengine_models.layers.indexer import INDEXER_DEFAULTS, Indexer
from jengine_models.layers.rope import Rope
from jengine_models.layers.streams import STREAM_DEFAULTS, Block, StreamEmbedding, StreamHead, StreamLayer, Streams

TEXT_DEFAULTS = {
    **HYBRID_DEFAULTS,
    **STREAM_DEFAULTS,
    **INDEXER_DEFAULTS,
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 12288,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1.0,
    "indexer_n_heads": 16,
}


def stream_layers(
    config: Mapping[str, Any], sizes: DecoderConfig, rope: Rope, mlp: Any, memories: Mapping[int, Block]
) -> list[StreamLayer]:
    require_fixed(config, {"attn_output_gate": True})
    gate: Any = "silu" if config["output_gate_type"] is None else config["output_gate_type"]
    require_choice("output_gate_type", gate, ("silu", "sigmoid"))
    streams, bias = Streams.read(config), flag(config, "attention_bias")
    indexer = Indexer(sizes, config, 2 * len(rope.frequencies))
    attention = SelfAttention(sizes, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True, indexer=indexer)
    deltanet = GatedDeltaNet(sizes, DeltaNetConfig.read(config), gate=gate)

    def layer(linear: bool, memory: Block | None) -> StreamLayer:
        if linear:
            return StreamLayer(sizes, streams, deltanet, mlp, "linear_attn", memory)
        return StreamLayer(sizes, streams, attention, mlp, "self_attn", memory)

    # The published configs say "full_attention" for a layer with an indexer.
    linear = linear_layers(config, sizes.depth, others=("indexed_attention", FULL))
    if others := [number + 1 for number in memories if not linear[number]]:
        raise ConfigError(f"ple_layer_ids: expected only layers of linear attention, which layer {others[0]} is not")
    kinds = [(linear[number], memories.get(number)) for number in range(sizes.depth)]
    layers = {kind: layer(*kind) for kind in set(kinds)}
    return [layers[kind] for kind in kinds]


def stream_ends(config: Mapping[str, Any], sizes: DecoderConfig) -> dict[str, Any]:
    streams = Streams.read(config)
    return {"embedding": StreamEmbedding(sizes, streams), "head": StreamHead(sizes, streams)}


def _language(config: Mapping[str, Any]) -> Architecture:
    sizes = hybrid_sizes(config)
    rope = Rope.partial(config, sizes.head_width)
    layers = stream_layers(config, sizes, rope, GatedMLP(sizes.width, sizes.mlp_width, bias=False, std=sizes.std), {})
    return hybrid_decoder(config, decoder(sizes, layers, rope, **stream_ends(config, sizes)))


FAMILY, TEXT_FAMILY = qwen3_5.families(TEXT_DEFAULTS, _language, out_hidden_size=2048)
