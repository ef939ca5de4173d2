"""Gemma 3: a SigLIP tower on one square for each image, in front of `gemma3_text`."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jengine.batching.media import Media
from jengine.errors import ConfigError
from jengine.model import Architecture, Blueprint, Family
from jengine_models import gemma3_text
from jengine_models.layers.config import count, require_fixed
from jengine_models.layers.vision import processors, siglip
from jengine_models.layers.vision.compose import (
    LANGUAGE,
    compose,
    in_text_config,
    named,
    text_config,
    token_id,
    with_other_prefixes,
)
from jengine_models.layers.vision.images import check_pixels
from jengine_models.layers.vision.tower import PoolingProjector, TowerConfig

DEFAULTS = {
    "text_config": gemma3_text.DEFAULTS,
    "vision_config": siglip.DEFAULTS,
    "mm_tokens_per_image": 256,
    "image_token_index": 262144,
    "tie_word_embeddings": None,
}
_TOWER = "model.vision_tower"
_PROJECTOR = {
    "norm": "vision_tower.post_layernorm",
    "pooled_norm": "multi_modal_projector.mm_soft_emb_norm",
    "weight": "multi_modal_projector.mm_input_projection_weight",
}
# The other prefixes under which files have a part: as published, and then as versions of transformers save it.
_STORED = {
    f"{LANGUAGE}.": ["language_model.model."],
    f"{_TOWER}.": ["vision_tower.vision_model.", "vision_tower.", f"{_TOWER}.vision_model."],
    "model.multi_modal_projector.": ["multi_modal_projector."],
    "lm_head.": ["language_model.lm_head."],
}


def build(config: Mapping[str, Any]) -> Architecture:
    require_fixed(config["text_config"], {"final_logit_softcapping": None})  # transformers would ignore it here.
    language, tower = gemma3_text.build(text_config(config)), siglip.read_tower(config["vision_config"], 1)
    side = math.isqrt(tokens := count(config, "mm_tokens_per_image"))
    if side**2 != tokens or tower.table_side % side:
        raise ConfigError(f"mm_tokens_per_image: expected the square of a divisor of {tower.table_side}, got {tokens}")
    tower = dataclasses.replace(tower, merge_side=tower.table_side // side)
    projector = named(Blueprint.of(PoolingProjector(tower, language.sizes.width)), "model", _PROJECTOR)
    composed = compose(language, LANGUAGE, tower, [*siglip.parts(tower, _TOWER), projector])
    read = functools.partial(_read, tower, token_id(config, "image_token_index", language))
    composed = composed.replace(
        media=siglip.media_format(tower, ("pixel_values", "token_type_ids"), read),
        processor=processors.gemma3,
        left_out={f"{_TOWER}.head.": "the tower's pooling head"},
    )
    return with_other_prefixes(composed, _STORED)


def _read(tower: TowerConfig, image_token: int, ids: np.ndarray, inputs: Mapping[str, np.ndarray]) -> Media | None:
    channels, side = tower.patch_shape[0], tower.table_side * tower.patch_shape[1]
    images = inputs.get("pixel_values", np.zeros((0, channels, side, side), np.float32))
    check_pixels(images, images.shape[1:] == (channels, side, side), f"(images, {channels}, {side}, {side})")
    return siglip.from_tiles(tower, image_token, ids, images)


FAMILY = Family(
    DEFAULTS,
    build,
    synonyms={"image_token_id": "image_token_index"},
    respell=functools.partial(in_text_config, gemma3_text.as_published),
)
