"""Mistral Small 3.1 and Ministral 3, on text. Their Pixtral tower does not run, and an export copies it."""

from collections.abc import Mapping
from typing import Any

from jengine.errors import require_choice
from jengine.model import Architecture, Family
from jengine_models import ministral3, mistral
from jengine_models.layers.vision.compose import LANGUAGE, text_config, with_other_prefixes, within

_LANGUAGES = {"mistral": mistral.FAMILY, "ministral3": ministral3.FAMILY}
# Stands for the default of whichever type the language model has.
_BY_TYPE = object()
_DIFFERING = ("vocab_size", "num_hidden_layers", "head_dim", "rms_norm_eps", "pad_token_id", "sliding_window")
_TEXT_DEFAULTS = {**mistral.DEFAULTS, **dict.fromkeys(_DIFFERING, _BY_TYPE), "model_type": "mistral"}
DEFAULTS = {"text_config": _TEXT_DEFAULTS, "tie_word_embeddings": None}
_TOWER = {"model.vision_tower.": ["vision_tower."], "model.multi_modal_projector.": ["multi_modal_projector."]}
# The prefixes under which the published files have each part.
_STORED = {f"{LANGUAGE}.": ["language_model.model."], "lm_head.": ["language_model.lm_head."], **_TOWER}


def build(config: Mapping[str, Any]) -> Architecture:
    text = text_config(config)
    require_choice("text_config.model_type", text["model_type"], _LANGUAGES)
    family = _LANGUAGES[text["model_type"]]
    stated = {key: x for key, x in text.items() if x is not _BY_TYPE}
    language = within(LANGUAGE, family.build(family.with_defaults(stated)))
    return with_other_prefixes(language.replace(left_out=dict.fromkeys(_TOWER, "the vision tower")), _STORED)


FAMILY = Family(DEFAULTS, build)
