"""SmolLM3: Llama, of whose layers every fourth has no RoPE."""

from collections.abc import Mapping
from typing import Any

from jengine.errors import ConfigError
from jengine.model import Architecture, Family
from jengine_models import llama
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.basic import GatedMLP
from jengine_models.layers.config import DecoderConfig, count, flag
from jengine_models.layers.decoder import DecoderLayer, decoder
from jengine_models.layers.rope import Rope

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "pad_token_id": 128004,
    "tie_word_embeddings": True,
    "no_rope_layers": None,
    "no_rope_layer_interval": 4,
}


def build(config: Mapping[str, Any]) -> Architecture:
    sizes, bias = DecoderConfig.read(config), flag(config, "attention_bias")
    mlp = GatedMLP(sizes.width, sizes.mlp_width, bias=flag(config, "mlp_bias"), std=sizes.std)
    kinds = {
        rotary: DecoderLayer(sizes, SelfAttention(sizes, qkv_bias=bias, out_bias=bias, rotary=rotary), mlp)
        for rotary in (False, True)
    }
    layers = [kinds[rotary] for rotary in _rotary_layers(config, sizes.depth)]
    return decoder(sizes, layers, Rope.from_config(config, sizes.head_width))


def _rotary_layers(config: Mapping[str, Any], depth: int) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that rotates."""
    if (listed := config["no_rope_layers"]) is None:
        interval = count(config, "no_rope_layer_interval")
        return [(layer + 1) % interval > 0 for layer in range(depth)]
    if not isinstance(listed, list | tuple) or len(listed) < depth or any(x not in (0, 1) for x in listed):
        raise ConfigError(f"no_rope_layers: expected 0 or 1 for each of the {depth} layers, got {listed!r:.200}")
    return [bool(x) for x in listed[:depth]]


def _respell(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """An override of the interval must drop the stored list, which would come first."""
    return {"no_rope_layers": None, **config} if "no_rope_layer_interval" in config else config


FAMILY = Family(DEFAULTS, build, respell=_respell)
