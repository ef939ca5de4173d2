"""Qwen3.5 and its successors: Gated DeltaNet in three of four layers, behind Qwen3-VL's tower without DeepStack."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from jengine.model import Architecture, Family
from jengine_models import qwen3_vl
from jengine_models.layers.basic import GatedMLP
from jengine_models.layers.decoder import decoder
from jengine_models.layers.hybrid import HYBRID_DEFAULTS, hybrid_layers, hybrid_sizes, with_predictor
from jengine_models.layers.prediction import PREDICTION_DEFAULTS
from jengine_models.layers.rope import Rope
from jengine_models.layers.vision.compose import LANGUAGE, also_within, text_config

Build = Callable[[Mapping[str, Any]], Architecture]
TEXT_DEFAULTS = {
    **HYBRID_DEFAULTS,
    **PREDICTION_DEFAULTS,
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_key_value_heads": 4,
}
_MROPE_SECTION = (11, 11, 10)


def _language(config: Mapping[str, Any]) -> Architecture:
    sizes = hybrid_sizes(config)
    mlp = GatedMLP(sizes.width, sizes.mlp_width, bias=False, std=sizes.std)
    layers = hybrid_layers(config, sizes, [mlp] * sizes.depth)
    return with_predictor(config, sizes, decoder(sizes, layers, Rope.partial(config, sizes.head_width)))


def families(text_defaults: Mapping[str, Any], build_language: Build, **tower_defaults: Any) -> tuple[Family, Family]:
    """The family with images, and the one of its language model alone."""
    tower = {key: x for key, x in qwen3_vl.DEFAULTS["vision_config"].items() if key != "deepstack_visual_indexes"}
    defaults = {
        "text_config": text_defaults,
        "vision_config": tower | tower_defaults,
        "image_token_id": 248056,
        "video_token_id": 248057,
        "tie_word_embeddings": None,
    }
    with_images = Family(defaults, functools.partial(_with_images, build_language))
    return with_images, Family(text_defaults, functools.partial(_alone, build_language))


def _with_images(build_language: Build, config: Mapping[str, Any]) -> Architecture:
    language = qwen3_vl.with_mrope(build_language, text_config(config), _MROPE_SECTION)
    tower = config["vision_config"] | {"deepstack_visual_indexes": ()}
    return qwen3_vl.with_images({**config, "vision_config": tower}, language)


def _alone(build_language: Build, config: Mapping[str, Any]) -> Architecture:
    return also_within(LANGUAGE, qwen3_vl.with_mrope(build_language, config, _MROPE_SECTION))


FAMILY, TEXT_FAMILY = families(TEXT_DEFAULTS, _language)
