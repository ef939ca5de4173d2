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
from jengine_models.layers.rope import RopeByType
from jengine_models.layers.sandwich import SANDWICH_DEFAULTS, sandwich_sizes
from jengine_models.layers.shared_attention import SharedAttention, Sharing, sharing_of
from jengine_models.layers.vision.compose import LANGUAGE, also_within

DEFAULTS = {
    # Without these two keys, `load_model` leaves `rope_parameters` as it is, with an entry for each type of layer.
    **{key: x for key, x in SANDWICH_DEFAULTS.items() if key not in ("rope_theta", "rope_scaling")},
    **MOE_DEFAULTS,
    **dict.fromkeys(("attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp"), False),
    **dict.fromkeys(("rope_parameters", "num_global_key_value_heads", "use_bidirectional_attention")),
    **dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size")),
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "sliding_window": 512,
    "num_kv_shared_layers": 0,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}
_ROPE: dict[str, dict[str, Any]] = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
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
    rope = RopeByType.read(_ROPE if config["rope_parameters"] is None else config["rope_parameters"], widths, length)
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
    kv_heads = config["num_global_key_value_heads"] if config["attention_k_eq_v"] else None
    own = {"head_dim": count(config, "global_head_dim"), "num_key_value_heads": kv_heads or sizes.kv_heads}
    wide = sandwich_sizes({**config, **own}, norm_offset=0.0)
    window = count(config, "sliding_window") if SLIDING in kinds else None
    return {
        FULL: AttentionSpec(wide.heads, wide.kv_heads, wide.head_width),
        SLIDING: AttentionSpec(sizes.heads, sizes.kv_heads, sizes.head_width, 1.0, window, two_way is not None),
    }


def as_published(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """transformers saves the sizes of the wider heads as an entry of `per_layer_config` for each such layer."""
    if "per_layer_config" not in config:
        return config
    rest = dict(config)
    given = rest.pop("per_layer_config") or {}
    entry = _entry_of_full_layers(given, config.get("layer_types"))
    known = {"head_dim", "num_key_value_heads"} if config.get("attention_k_eq_v") else {"head_dim"}
    if not isinstance(entry, Mapping) or entry.keys() - known:
        raise ConfigError(
            f"per_layer_config: expected the same {' and '.join(sorted(known))} for each {FULL} layer of layer_types, "
            f"got {given!r:.200}; give global_head_dim and num_global_key_value_heads in its place"
        )
    head_dim = entry.get("head_dim", config.get("head_dim", DEFAULTS["head_dim"]))
    return rest | {"global_head_dim": head_dim, "num_global_key_value_heads": entry.get("num_key_value_heads")}


def _entry_of_full_layers(given: Any, kinds: Any) -> Any:
    """None unless those layers all have one entry, and the others have none. Its keys are numbers such as "05"."""
    if not isinstance(given, Mapping) or not isinstance(kinds, list):
        return None
    entry: Any = next(iter(given.values()), {})
    expected = {f"{layer:04}": entry for layer, kind in enumerate(kinds) if kind == FULL}
    return entry if not given or {str(layer).zfill(4): x for layer, x in given.items()} == expected else None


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


FAMILY = Family(DEFAULTS, lambda config: also_within(LANGUAGE, build(config)), respell=as_published)
