"""A decoder's layers, of which most mix tokens by Gated DeltaNet and the others by gated attention."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jengine.kernels import delta_rule
from jengine.model import Architecture
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.config import (
    DECODER_DEFAULTS,
    FULL,
    DecoderConfig,
    count,
    flag,
    require_fixed,
    require_layer_types,
)
from jengine_models.layers.decoder import DecoderLayer
from jengine_models.layers.deltanet import DELTANET_DEFAULTS, DeltaNetConfig, GatedDeltaNet

# Published configs have these keys. transformers ignores them, and vLLM does not.
_FIXED = {"attn_output_gate": True, "output_gate_type": "silu"}
HYBRID_DEFAULTS: dict[str, Any] = {
    **DECODER_DEFAULTS,
    **DELTANET_DEFAULTS,
    **_FIXED,
    "num_attention_heads": 16,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "attention_bias": False,
    "full_attention_interval": 4,
}
_LINEAR = "linear_attention"


def hybrid_sizes(config: Mapping[str, Any]) -> DecoderConfig:
    """`hybrid_layers` reads the layers' types, and `Rope.partial` the share that is rotated."""
    sizes = DecoderConfig.read({**config, "layer_types": None, "partial_rotary_factor": 1})
    return dataclasses.replace(sizes, norm_offset=1.0)


def linear_layers(config: Mapping[str, Any], depth: int, others: Sequence[str] = (FULL,)) -> list[bool]:
    """Whether each layer has Gated DeltaNet. `others` are the config's names for the layers with attention."""
    if (kinds := config["layer_types"]) is None:
        interval = count(config, "full_attention_interval")
        return [(layer + 1) % interval > 0 for layer in range(depth)]
    require_layer_types(kinds, (_LINEAR, *others), depth)
    return [kind == _LINEAR for kind in kinds]


def hybrid_layers(
    config: Mapping[str, Any], sizes: DecoderConfig, mlps: Sequence[Any], *, interleaved: bool = False
) -> list[DecoderLayer]:
    """A layer for each of the `mlps`. See `GatedDeltaNet` for `interleaved`."""
    require_fixed(config, _FIXED)
    linear = linear_layers(config, sizes.depth)
    bias = flag(config, "attention_bias")
    attention = SelfAttention(sizes, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)
    deltanet = GatedDeltaNet(sizes, DeltaNetConfig.read(config), interleaved=interleaved)
    layers = {(False, mlp): DecoderLayer(sizes, attention, mlp) for mlp in set(mlps)}
    layers |= {(True, mlp): DecoderLayer(sizes, deltanet, mlp, "linear_attn") for mlp in set(mlps)}
    return [layers[pair] for pair in zip(linear, mlps, strict=True)]


def hybrid_decoder(config: Mapping[str, Any], decoder: Architecture) -> Architecture:
    """A decoder of `hybrid_layers` names its kernel at start-up, and leaves out its checkpoint's predictor."""
    deltanet = DeltaNetConfig.read(config)
    return decoder.replace(
        logs=[*decoder.reporting.logs, functools.partial(delta_rule.log_kernel, deltanet.key_dim, deltanet.value_dim)],
        left_out={"mtp.": "the multi-token-prediction layers"},
        left_out_counts={key: ["mtp."] for key in ("mtp_num_hidden_layers", "num_mtp_layers") if config.get(key)},
    )
