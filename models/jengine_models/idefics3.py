"""Idefics3 and SmolVLM: square tiles through a SigLIP tower and a pixel shuffle, into a Llama."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jengine.batching.media import Media
from jengine.errors import DatumError
from jengine.model import Architecture, Blueprint, Family
from jengine_models import llama
from jengine_models.layers.config import count, require_fixed
from jengine_models.layers.vision import processors, siglip
from jengine_models.layers.vision.compose import compose, named, text_config, token_id
from jengine_models.layers.vision.images import check_pixels
from jengine_models.layers.vision.tower import Projector, TowerConfig

DEFAULTS = {
    "text_config": llama.DEFAULTS | {"model_type": "llama"},
    "vision_config": siglip.DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    "image_token_id": 128257,
    "scale_factor": 2,
    "tie_word_embeddings": None,
}
_PROJECTOR = {"norm": "vision_model.post_layernorm", "fc2": "connector.modality_projection.proj"}


def build(config: Mapping[str, Any]) -> Architecture:
    require_fixed(config["text_config"], {"model_type": "llama"})
    language = llama.build(text_config(config))
    tower = siglip.read_tower(config["vision_config"], count(config, "scale_factor"))
    projector = named(Blueprint.of(Projector(tower, language.sizes.width, mlp=False)), "model", _PROJECTOR)
    encoder = [*siglip.parts(tower, "model.vision_model"), projector]
    read = functools.partial(_read, tower, token_id(config, "image_token_id", language))
    media = siglip.media_format(tower, ("pixel_values", "pixel_attention_mask"), read)
    composed = compose(language, "model.text_model", tower, encoder)
    return composed.replace(media=media, processor=processors.idefics3)


def _read(tower: TowerConfig, image_token: int, ids: np.ndarray, inputs: Mapping[str, np.ndarray]) -> Media | None:
    (channels, patch, _), merge = tower.patch_shape, tower.merge_side
    tiles = inputs.get("pixel_values", np.zeros((0, channels, patch * merge, patch * merge), np.float32))
    side = tiles.shape[-1] // patch if tiles.ndim == 4 else 0
    fits = side > 0 and side % merge == 0 and tiles.shape[1:3] == (channels, tiles.shape[3])
    check_pixels(tiles, fits, f"(tiles, {channels}, side, side), with a side of a multiple of {merge} patches")
    tiles = _real_tiles(tiles, inputs.get("pixel_attention_mask"))
    return siglip.from_tiles(tower, image_token, ids, tiles)


def _real_tiles(tiles: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Without the tiles of zeros with which the processor pads a batch."""
    real = np.array([tile.any() for tile in tiles], bool)
    if mask is not None and (mask.shape != (len(tiles), *tiles.shape[2:]) or not mask[real].all()):
        raise DatumError(
            f"pixel_attention_mask: expected ones of shape {(len(tiles), *tiles.shape[2:])}, got the shape "
            f"{mask.shape}; tiles that are partly padding are not supported"
        )
    return tiles if real.all() else tiles[real]


FAMILY = Family(DEFAULTS, build)
