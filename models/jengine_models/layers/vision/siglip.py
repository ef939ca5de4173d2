"""The SigLIP tower: its config, its tensors' names, and square tiles cut into its patches."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jengine.batching.media import PIXELS, Media, MediaFormat
from jengine.errors import ConfigError
from jengine.model import Blueprint, Part
from jengine_models.layers.config import count, factor, require_fixed
from jengine_models.layers.vision.compose import named
from jengine_models.layers.vision.images import by_squares, find_places
from jengine_models.layers.vision.tower import SHARES, TAPS, PatchEmbedding, TowerConfig, TowerLayer

_FIXED = {"hidden_act": "gelu_pytorch_tanh", "attention_dropout": 0}
DEFAULTS = _FIXED | {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
    "initializer_range": 0.02,
}
_EMBEDDING = {"weight": "patch_embedding.weight", "bias": "patch_embedding.bias", "table": "position_embedding.weight"}
_LAYER = {f"qkv.{number}": f"self_attn.{letter}_proj" for number, letter in enumerate("qkv")} | {
    "out": "self_attn.out_proj",
    "norm1": "layer_norm1",
    "norm2": "layer_norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}


def read_tower(config: Mapping[str, Any], merge_side: int) -> TowerConfig:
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


def parts(tower: TowerConfig, prefix: str) -> list[Part]:
    """Up to the last norm, which is the projector's."""
    layer = Blueprint.of(TowerLayer(tower, fused_qkv=False))
    layers = (named(layer, f"{prefix}.encoder.layers.{number}", _LAYER) for number in range(tower.depth))
    return [named(Blueprint.of(PatchEmbedding(tower)), f"{prefix}.embeddings", _EMBEDDING), *layers]


def media_format(tower: TowerConfig, names: tuple[str, ...], read: Callable[..., Media | None]) -> MediaFormat:
    forms = {PIXELS: (np.float32, (math.prod(tower.patch_shape),)), TAPS: (np.int32, (1,)), SHARES: (np.float32, (1,))}
    return MediaFormat(names, read, forms, tower.merge_side**2)


def from_tiles(tower: TowerConfig, image_token: int, ids: np.ndarray, tiles: np.ndarray) -> Media | None:
    """`tiles` are [tiles, channels, side, side], and have been checked."""
    (channels, patch, _), merge = tower.patch_shape, tower.merge_side
    side = tiles.shape[-1] // patch
    sizes = np.full(len(tiles), side**2)
    places = find_places(ids, image_token, sizes // merge**2)
    if not len(places):
        return None
    cut = tiles[..., : side * patch, : side * patch].reshape(len(tiles), channels, *[side // merge, merge, patch] * 2)
    pixels = cut.transpose(0, 2, 5, 3, 6, 1, 4, 7).reshape(sizes.sum(), -1)
    taps = np.tile(_table_rows(tower, side), len(tiles))[:, None]
    arrays = {PIXELS: pixels, TAPS: taps, SHARES: np.ones(taps.shape, np.float32)}
    return Media(sizes, places, np.zeros((0, 0), np.int32), arrays)


def _table_rows(tower: TowerConfig, side: int) -> np.ndarray:
    """A tile of another size than the table's reads the entry in which each patch begins."""
    rows, columns = (by_squares(side, side, tower.merge_side) * tower.table_side // side).T
    return rows * tower.table_side + columns
