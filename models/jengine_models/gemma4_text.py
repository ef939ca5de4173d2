"""Gemma 4's language model. Its layers that see all keys have wider heads, and turn only a quarter of them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jengine.errors import ConfigError, require_choice
from jengine.model import Architecture, AttentionSpec, Family
from jengine.model.checkpoint_map import CheckpointMap
from jengine_models.layers.config import FULL, SLIDING, DecoderConfig, count, flag, with_layer_types
from jengine_models.layers.decoder import decoder
from jengine_models.layers.moe.config import MOE_DEFAULTS, MoEConfig
from jengine_models.layers.moe.layer import moe_decoder
from jengine_models.layers.per_layer import PerLayerEmbedding, PerLayerTable, ScaledLayer
from jengine_models.layers.rope import RopeByType, parameters_by_type
from jengine_models.layers.sandwich import SANDWICH_DEFAULTS, sandwich_sizes
from jengine_models.layers.shared_attention import SharedAttention, Sharing, sharing_of
from jengine_models.layers.vision.compose import LANGUAGE, also_within

DEFAULTS = {
    **SANDWICH_DEFAULTS,
    **MOE_DEFAULTS,
    **dict.fromkeys(("attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp"), False),
    **dict.fromkeys(("global_head_dim", "num_global_key_value_heads", "use_bidirectional_attention")),
    **dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size")),
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "num_kv_shared_layers": 0,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}
_ROPE: dict[str, dict[str, Any]] = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_theta": 1e4},
}
_UNUSED = "the key and value projections of layers that share another's"


def build(config: Mapping[str, Any]) -> Architecture:
    sizes = sandwich_sizes(config := with_layer_types(config, period=6), norm_offset=0.0)
    kinds = [*config["layer_types"][:-1], FULL]  # As in transformers, whatever the last is listed as.
    specs, table, moe = _attention(config, sizes, kinds), _table(config), None
    if flag(config, "enable_moe_block"):
        routing = {**config, "norm_topk_prob": True}
        moe = MoEConfig.read(
            routing, "num_experts", "moe_intermediate_size", layers=sizes.depth, top_k_key="top_k_experts"
        )
    borrowers = count(config, "num_kv_shared_layers", least=0)
    if {*kinds[: max(sizes.depth - borrowers, 0)]} != {*kinds}:
        raise ConfigError(f"num_kv_shared_layers: expected a layer of each type before the last {borrowers} layers")

    @functools.cache
    def layer(kind: str, sharing: Sharing) -> ScaledLayer:
        bias, same = flag(config, "attention_bias"), flag(config, "attention_k_eq_v") and kind == FULL
        attention = SharedAttention(sizes, specs[kind], kind, sharing, bias=bias, keys_as_values=same)
        doubled = flag(config, "use_double_wide_mlp") and sharing == "borrows"
        return ScaledLayer(dataclasses.replace(sizes, mlp_width=sizes.mlp_width * (1 + doubled)), attention, table, moe)

    layers = list(map(layer, kinds, sharing_of(kinds, borrowers)))
    borrowing = range(sizes.depth - borrowers, sizes.depth)
    embedding = PerLayerEmbedding(sizes, table, {kinds[number]: specs[kinds[number]] for number in borrowing})
    widths, length = {kind: specs[kind].head_dim for kind in kinds}, config["max_position_embeddings"]
    rope = RopeByType.read(parameters_by_type(config["rope_parameters"], _ROPE), widths, length)
    if moe is None:
        language = decoder(sizes, layers, rope, embedding=embedding)
    else:
        language = moe_decoder(sizes, moe, layers, rope, embedding=embedding)
    # The published files hold them. transformers drops them, and some servers expect them.
    unused = {f"model.layers.{number}.self_attn.{name}": _UNUSED for number in borrowing for name in ("k_", "v_")}
    return language.replace(spellings=CheckpointMap().spellings, left_out=unused)


def _attention(config: Mapping[str, Any], sizes: DecoderConfig, kinds: list[str]) -> dict[str, AttentionSpec]:
    """For each type of layer. The scores are not scaled."""
    if (two_way := config["use_bidirectional_attention"]) is not None:
        require_choice("use_bidirectional_attention", two_way, ["vision"])
    asked = {"head_dim": config["global_head_dim"]}
    asked["num_key_value_heads"] = config["num_global_key_value_heads"] if config["attention_k_eq_v"] else None
    asked = {key: x for key, x in asked.items() if x is not None}
    # transformers saves the two keys as an entry for each layer.
    own = _saved_entry(config["per_layer_config"], kinds) if "per_layer_config" in config else {"head_dim": 512} | asked
    if conflicts := [key for key, x in asked.items() if (dict(config) | own)[key] != x]:
        raise ConfigError(
            f"per_layer_config: it gives the {FULL} layers another {conflicts[0]} than {asked[conflicts[0]]!r}"
        )
    wide = sandwich_sizes({**config, **own}, norm_offset=0.0)
    window = count(config, "sliding_window") if SLIDING in kinds else None
    return {
        FULL: AttentionSpec(wide.heads, wide.kv_heads, wide.head_width),
        SLIDING: AttentionSpec(sizes.heads, sizes.kv_heads, sizes.head_width, 1.0, window, two_way is not None),
    }


def _saved_entry(given: Any, kinds: list[str]) -> dict[str, Any]:
    if not given:
        return {}
    entries = {str(layer).lstrip("0"): x for layer, x in given.items()} if isinstance(given, Mapping) else {}
    entry = next(iter(entries.values()), None)
    expected = {str(layer).lstrip("0"): entry for layer, kind in enumerate(kinds) if kind == FULL}
    if entries != expected or not isinstance(entry, Mapping) or entry.keys() - {"head_dim", "num_key_value_heads"}:
        raise ConfigError(
            f"per_layer_config: expected the same head_dim and num_key_value_heads for each {FULL} layer of the "
            f"{len(kinds)}, and no other entry, got {given!r:.200}"
        )
    return dict(entry)


def _table(config: Mapping[str, Any]) -> PerLayerTable | None:
    if not config["hidden_size_per_layer_input"]:
        return None
    table = PerLayerTable(count(config, "vocab_size_per_layer_input"), count(config, "hidden_size_per_layer_input"))
    if table.rows < config["vocab_size"]:
        raise ConfigError(
            f"vocab_size: expected at most vocab_size_per_layer_input={table.rows}, got {config['vocab_size']}; "
            "that table cannot grow, so in place of new tokens use the tokenizer's <unused> ones"
        )
    return table


FAMILY = Family(DEFAULTS, lambda config: also_within(LANGUAGE, build(config)))
