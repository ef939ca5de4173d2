"""Layers that each have one norm and one mixer, and the pattern of letters that lists their kinds."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from jengine.errors import ConfigError
from jengine.model import Context, LayerOutput
from jengine_models.layers.basic import RMSNorm
from jengine_models.layers.config import DecoderConfig

PATTERN = "hybrid_override_pattern"
MAMBA, EXPERTS, ATTENTION, MLP = "ME*-"
_LISTS = ("layers_block_type", "layer_types")
_LETTERS = {"moe": EXPERTS, "mlp": MLP} | dict.fromkeys(("mamba", "linear_attention"), MAMBA)
_LETTERS |= dict.fromkeys(("attention", "full_attention"), ATTENTION)


class OneMixerLayer(nnx.Module):
    def __init__(self, config: DecoderConfig, mixer: Callable[[jax.Array, Context], jax.Array | LayerOutput]) -> None:
        self.norm, self.mixer = RMSNorm(config.width, config.eps), mixer

    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        normed, x = self.norm.with_residual(x)
        added = self.mixer(normed, context)
        if not isinstance(added, LayerOutput):
            added = LayerOutput(added)
        return dataclasses.replace(added, hidden=x + added.hidden)


def with_pattern(config: Mapping[str, Any]) -> dict[str, Any]:
    """A `Family.respell`. As in transformers, a list of kinds comes before the pattern, and either gives the depth."""
    respelt = {key: x for key, x in config.items() if key not in _LISTS}
    for key in _LISTS:
        if (kinds := config.get(key)) is not None:
            if not isinstance(kinds, list | tuple) or not all(isinstance(x, str) and x in _LETTERS for x in kinds):
                raise ConfigError(f"{key}: expected a list of {', '.join(map(repr, _LETTERS))}, got {kinds!r:.200}")
            respelt[PATTERN] = "".join(_LETTERS[kind] for kind in kinds)
    if PATTERN not in respelt:
        return respelt
    if not isinstance(pattern := respelt[PATTERN], str) or not pattern or not set(pattern) <= set(_LETTERS.values()):
        raise ConfigError(f"{PATTERN}: expected one of M, E, * and - for each layer, got {pattern!r:.200}")
    if (depth := respelt.get("num_hidden_layers")) not in (None, len(pattern)):
        raise ConfigError(f"num_hidden_layers: expected the {len(pattern)} layers of {pattern!r:.200}, got {depth!r}")
    return respelt | {"num_hidden_layers": len(pattern)}


def layer_pattern(config: Mapping[str, Any], depth: int) -> str:
    """An override of the depth alone cuts the pattern short, or repeats it."""
    return "".join(itertools.islice(itertools.cycle(config[PATTERN]), depth))
