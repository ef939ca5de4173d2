"""Gemma 3's language model: five layers with a window to one without, and norms that multiply by 1 + weight."""

from collections.abc import Mapping
from typing import Any

from jengine.model import Architecture, Family
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.config import count, factor, flag, require_fixed, with_layer_types
from jengine_models.layers.decoder import decoder
from jengine_models.layers.rope import RopeByType, without_window_rope
from jengine_models.layers.sandwich import SANDWICH_DEFAULTS, SandwichLayer, ScaledEmbedding, sandwich_sizes

DEFAULTS = SANDWICH_DEFAULTS | {
    "vocab_size": 262208,
    "num_hidden_layers": 26,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "use_bidirectional_attention": False,
}


def build(config: Mapping[str, Any]) -> Architecture:
    require_fixed(config, {"use_bidirectional_attention": False})
    if not config["layer_types"]:
        config = with_layer_types(config, period=count(config, "sliding_window_pattern"))
    sizes, bias = sandwich_sizes(config, norm_offset=1.0), flag(config, "attention_bias")
    settings: dict[str, Any] = {"qkv_bias": bias, "out_bias": bias, "qk_norm": True, "two_way_images": True}
    scale = factor(config, "query_pre_attn_scalar") ** -0.5
    windows = dict(zip(config["layer_types"], sizes.windows, strict=True))
    kinds = {
        kind: SandwichLayer(sizes, kind, SelfAttention(sizes, scale=scale, window=window, **settings))
        for kind, window in windows.items()
    }
    rope = RopeByType.unscaled_in_windows(config, sizes.head_width, factor(config, "rope_local_base_freq"))
    return decoder(sizes, [kinds[kind] for kind in config["layer_types"]], rope, embedding=ScaledEmbedding(sizes))


def as_published(config: Mapping[str, Any]) -> Mapping[str, Any]:
    config, theta = without_window_rope(config)
    return config if theta is None else {**config, "rope_local_base_freq": theta}


FAMILY = Family(DEFAULTS, build, respell=as_published)
