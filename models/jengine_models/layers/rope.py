"""Rotary position embeddings: default, linear, llama3 and YaRN, on all or a part of each head."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jengine.batching.batch import Tokens
from jengine.errors import ConfigError, require_choice, require_positive, suggest
from jengine.kernels.rotary import Rotation
from jengine_models.layers.config import FULL, SLIDING

_ORIGINAL = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
# For each type, the keys that it needs and the keys that it may have.
_KEYS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), (_ORIGINAL,)),
    "yarn": (
        ("factor",),
        (_ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}
# Keys that nothing here reads, with the value at which they change nothing.
_NEUTRAL = {_SHARE: 1, "extrapolation_factor": 1, "attn_factor": 1}


@dataclasses.dataclass(frozen=True, eq=False)
class Rope:
    frequencies: np.ndarray
    amplitude: float = 1.0
    axes: np.ndarray | None = None  # Which of a token's several positions each frequency turns with.

    @classmethod
    def from_config(cls, config: Mapping[str, Any], head_width: int) -> "Rope":
        theta = config["rope_theta"]
        require_positive("rope_theta", theta)
        given, length = dict(config["rope_scaling"] or {"rope_type": "default"}), config["max_position_embeddings"]
        # As in transformers, a value outside the scaling's own keys comes first.
        original = config.get(_ORIGINAL) or given.get(_ORIGINAL) or length
        require_positive(_ORIGINAL, original)
        if given.get("rope_type") == "yarn" and "factor" in given and given["factor"] is None:
            given["factor"] = length / original
        kind, scaling = _check_scaling(given)
        base = float(theta) ** -(np.arange(0, head_width, 2) / head_width)
        if kind == "default":
            return cls(base)
        if kind == "linear":
            return cls(base / scaling["factor"])
        if kind == "llama3":
            turns = original * base / (2 * math.pi)
            kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
            return cls(base * (kept + (1 - kept) / scaling["factor"]))
        kept = _yarn_kept(scaling, theta, original, head_width)
        return cls(base * (kept + (1 - kept) / scaling["factor"]), _yarn_amplitude(scaling))

    @classmethod
    def partial(cls, config: Mapping[str, Any], head_width: int) -> "Rope":
        """On the first `partial_rotary_factor` of each head's features."""
        scaling, width = rotated_part(config, head_width)
        return cls.from_config({**config, "rope_scaling": scaling}, width)

    @classmethod
    def proportional(cls, config: Mapping[str, Any], head_width: int) -> "Rope":
        """The whole head's frequencies, of which only the fastest share turn. The others are 0."""
        scaling = {"factor": 1.0, **config["rope_scaling"], "rope_type": "linear"}
        share = scaling.pop(_SHARE, 1.0)
        require_positive(_SHARE, share)
        if share > 1:
            raise ConfigError(f"{_SHARE}: expected at most 1, got {share}")
        frequencies = cls.from_config({**config, "rope_scaling": scaling}, head_width).frequencies
        return cls(frequencies * (np.arange(len(frequencies)) < share * head_width // 2))

    def __call__(self, tokens: Tokens) -> Rotation:
        """Angles are float32: bfloat16 cannot tell 256 from 257."""
        signed = np.stack([-self.frequencies, self.frequencies]).astype(np.float32)
        positions = tokens.positions[:, None]
        if self.axes is not None and tokens.position_shifts is not None:
            positions = positions + tokens.position_shifts[:, self.axes]
        angles = positions.astype(jnp.float32)[:, None, None] * signed[None, None]
        return self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)


@dataclasses.dataclass(frozen=True, eq=False)
class RopeByType:
    """A Rope for each of a model's `layer_types`."""

    ropes: Mapping[str, Rope]

    @classmethod
    def read(cls, parameters: Any, head_widths: Mapping[str, int], length: int) -> "RopeByType":
        """`parameters` are a config's `rope_parameters`, and `length` is its `max_position_embeddings`.

        They must be complete, since transformers fills in nothing when it reads them from an export.
        """
        ropes = {}
        for kind, head_width in head_widths.items():
            own = parameters.get(kind) if isinstance(parameters, Mapping) else None
            scaling = dict(own) if isinstance(own, Mapping) else {}
            needed = ["rope_type", "rope_theta", *[_ORIGINAL] * (scaling.get("rope_type") in ("yarn", "llama3"))]
            if any(scaling.get(key) is None for key in needed):
                raise ConfigError(f"rope_parameters: expected {kind!r} to have {', '.join(needed)}, got {own!r:.200}")
            config = {
                "rope_theta": scaling.pop("rope_theta"),
                "rope_scaling": scaling,
                "max_position_embeddings": length,
            }
            require_choice("rope_type", scaling["rope_type"], [*_KEYS, "proportional"])
            read = Rope.proportional if scaling["rope_type"] == "proportional" else Rope.from_config
            ropes[kind] = read(config, head_width)
        return cls(ropes)

    @classmethod
    def unscaled_in_windows(cls, config: Mapping[str, Any], head_width: int, window_theta: float) -> "RopeByType":
        """The config's RoPE is that of the full layers. The sliding ones have the default RoPE."""
        configs = {FULL: config, SLIDING: {**config, "rope_theta": window_theta, "rope_scaling": None}}
        return cls({kind: Rope.from_config(configs[kind], head_width) for kind in dict.fromkeys(config["layer_types"])})

    def __call__(self, tokens: Tokens) -> dict[str, Rotation]:
        return {kind: rope(tokens) for kind, rope in self.ropes.items()}


def rotated_part(config: Mapping[str, Any], head_width: int) -> tuple[dict[str, Any], int]:
    """The scaling without its `partial_rotary_factor`, and how many of a head's features turn."""
    scaling = dict(config["rope_scaling"] or {"rope_type": "default"})
    # As in transformers, the scaling's own value comes first.
    share = scaling.pop(_SHARE, config[_SHARE])
    require_positive(_SHARE, share)
    width = int(head_width * min(share, 2))
    if width % 2 or not 0 < width <= head_width:
        raise ConfigError(f"{_SHARE}: expected a share of head_dim={head_width} that is an even size, got {share}")
    return scaling, width


def without_window_rope(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], Any]:
    """transformers 5 saves an entry of `rope_parameters` for each type of layer.

    Gives the config with only that of the full layers, and the theta of the sliding ones if it has any.
    """
    nested = config.get("rope_parameters")
    if not isinstance(nested, Mapping) or nested.keys().isdisjoint((FULL, SLIDING)):
        return config, None
    local = nested.get(SLIDING) or {}
    if not isinstance(local, Mapping) or local.get("rope_type", "default") != "default":
        raise ConfigError(f"rope_parameters: expected {SLIDING!r} to have the default RoPE, got {local!r:.200}")
    return {**config, "rope_parameters": nested.get(FULL)}, local.get("rope_theta")


def _check_scaling(given: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    scaling = {key: value for key, value in given.items() if value is not None}
    kind = scaling.pop("rope_type")
    require_choice("rope_type", kind, _KEYS)
    required, optional = _KEYS[kind]
    scaling.pop("finetuned", None)  # A note on the checkpoint, which only dynamic YaRN reads.
    if "attention_factor" in scaling:  # It holds the product with this factor.
        scaling.pop("attn_factor", None)
    if kind in ("default", "linear"):  # Their frequencies do not depend on it.
        scaling.pop(_ORIGINAL, None)
    for key, only in _NEUTRAL.items():
        if scaling.pop(key, only) != only:
            raise ConfigError(f"{key}: only {only} is supported with these RoPE settings, got {given[key]!r}")
    if unknown := sorted(scaling.keys() - {*required, *optional}):
        key = unknown[0]
        raise ConfigError(f"{kind} RoPE takes no {key!r}; {suggest(key, ['rope_type', *required, *optional])}")
    for key in {*required, *scaling} - {"truncate"}:
        if key in required or scaling[key] != 0:
            require_positive(f"{kind} RoPE: {key}", scaling.get(key))
    if kind == "llama3" and scaling["low_freq_factor"] >= scaling["high_freq_factor"]:
        raise ConfigError("llama3 RoPE: expected low_freq_factor below high_freq_factor")
    return kind, scaling


def _yarn_kept(scaling: Mapping[str, Any], theta: float, original: int, width: int) -> np.ndarray:
    """For each frequency, how much of it is left unscaled: all of a fast one, none of a slow one."""

    def index_with(turns: float) -> float:
        return width * math.log(original / (2 * math.pi * turns)) / (2 * math.log(theta))

    low, high = index_with(scaling.get("beta_fast") or 32), index_with(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return 1 - np.clip((np.arange(width // 2) - low) / (high - low or 0.001), 0, 1)


def yarn_gain(scaling: Mapping[str, Any], strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(scaling["factor"], 1))


def _yarn_amplitude(scaling: Mapping[str, Any]) -> float:
    if "attention_factor" in scaling:
        return scaling["attention_factor"]
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return yarn_gain(scaling, scaling["mscale"]) / yarn_gain(scaling, scaling["mscale_all_dim"])
    return yarn_gain(scaling, 1)
