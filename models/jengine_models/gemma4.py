"""Gemma 4: images of any shape, pooled in squares of patches, in front of `gemma4_text`. Audio is not run."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jengine.batching.media import PIXELS, Media, MediaFormat
from jengine.batching.samples import refuse
from jengine.errors import ConfigError, DatumError
from jengine.model import Architecture, Blueprint, Family, Part
from jengine_models import gemma4_text
from jengine_models.layers.config import count, factor, flag, require_fixed
from jengine_models.layers.vision import processors
from jengine_models.layers.vision.compose import LANGUAGE, compose, in_text_config, named, text_config, token_id
from jengine_models.layers.vision.images import by_squares, check_pixels, find_places
from jengine_models.layers.vision.sandwich_tower import GridEmbedding, SandwichTowerLayer, StandardisingProjector
from jengine_models.layers.vision.tower import GRID, TowerConfig, axial_theta

_FIXED = {"hidden_activation": "gelu_pytorch_tanh", "attention_dropout": 0}
_SIZES = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12}
DEFAULTS = {
    "text_config": gemma4_text.DEFAULTS,
    "vision_config": {
        **_FIXED,
        **_SIZES,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 10240,
        "rms_norm_eps": 1e-6,
        "initializer_range": 0.02,
        "rope_parameters": None,
        "use_clipped_linears": False,
        "standardize": False,
    },
    "image_token_id": 258880,
    "audio_token_id": 258881,
    "video_token_id": 258884,
    "tie_word_embeddings": None,
}
_INPUTS = "pixel_values", "image_position_ids", "num_soft_tokens_per_image", "mm_token_type_ids"
_PROJECTOR = {"projection": "embed_vision.embedding_projection"} | {
    x: f"vision_tower.{x}" for x in ("std_bias", "std_scale")
}
_AUDIO = dict.fromkeys(("model.audio_tower.", "model.embed_audio."), "the audio tower")


def build(config: Mapping[str, Any]) -> Architecture:
    language, vision = gemma4_text.build(text_config(config)), config["vision_config"]
    tower = _tower(vision)
    layer = Blueprint.of(SandwichTowerLayer(tower, clipped=flag(vision, "use_clipped_linears")))
    projector = StandardisingProjector(tower, language.sizes.width, standardise=flag(vision, "standardize"))
    encoder = [
        named(
            Blueprint.of(GridEmbedding(tower)),
            "model.vision_tower.patch_embedder",
            {"table": "position_embedding_table"},
        ),
        *(Part.under(f"model.vision_tower.encoder.layers.{number}", layer) for number in range(tower.depth)),
        named(Blueprint.of(projector), "model", _PROJECTOR),
    ]
    others = [count(config, key, least=0) for key in ("audio_token_id", "video_token_id") if config[key] is not None]
    read = functools.partial(_read, tower, token_id(config, "image_token_id", language), others)
    forms = {PIXELS: (np.float32, tower.patch_shape), GRID: (np.int32, (2,))}
    composed = compose(language, LANGUAGE, tower, encoder)
    return composed.replace(
        media=MediaFormat(_INPUTS, read, forms, tower.merge_side**2),
        processor=processors.gemma4,
        left_out={**composed.checkpoint.left_out, **_AUDIO},
    )


def _tower(config: Mapping[str, Any]) -> TowerConfig:
    width, mlp_width, depth, heads = (count(config, key) for key in _SIZES)
    if width % (4 * heads):
        raise ConfigError(
            f"vision_config: expected a hidden_size that 4 x num_attention_heads={heads} divides, got {width}"
        )
    require_fixed(config, _FIXED | {"num_key_value_heads": heads, "head_dim": width // heads})
    shape = (3 * count(config, "patch_size") ** 2,)
    sides = count(config, "position_embedding_size"), count(config, "pooling_kernel_size")
    eps, std = factor(config, "rms_norm_eps"), factor(config, "initializer_range")
    return TowerConfig(width, mlp_width, depth, heads, shape, *sides, eps, std, axial_theta(config, 100.0))


def _read(
    tower: TowerConfig, image_token: int, others: list[int], ids: np.ndarray, inputs: Mapping[str, np.ndarray]
) -> Media | None:
    refuse("input_ids", ids, np.isin(ids, others), "no audio or video placeholder (only images are supported)")
    if ("pixel_values" in inputs) != ("image_position_ids" in inputs):
        raise DatumError("model_inputs: expected both of 'pixel_values' and 'image_position_ids', or neither")
    positions = inputs.get("image_position_ids", np.zeros((0, 0, 2), int))
    if positions.ndim != 3 or positions.shape[2] != 2 or positions.dtype.kind not in "iu":
        found = f"{positions.dtype} {positions.shape}"
        raise DatumError(f"image_position_ids: expected integers of shape (images, patches, 2), got {found}")
    shape = *positions.shape[:2], *tower.patch_shape
    pixels = inputs.get("pixel_values", np.zeros(shape, np.float32))
    check_pixels(pixels, pixels.shape == shape, f"{shape} for these image_position_ids")
    orders = [_order(tower, number, own) for number, own in enumerate(positions)]
    sizes = np.array([len(order) for order in orders], int)
    places = find_places(ids, image_token, sizes // tower.merge_side**2)
    if not len(places):
        return None
    taken = np.arange(len(orders)).repeat(sizes), np.concatenate(orders)
    arrays = {PIXELS: 2 * pixels[taken].astype(np.float32) - 1, GRID: positions[taken]}
    return Media(sizes, places, np.zeros((0, 0), np.int32), arrays)


def _order(tower: TowerConfig, number: int, positions: np.ndarray) -> np.ndarray:
    """An image's patches, less its padding, in the order that keeps each token's square together."""
    real = positions[(positions != -1).any(axis=1)].astype(np.int64)
    columns, rows = (int(side) + 1 for side in real.max(axis=0, initial=0))
    fits = rows * columns == len(real) and max(rows, columns) <= tower.table_side
    in_rows = fits and np.array_equal(positions[: len(real), ::-1], by_squares(rows, columns, 1))
    if not in_rows or rows % tower.merge_side or columns % tower.merge_side:
        raise DatumError(
            f"image_position_ids: expected image {number}'s patches as (x, y), row by row and then -1 for padding, "
            f"with sides of up to {tower.table_side} in steps of {tower.merge_side}"
        )
    return by_squares(rows, columns, tower.merge_side) @ np.array([columns, 1])


def _as_published(config: Mapping[str, Any]) -> Mapping[str, Any]:
    if config.get("vision_config", {}) is None:
        raise ConfigError("vision_config: expected a vision tower; save a Gemma 4 that has none as gemma4_text")
    return in_text_config(gemma4_text.as_published, config)


FAMILY = Family(DEFAULTS, build, respell=_as_published)
