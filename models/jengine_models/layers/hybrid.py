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
from jengine_models.layers.prediction import PredictionLayer, predicts, with_prediction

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
_PREDICTOR_COUNTS = ("mtp_num_hidden_layers", "num_mtp_layers")
_PREDICTOR_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "norm": "mtp.norm",
}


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
    """A layer for each of the `mlps`, and a predictor that trains, for `with_predictor` to wire up.

    See `GatedDeltaNet` for `interleaved`.
    """
    require_fixed(config, _FIXED)
    linear = linear_layers(config, sizes.depth)
    bias = flag(config, "attention_bias")
    attention = SelfAttention(sizes, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)
    deltanet = GatedDeltaNet(sizes, DeltaNetConfig.read(config), interleaved=interleaved)
    layers = {(False, mlp): DecoderLayer(sizes, attention, mlp) for mlp in set(mlps)}
    layers |= {(True, mlp): DecoderLayer(sizes, deltanet, mlp, "linear_attn") for mlp in set(mlps)}
    predictors = [PredictionLayer(sizes, attention, mlps[0])] if predicts(config, *_PREDICTOR_COUNTS) else []
    return [*(layers[pair] for pair in zip(linear, mlps, strict=True)), *predictors]


def with_predictor(config: Mapping[str, Any], sizes: DecoderConfig, decoder: Architecture) -> Architecture:
    """A `hybrid_decoder` of `hybrid_layers`, which trains its predictor if the config asks for that."""
    decoder = hybrid_decoder(config, decoder)
    if not predicts(config, *_PREDICTOR_COUNTS):
        return decoder
    decoder = with_prediction(config, sizes, decoder, "mtp.layers.0", _PREDICTOR_NAMES)
    return decoder.replace(left_out={}, left_out_counts={})


def hybrid_decoder(config: Mapping[str, Any], decoder: Architecture) -> Architecture:
    """A decoder with Gated DeltaNet names its kernel at start-up, and leaves out its checkpoint's predictor."""
    deltanet = DeltaNetConfig.read(config)
    return decoder.replace(
        logs=[*decoder.reporting.logs, functools.partial(delta_rule.log_kernel, deltanet.key_dim, deltanet.value_dim)],
        left_out={"mtp.": "the multi-token-prediction layers"},
        left_out_counts={key: ["mtp."] for key in _PREDICTOR_COUNTS if config.get(key)},
    )
