"""LongRoPE: one set of frequencies for Datums up to the model's original length, and another for longer ones."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jengine.batching.batch import Tokens
from jengine.errors import ConfigError, require_positive, suggest
from jengine.kernels.rotary import Rotation
from jengine_models.layers.config import count, factor
from jengine_models.layers.rope import Rope

_ORIGINAL = "original_max_position_embeddings"
_FACTORS = ("short_factor", "long_factor")
_KEYS = ("rope_type", *_FACTORS, "factor", "attention_factor", _ORIGINAL)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TwoRotations:
    short: Rotation
    long: Rotation
    original: int = dataclasses.field(metadata={"static": True})

    def for_lengths(self, lengths: jax.Array) -> Rotation:
        """`lengths` are those of each token's Datum."""
        is_long = (lengths > self.original)[:, None, None, None]
        return jnp.where(is_long, self.long[0], self.short[0]), jnp.where(is_long, self.long[1], self.short[1])


@dataclasses.dataclass(frozen=True, eq=False)
class LongRope:
    short: Rope
    long: Rope
    original: int

    @classmethod
    def read(cls, config: Mapping[str, Any], scaling: Mapping[str, Any], width: int) -> "LongRope":
        """It rotates the first `width` features of a head."""
        if unknown := sorted(scaling.keys() - set(_KEYS)):
            raise ConfigError(f"longrope takes no {unknown[0]!r}; {suggest(unknown[0], _KEYS)}")
        original = count(config, _ORIGINAL, least=2)
        if scaling.get(_ORIGINAL, original) != original:
            raise ConfigError(
                f"conflicting values: {_ORIGINAL} is {original}, and {scaling[_ORIGINAL]!r} in the scaling"
            )
        given = {"factor": config["max_position_embeddings"] / original}
        given |= {key: x for key, x in scaling.items() if x is not None}
        usual = math.sqrt(1 + math.log(max(factor(given, "factor"), 1)) / math.log(original))
        amplitude = factor({"attention_factor": usual} | given, "attention_factor")
        base = Rope.from_config({**config, "rope_scaling": None}, width).frequencies
        short, long = (Rope(base / _factors(scaling, key, len(base)), amplitude) for key in _FACTORS)
        return cls(short, long, original)

    def __call__(self, tokens: Tokens) -> TwoRotations:
        return TwoRotations(self.short(tokens), self.long(tokens), self.original)


def _factors(scaling: Mapping[str, Any], key: str, size: int) -> np.ndarray:
    factors = scaling.get(key)
    if not isinstance(factors, list | tuple) or len(factors) != size:
        raise ConfigError(f"longrope: {key}: expected a list of {size} numbers, got {factors!r:.200}")
    for one in factors:
        require_positive(f"longrope: {key}", one)
    return np.array(factors, float)
