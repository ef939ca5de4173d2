"""YaRN's settings where transformers and vLLM read a config differently."""

import logging
import math
import numbers
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger(__name__)
_ORIGINAL, _LENGTH = "original_max_position_embeddings", "max_position_embeddings"


def with_attention_factor(scaling: dict[str, Any]) -> dict[str, Any]:
    """vLLM multiplies YaRN's amplitude by `attn_factor`, and transformers reads only the product."""
    factor, extra = scaling.get("factor"), scaling.get("attn_factor")
    if scaling.get("attention_factor") is not None or scaling.get("mscale"):
        return scaling
    if not isinstance(factor, numbers.Real) or not isinstance(extra, numbers.Real):
        return scaling
    return scaling | {"attention_factor": float(extra) * (1 + 0.1 * math.log(max(float(factor), 1)))}


def stretched(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that tell a server how far an override of YaRN stretches the context. They change no maths."""
    scaling = config.get("rope_scaling") or {}
    if scaling.get("rope_type") != "yarn" or overrides.keys().isdisjoint(("rope_scaling", "rope_parameters")):
        return {}
    original = config.get(_ORIGINAL) or scaling.get(_ORIGINAL) or config[_LENGTH]
    length = config[_LENGTH]
    if _LENGTH not in overrides:
        length = max(length, round(original * (scaling.get("factor") or 1)))
    return {"rope_scaling": {**scaling, _ORIGINAL: original}, _LENGTH: length}


def log_stretch(settings: Mapping[str, Any], *_: Any) -> None:
    original = settings["rope_scaling"][_ORIGINAL]
    logger.info(
        "YaRN stretches the context from %d to %d tokens, and an export's %s says so",
        *(original, settings[_LENGTH], _LENGTH),
    )
