"""Mistral Small 3.1 and Ministral 3, on text. Their Pixtral tower does not run, and an export copies it."""

import functools
from collections.abc import Mapping
from typing import Any

from jengine.errors import require_choice
from jengine.model import Architecture, Family
from jengine_models import ministral3, mistral
from jengine_models.layers.vision.compose import LANGUAGE, in_text_config, text_config, with_other_prefixes, within

DEFAULTS = {"text_config": mistral.DEFAULTS | {"model_type": "mistral"}, "tie_word_embeddings": None}
_LANGUAGES = {"mistral": mistral.build, "ministral3": ministral3.build}
_TOWER = {"model.vision_tower.": ["vision_tower."], "model.multi_modal_projector.": ["multi_modal_projector."]}
# The prefixes under which the published files have each part.
_STORED = {f"{LANGUAGE}.": ["language_model.model."], "lm_head.": ["language_model.lm_head."], **_TOWER}


def build(config: Mapping[str, Any]) -> Architecture:
    text = text_config(config)
    require_choice("text_config.model_type", text["model_type"], _LANGUAGES)
    language = within(LANGUAGE, _LANGUAGES[text["model_type"]](text))
    return with_other_prefixes(language.replace(left_out=dict.fromkeys(_TOWER, "the vision tower")), _STORED)


def _with_own_defaults(text: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**ministral3.OWN_DEFAULTS, **text} if text.get("model_type") == "ministral3" else text


FAMILY = Family(DEFAULTS, build, respell=functools.partial(in_text_config, _with_own_defaults))
