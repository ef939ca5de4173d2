"""Tiny vision-language models, and Datums with random images."""

import numpy as np

import jengine
from support import EXPERTS, GEMMA, GEMMA4_MOE, GEMMA4_SHARED, HYBRID, SHARED_EXPERT, TINY, VOCAB

# The ids past those of the tests' tokenizer.
IMAGE, VIDEO, TEXT_IDS = VOCAB - 1, VOCAB - 2, VOCAB - 2
_TEXT = {key: value for key, value in TINY.items() if key not in ("model_type", "tie_word_embeddings")}
# Three DeepStack features and three layers, so that a pipeline of two takes a feature to its second stage.
TINY_QWEN3_VL = {
    "model_type": "qwen3_vl",
    "text_config": _TEXT
    | {
        "num_hidden_layers": 3,
        "head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
    },
    "vision_config": {
        "depth": 3,
        "hidden_size": 24,
        "intermediate_size": 20,
        "num_heads": 3,
        "patch_size": 4,
        "out_hidden_size": 32,
        "num_position_embeddings": 25,
        "deepstack_visual_indexes": [0, 1, 2],
        "initializer_range": 0.2,
    },
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "tie_word_embeddings": True,
}
_SHALLOW = TINY_QWEN3_VL["vision_config"] | {"depth": 1, "deepstack_visual_indexes": [0]}
TINY_QWEN3_VL_MOE = TINY_QWEN3_VL | {
    "model_type": "qwen3_vl_moe",
    "text_config": TINY_QWEN3_VL["text_config"]
    | EXPERTS
    | {"num_hidden_layers": 2, "mlp_only_layers": [0], "num_experts": 4, "router_aux_loss_coef": 0.0},
    "vision_config": _SHALLOW,
}
TINY_QWEN3_5 = TINY_QWEN3_VL | {
    "model_type": "qwen3_5",
    "text_config": _TEXT | HYBRID | {"rope_parameters": HYBRID["rope_parameters"] | {"mrope_section": [2, 1, 1]}},
    "vision_config": _SHALLOW | {"deepstack_visual_indexes": []},
}
TINY_QWEN3_5_MOE = TINY_QWEN3_5 | {
    "model_type": "qwen3_5_moe",
    "text_config": TINY_QWEN3_5["text_config"] | SHARED_EXPERT,
    "tie_word_embeddings": False,
}
TINY_IDEFICS3 = {
    "model_type": "idefics3",
    "text_config": _TEXT | {"model_type": "llama", "pad_token_id": 2},
    "vision_config": {
        "num_hidden_layers": 2,
        "hidden_size": 24,
        "intermediate_size": 20,
        "num_attention_heads": 2,
        "image_size": 24,
        "patch_size": 4,
        "initializer_range": 0.2,
    },
    "image_token_id": IMAGE,
    "scale_factor": 2,
    "tie_word_embeddings": False,
}
# An image is longer than the window.
TINY_GEMMA3 = {
    "model_type": "gemma3",
    "text_config": _TEXT | GEMMA | {"sliding_window": 6, "query_pre_attn_scalar": 8},
    "vision_config": TINY_IDEFICS3["vision_config"] | {"num_hidden_layers": 1, "vision_use_head": False},
    "mm_tokens_per_image": 9,
    "image_token_index": IMAGE,
}
_GEMMA4_TOWER = {
    "num_hidden_layers": 1,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "patch_size": 2,
    "position_embedding_size": 40,
    "initializer_range": 0.2,
}
TINY_GEMMA4_MOE = {
    "model_type": "gemma4",
    "text_config": _TEXT | GEMMA4_MOE | {"sliding_window": 6},
    "vision_config": _GEMMA4_TOWER | {"standardize": True},
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
}
TINY_GEMMA4_SHARED = TINY_GEMMA4_MOE | {
    "text_config": _TEXT | GEMMA4_SHARED,
    "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True},
}


def _datum(rng, text, counts, media):
    """`text` tokens before and after each run of placeholders. Those are never targets."""
    runs = [run for n in counts for run in (np.full(n, IMAGE), rng.integers(TEXT_IDS, size=text))]
    ids = np.concatenate([rng.integers(TEXT_IDS, size=text), *runs, [1]])
    weights = rng.random(len(ids) - 1) * (ids[1:] != IMAGE)
    return jengine.Datum({"input_ids": ids[:-1], **media}, {"target_tokens": ids[1:], "weights": weights})


def qwen_datum(seed, text, *grids):
    """With an image for each (rows, columns) of patches."""
    rng, sizes = np.random.default_rng(seed), [rows * columns for rows, columns in grids]
    pixels = rng.standard_normal((sum(sizes), 96), np.float32)
    media = {"pixel_values": pixels, "image_grid_thw": [(1, *grid) for grid in grids]} if grids else {}
    return _datum(rng, text, [size // 4 for size in sizes], media)


def idefics_datum(seed, text, tiles, side=24):
    rng = np.random.default_rng(seed)
    pixels = rng.standard_normal((tiles, 3, side, side), np.float32)
    media = {"pixel_values": pixels, "pixel_attention_mask": np.ones((tiles, side, side), int)} if tiles else {}
    return _datum(rng, text, [(side // 8) ** 2] * tiles, media)


def gemma3_datum(seed, text, images):
    return with_model_inputs(idefics_datum(seed, text, images), pixel_attention_mask=None)


def gemma4_datum(seed, text, *grids):
    """With an image for each (rows, columns) of patches, padded to 90 as the processor pads to its budget."""
    rng, positions = np.random.default_rng(seed), np.full((len(grids), 90, 2), -1)
    for own, (rows, columns) in zip(positions, grids, strict=True):
        own[: rows * columns] = [(x, y) for y in range(rows) for x in range(columns)]
    media = {"pixel_values": rng.random((len(grids), 90, 12), np.float32), "image_position_ids": positions}
    return _datum(rng, text, [rows * columns // 9 for rows, columns in grids], media if grids else {})


def qwen_mix():
    """Text alone, and one or two images that are not square."""
    images = [(), [(4, 6)], [(2, 10), (8, 4)], (), [(10, 6)], [(2, 2), (6, 4)], (), [(4, 14)], [(6, 2)]]
    return [qwen_datum(seed, 1 + 3 * (seed % 4), *grids) for seed, grids in enumerate(images)]


def with_model_inputs(datum, **inputs):
    """None takes an input away."""
    merged = {name: x for name, x in (datum.model_inputs | inputs).items() if x is not None}
    return jengine.Datum(merged, datum.loss_fn_inputs)
