"""Idefics3 and SmolVLM: square tiles through a SigLIP tower and a pixel shuffle, into a Llama."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jengine.batching.media import PIXELS, Media, MediaFormat
from jengine.errors import ConfigError, DatumError
from jengine.model import Architecture, Blueprint, Family
from jengine_models import llama
from jengine_models.layers.config import count, factor, require_fixed
from jengine_models.layers.vision import processors
from jengine_models.layers.vision.compose import compose, named, text_config, token_id
from jengine_models.layers.vision.images import by_squares, check_pixels, find_places
from jengine_models.layers.vision.tower import SHARES, TAPS, PatchEmbedding, Projector, TowerConfig, TowerLayer

_FIXED = {"hidden_act": "gelu_pytorch_tanh", "attention_dropout": 0}
DEFAULTS = {
    "text_config": llama.DEFAULTS | {"model_type": "llama"},
    "vision_config": _FIXED
    | {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_channels": 3,
        "image_size": 224,
        "patch_size": 32,
        "layer_norm_eps": 1e-6,
        "initializer_range": 0.02,
    },
    "image_token_id": 128257,
    "scale_factor": 2,
    "tie_word_embeddings": None,
}
_EMBEDDING = {"weight": "patch_embedding.weight", "bias": "patch_embedding.bias", "table": "position_embedding.weight"}
_LAYER = {f"qkv.{number}": f"self_attn.{letter}_proj" for number, letter in enumerate("qkv")} | {
    "out": "self_attn.out_proj",
    "norm1": "layer_norm1",
    "norm2": "layer_norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}
_PROJECTOR = {"norm": "vision_model.post_layernorm", "fc2": "connector.modality_projection.proj"}


def build(config: Mapping[str, Any]) -> Architecture:
    require_fixed(config["text_config"], {"model_type": "llama"})
    language, tower = llama.build(text_config(config)), _tower(config["vision_config"], count(config, "scale_factor"))
    layer = Blueprint.of(TowerLayer(tower, fused_qkv=False))
    encoder = [
        named(Blueprint.of(PatchEmbedding(tower)), "model.vision_model.embeddings", _EMBEDDING),
        *(named(layer, f"model.vision_model.encoder.layers.{number}", _LAYER) for number in range(tower.depth)),
        named(Blueprint.of(Projector(tower, language.sizes.width, mlp=False)), "model", _PROJECTOR),
    ]
    forms = {PIXELS: (np.float32, (math.prod(tower.patch_shape),)), TAPS: (np.int32, (1,)), SHARES: (np.float32, (1,))}
    read = functools.partial(_read, tower, token_id(config, "image_token_id", language))
    media = MediaFormat(("pixel_values", "pixel_attention_mask"), read, forms, tower.merge_side**2)
    composed = compose(language, "model.text_model", tower, encoder)
    return composed.replace(media=media, processor=processors.idefics3)


def _tower(config: Mapping[str, Any], merge_side: int) -> TowerConfig:
    require_fixed(config, _FIXED)
    keys = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    width, mlp_width, depth, heads = (count(config, key) for key in keys)
    if width % heads:
        raise ConfigError(
            f"vision_config: expected a hidden_size that num_attention_heads={heads} divides, got {width}"
        )
    patch = count(config, "patch_size")
    shape, side = (count(config, "num_channels"), patch, patch), count(config, "image_size", least=patch) // patch
    eps, std = factor(config, "layer_norm_eps"), factor(config, "initializer_range")
    return TowerConfig(width, mlp_width, depth, heads, shape, side, merge_side, eps, std)


def _read(tower: TowerConfig, image_token: int, ids: np.ndarray, inputs: Mapping[str, np.ndarray]) -> Media | None:
    (channels, patch, _), merge = tower.patch_shape, tower.merge_side
    tiles = inputs.get("pixel_values", np.zeros((0, channels, patch * merge, patch * merge), np.float32))
    side = tiles.shape[-1] // patch if tiles.ndim == 4 else 0
    fits = side > 0 and side % merge == 0 and tiles.shape[1:3] == (channels, tiles.shape[3])
    check_pixels(tiles, fits, f"(tiles, {channels}, side, side), with a side of a multiple of {merge} patches")
    tiles = _real_tiles(tiles, inputs.get("pixel_attention_mask"))
    sizes = np.full(len(tiles), side**2)
    places = find_places(ids, image_token, sizes // merge**2)
    if not len(places):
        return None
    cut = tiles[..., : side * patch, : side * patch].reshape(len(tiles), channels, *[side // merge, merge, patch] * 2)
    pixels = cut.transpose(0, 2, 5, 3, 6, 1, 4, 7).reshape(sizes.sum(), -1)
    taps = np.tile(_table_rows(tower, side), len(tiles))[:, None]
    arrays = {PIXELS: pixels, TAPS: taps, SHARES: np.ones(taps.shape, np.float32)}
    return Media(sizes, places, np.zeros((0, 0), np.int32), arrays)


def _real_tiles(tiles: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Without the tiles of zeros with which the processor pads a batch."""
    real = np.array([tile.any() for tile in tiles], bool)
    if mask is not None and (mask.shape != (len(tiles), *tiles.shape[2:]) or not mask[real].all()):
        raise DatumError(
            f"pixel_attention_mask: expected ones of shape {(len(tiles), *tiles.shape[2:])}, got the shape "
            f"{mask.shape}; tiles that are partly padding are not supported"
        )
    return tiles if real.all() else tiles[real]


def _table_rows(tower: TowerConfig, side: int) -> np.ndarray:
    """A tile of another size than the table's reads the entry in which each patch begins."""
    rows, columns = (by_squares(side, side, tower.merge_side) * tower.table_side // side).T
    return rows * tower.table_side + columns


FAMILY = Family(DEFAULTS, build)
