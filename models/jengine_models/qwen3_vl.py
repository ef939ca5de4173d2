"""Qwen3-VL: images of any size, positions in time, height and width, and DeepStack features for the first layers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jengine.batching.media import PIXELS, Media, MediaFormat
from jengine.batching.samples import refuse
from jengine.errors import ConfigError, DatumError
from jengine.model import Architecture, Blueprint, Family, Part
from jengine_models import qwen3
from jengine_models.layers.config import count, factor, require_fixed
from jengine_models.layers.rope import Rope
from jengine_models.layers.vision import processors
from jengine_models.layers.vision.compose import LANGUAGE, compose, named, text_config, token_id
from jengine_models.layers.vision.images import by_squares, check_pixels, find_places
from jengine_models.layers.vision.tower import (
    GRID,
    SHARES,
    TAPS,
    PatchEmbedding,
    Projector,
    TowerConfig,
    TowerLayer,
    axial_theta,
)

DEFAULTS: dict[str, Any] = {
    "text_config": qwen3.DEFAULTS | {"rope_theta": 5e5, "max_position_embeddings": 128000},
    "vision_config": {
        "depth": 27,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 4304,
        "num_heads": 16,
        "in_channels": 3,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "out_hidden_size": 3584,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": (8, 16, 24),
        "initializer_range": 0.02,
        "rope_parameters": None,
    },
    "image_token_id": 151655,
    "video_token_id": 151656,
    "tie_word_embeddings": None,
}
MROPE_SECTION = (24, 20, 20)
_EMBEDDING = {"weight": "patch_embed.proj.weight", "bias": "patch_embed.proj.bias", "table": "pos_embed.weight"}
_LAYER = {"qkv.0": "attn.qkv", "out": "attn.proj", "fc1": "mlp.linear_fc1", "fc2": "mlp.linear_fc2"}
_PROJECTOR = {"fc1": "linear_fc1", "fc2": "linear_fc2"}


def build(config: Mapping[str, Any]) -> Architecture:
    return with_images(config, with_mrope(qwen3.build, text_config(config), MROPE_SECTION))


def with_images(config: Mapping[str, Any], language: Architecture) -> Architecture:
    """Put Qwen3-VL's tower in front of a language model."""
    tower = _tower(config["vision_config"])
    encoder = _encoder(config["vision_config"], tower, language.sizes.width)
    forms = {
        PIXELS: (np.float32, (math.prod(tower.patch_shape),)),
        TAPS: (np.int32, (4,)),
        SHARES: (np.float32, (4,)),
        GRID: (np.int32, (2,)),
    }
    tokens = token_id(config, "image_token_id", language), count(config, "video_token_id", least=0)
    names, read = ("pixel_values", "image_grid_thw", "mm_token_type_ids"), functools.partial(_read, tower, *tokens)
    media = MediaFormat(names, read, forms, tower.merge_side**2, position_axes=3)
    composed = compose(language, LANGUAGE, tower, encoder)
    return composed.replace(media=media, processor=processors.qwen3_vl)


def with_mrope(
    build_language: Callable[[Mapping[str, Any]], Architecture], config: Mapping[str, Any], usual: tuple[int, int, int]
) -> Architecture:
    """A language model whose RoPE turns with time, height and width. `usual` is the default of `mrope_section`."""
    scaling = dict(config["rope_scaling"] or {"rope_type": "default"})
    sections = scaling.pop("mrope_section", usual)
    require_fixed({"mrope_interleaved": scaling.pop("mrope_interleaved", True)}, {"mrope_interleaved": True})
    if not isinstance(sections, list | tuple) or len(sections) != 3 or any(type(n) is not int for n in sections):
        raise ConfigError(f"mrope_section: expected three integers, got {sections!r}")
    language = build_language({**config, "rope_scaling": scaling})
    rope = language.positional
    assert isinstance(rope, Rope)
    # Frequencies go to time, height and width in turn, and to time once their axis has had its share.
    turn, axes = np.divmod(np.arange(len(rope.frequencies)), 3)
    axes = np.where(turn < np.array(sections)[axes], axes, 0)
    return language.replace(positional=dataclasses.replace(rope, axes=axes))


def _tower(config: Mapping[str, Any]) -> TowerConfig:
    require_fixed(config, {"hidden_act": "gelu_pytorch_tanh"})
    width, mlp_width, depth, heads = (
        count(config, x) for x in ("hidden_size", "intermediate_size", "depth", "num_heads")
    )
    if width % (4 * heads):
        raise ConfigError(f"vision_config: expected a hidden_size that 4 x num_heads={heads} divides, got {width}")
    shape = tuple(count(config, key) for key in ("in_channels", "temporal_patch_size", "patch_size", "patch_size"))
    side = math.isqrt(positions := count(config, "num_position_embeddings"))
    if side**2 != positions:
        raise ConfigError(f"num_position_embeddings: expected a square number, got {positions}")
    merge, std = count(config, "spatial_merge_size"), factor(config, "initializer_range")
    return TowerConfig(width, mlp_width, depth, heads, shape, side, merge, 1e-6, std, axial_theta(config, 1e4))


def _encoder(config: Mapping[str, Any], tower: TowerConfig, outputs: int) -> list[Part]:
    if config["out_hidden_size"] != outputs:
        raise ConfigError(
            f"out_hidden_size: expected the text's hidden_size {outputs}, got {config['out_hidden_size']!r}"
        )
    tapped = config["deepstack_visual_indexes"]
    if not isinstance(tapped, list | tuple) or list(tapped) != [n for n in range(tower.depth) if n in tapped]:
        raise ConfigError(f"deepstack_visual_indexes: expected rising layers below depth={tower.depth}, got {tapped!r}")
    layer = Blueprint.of(TowerLayer(tower, fused_qkv=True))
    last, aside = (Blueprint.of(Projector(tower, outputs, mlp=True, aside=x)) for x in (False, True))
    parts = [named(Blueprint.of(PatchEmbedding(tower)), "model.visual", _EMBEDDING)]
    for number in range(tower.depth):
        parts.append(named(layer, f"model.visual.blocks.{number}", _LAYER))
        if number in tapped:
            parts.append(named(aside, f"model.visual.deepstack_merger_list.{tapped.index(number)}", _PROJECTOR))
    return [*parts, named(last, "model.visual.merger", _PROJECTOR)]


def _read(
    tower: TowerConfig, image_token: int, video_token: int, ids: np.ndarray, inputs: Mapping[str, np.ndarray]
) -> Media | None:
    refuse("input_ids", ids, ids == video_token, "no video placeholder (video is not supported)")
    grids, features = _check_grids(inputs, tower.merge_side), math.prod(tower.patch_shape)
    sizes = grids.prod(axis=1)
    pixels = inputs.get("pixel_values", np.zeros((0, features), np.float32))
    expected = f"({sizes.sum()}, {features}) for this image_grid_thw"
    check_pixels(pixels, pixels.shape == (sizes.sum(), features), expected)
    places = find_places(ids, image_token, sizes // tower.merge_side**2)
    if not len(places):
        return None
    arrays = zip(*(_patch_positions(tower, *grid) for grid in grids.tolist()), strict=True)
    others = dict(zip((TAPS, SHARES, GRID), map(np.concatenate, arrays), strict=True))
    return Media(sizes, places, _shifts(len(ids), places, grids // tower.merge_side), {PIXELS: pixels, **others})


def _check_grids(inputs: Mapping[str, np.ndarray], side: int) -> np.ndarray:
    """[images, 2]: rows and columns of patches."""
    if ("pixel_values" in inputs) != ("image_grid_thw" in inputs):
        raise DatumError("model_inputs: expected both of 'pixel_values' and 'image_grid_thw', or neither")
    grids = inputs.get("image_grid_thw", np.zeros((0, 3), int))
    if grids.ndim != 2 or grids.shape[1] != 3 or grids.dtype.kind not in "iu":
        raise DatumError(f"image_grid_thw: expected integers of shape (images, 3), got {grids.dtype} {grids.shape}")
    frames, sides = grids[:, 0], grids[:, 1:].astype(np.int64)
    refuse("image_grid_thw", frames, frames != 1, "1 frame (video is not supported)")
    refuse("image_grid_thw", sides, (sides < 1) | (sides % side > 0), f"sides that are positive multiples of {side}")
    return sides


@functools.lru_cache(maxsize=256)
def _patch_positions(tower: TowerConfig, rows: int, columns: int) -> tuple[np.ndarray, ...]:
    """The table is stretched over the image, corner to corner, and read bilinearly."""
    grid, last = by_squares(rows, columns, tower.merge_side), tower.table_side - 1
    before, past = np.divmod(grid * last / np.maximum([rows - 1, columns - 1], 1), 1)
    near, shares = np.stack([before, np.minimum(before + 1, last)], axis=2), np.stack([1 - past, past], axis=2)
    taps = near[:, 0, :, None] * tower.table_side + near[:, 1, None]
    products = shares[:, 0, :, None] * shares[:, 1, None]
    return taps.reshape(-1, 4).astype(np.int32), products.reshape(-1, 4).astype(np.float32), grid


def _shifts(length: int, places: np.ndarray, grids: np.ndarray) -> np.ndarray:
    """An image's tokens share one time and count rows and columns from it. Text goes on after its longer side."""
    shifts, done = np.zeros((length, 3), np.int32), 0
    for rows, columns in grids.tolist():
        start, size = places[done], rows * columns
        shifts[start : start + size] += np.indices((1, rows, columns)).reshape(3, -1).T - np.arange(size)[:, None]
        shifts[start + size :] += max(rows, columns) - size
        done += size
    return shifts


FAMILY = Family(DEFAULTS, build)
