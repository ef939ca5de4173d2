"""The sizes of a decoder, read from a Hugging Face config."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from jengine.errors import ConfigError, require_positive
from jengine.model.family import MAX_LAYERS

FULL, SLIDING = "full_attention", "sliding_attention"
# A value of these keys that differs from the one here would change the maths in a way that no layer implements.
_FIXED: dict[str, Any] = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
}
# Defaults that every decoder family has in transformers.
DECODER_DEFAULTS: dict[str, Any] = _FIXED | {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "head_dim": None,
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "layer_types": None,
    "pad_token_id": None,
}
_COUNTS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_OPTIONAL_COUNTS = ("num_key_value_heads", "head_dim")
# Far above any real model's sizes. A larger one would fill the host's memory, or overflow an index, unexplained.
_MAX_COUNT = 2**24
_LIMITS = {
    **dict.fromkeys(("num_hidden_layers", "depth"), MAX_LAYERS),
    **dict.fromkeys(("head_dim", "global_head_dim", "qk_rope_head_dim", "num_attention_heads", "num_heads"), 2**14),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_num_value_heads"), 2**14),
    **dict.fromkeys(("mamba_num_heads", "mamba_head_dim", "ssm_state_size"), 2**14),
    **dict.fromkeys(("indexer_n_heads", "indexer_head_dim", "split_ngram_parts"), 2**14),
    # Each tap is traced.
    **dict.fromkeys(("linear_conv_kernel_dim", "conv_kernel", "ple_conv_kernel_size", "indexer_compress_ratio"), 64),
    **dict.fromkeys(("hc_count", "heads_per_ngram"), 64),
    "ngram_size": 8,
    "ngram_vocab_size_base": 2**27,  # The hash's remainders must have four bits to spare.
    "seed": 2**64 - 1,
    **dict.fromkeys(("max_position_embeddings", "sliding_window"), 2**31 - 1),
    "intermediate_size": 2**48,  # Only a device holds anything of this size, and it reports when it is full.
}


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    mlp_width: int
    depth: int
    heads: int
    kv_heads: int
    head_width: int
    eps: float
    std: float
    tied: bool
    pad_id: int | None
    windows: tuple[int | None, ...]  # For each layer, how many keys a token sees; None for all.
    # Constant factors on the embedding, on what a layer adds to the residual, and on the logits.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # The logits become cap · tanh(logits / cap).
    norm_offset: float = 0.0  # The RMS norms multiply by this plus their weight.

    @classmethod
    def read(cls, config: Mapping[str, Any], *, sliding: bool = False) -> "DecoderConfig":
        """A family that is `sliding` has the key `sliding_window`, and gives each layer its entry of `windows`."""
        require_fixed(config, _FIXED)
        for key in (*_COUNTS, "max_position_embeddings", *_OPTIONAL_COUNTS):
            if config[key] is not None or key not in _OPTIONAL_COUNTS:
                require_positive(key, config[key], integer=True)
                count(config, key)
        for key in ("rms_norm_eps", "initializer_range"):
            require_positive(key, config[key])
        vocab_size, width, mlp_width, depth, heads = (config[key] for key in _COUNTS)
        kv_heads, head_width = config["num_key_value_heads"] or heads, config["head_dim"] or width // heads
        if heads % kv_heads:
            raise ConfigError(f"num_key_value_heads: expected a divisor of num_attention_heads={heads}, got {kv_heads}")
        if head_width % 2 or not head_width:
            raise ConfigError(f"head_dim: RoPE needs an even head size, got {head_width}")
        eps, std, tied = config["rms_norm_eps"], config["initializer_range"], flag(config, "tie_word_embeddings")
        sizes = vocab_size, width, mlp_width, depth, heads, kv_heads, head_width
        return cls(*sizes, eps, std, tied, _pad_id(config), _windows(config, depth, sliding))


def flag(config: Mapping[str, Any], key: str) -> bool:
    if not isinstance(config[key], bool):
        raise ConfigError(f"{key}: expected true or false, got {config[key]!r}")
    return config[key]


def count(config: Mapping[str, Any], key: str, *, least: int = 1) -> int:
    value = config[key]
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{key}: expected an integer of at least {least}, got {value!r}")
    if int(value) > (most := _LIMITS.get(key, _MAX_COUNT)):
        raise ConfigError(f"{key}: expected at most {most:,}, got {value}")
    return int(value)


def factor(config: Mapping[str, Any], key: str) -> float:
    require_positive(key, config[key])
    return float(config[key])


def strength(config: Mapping[str, Any], key: str) -> float:
    """A coefficient, which null or 0 switches off."""
    value = config[key]
    if value is None or (value == 0 and not isinstance(value, bool)):
        return 0.0
    try:
        return factor(config, key)
    except ConfigError:
        raise ConfigError(f"{key}: expected a number of at least 0, got {value!r}") from None


def require_fixed(config: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    for key, only in fixed.items():
        other_names = ("swish",) if only == "silu" else ()
        if config[key] not in (only, None, *other_names):
            raise ConfigError(f"{key}: only {only!r} is supported, got {config[key]!r}")


def with_one_window(config: Mapping[str, Any]) -> tuple[DecoderConfig, int | None]:
    """The sizes of a family whose `sliding_window` holds for every layer, and that window."""
    require_fixed(config, {"layer_types": None})
    sizes = DecoderConfig.read(config, sliding=True)
    return sizes, sizes.windows[0]


def with_layer_types(config: Mapping[str, Any], *, period: int) -> dict[str, Any]:
    """Unless the config lists its layers' types, every `period`-th layer sees all keys and the others a window."""
    depth = count(config, "num_hidden_layers")
    usual = [SLIDING if (layer + 1) % period else FULL for layer in range(depth)]
    return {**config, "layer_types": config["layer_types"] or usual}


def require_layer_types(kinds: Any, known: Sequence[str], depth: int) -> None:
    if not isinstance(kinds, list | tuple) or len(kinds) != depth or any(kind not in known for kind in kinds):
        choices = " or ".join(map(repr, known))
        raise ConfigError(f"layer_types: expected {choices} for each of the {depth} layers, got {kinds!r:.200}")


def _pad_id(config: Mapping[str, Any]) -> int | None:
    pad_id = config["pad_token_id"]
    if not isinstance(pad_id, int | None) or abs(pad_id or 0) > _MAX_COUNT:
        raise ConfigError(f"pad_token_id: expected a token's id, got {pad_id!r}")
    return pad_id + config["vocab_size"] if pad_id is not None and pad_id < 0 else pad_id


def _windows(config: Mapping[str, Any], depth: int, sliding: bool) -> tuple[int | None, ...]:
    window = count(config, "sliding_window") if sliding and config["sliding_window"] is not None else None
    if not (kinds := config["layer_types"]):
        return (window,) * depth
    known = [FULL] if window is None else [FULL, SLIDING]
    require_layer_types(kinds, known, depth)
    return tuple(window if kind == SLIDING else None for kind in kinds)
