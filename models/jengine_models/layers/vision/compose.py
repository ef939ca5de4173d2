"""A vision tower and its projectors, in front of a language model."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jengine.batching.batch import Batch
from jengine.errors import ConfigError
from jengine.kernels.attention import Attention
from jengine.model import Architecture, Blueprint, Part
from jengine.model.checkpoint_map import Spelling, whole
from jengine.model.info import ComposeDataBatchInfo, token_totals
from jengine_models.layers.config import count
from jengine_models.layers.vision.tower import PerToken, TowerConfig

logger = logging.getLogger(__name__)
LANGUAGE = "model.language_model"  # Where most families keep their language model's tensors.


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The outer config says whether the head is tied, as in transformers. Older files leave that to the inner one."""
    text, tied = config["text_config"], config["tie_word_embeddings"]
    return {**text} if tied is None else {**text, "tie_word_embeddings": tied}


def in_text_config(
    respell: Callable[[Mapping[str, Any]], Mapping[str, Any]], config: Mapping[str, Any]
) -> Mapping[str, Any]:
    """A language model's `Family.respell`, for the whole model's config."""
    text = config.get("text_config")
    return {**config, "text_config": respell(text)} if isinstance(text, Mapping) else config


def token_id(config: Mapping[str, Any], key: str, language: Architecture) -> int:
    if (found := count(config, key, least=0)) >= language.sizes.vocab_size:
        raise ConfigError(f"{key}: expected an id below vocab_size={language.sizes.vocab_size}, got {found}")
    return found


def named(blueprint: Blueprint, prefix: str, names: Mapping[str, str]) -> Part:
    """`names` are a checkpoint's for the module's tensors or their owners, where they differ."""

    def stored(path: str) -> str:
        owner, _, tensor = path.rpartition(".")
        return names.get(path) or f"{names.get(owner, owner)}.{tensor}"

    return Part(blueprint, {path: f"{prefix}.{stored(path)}" for path, _ in blueprint.tensors})


def moved(prefix: str, name: str) -> str:
    """The name that a tensor of a language model has in the whole model."""
    return prefix + name.removeprefix("model") if name.startswith("model.") else name


def also_within(prefix: str, language: Architecture) -> Architecture:
    """transformers saves a language model that came from a whole one under the names that it had there."""

    def spellings(name: str, shape: tuple[int, ...]) -> list[Spelling]:
        usual, *others = language.checkpoint.spellings(name, shape)
        return [usual, *language.checkpoint.spellings(moved(prefix, name), shape), *(others or [usual])]

    left_out = language.checkpoint.left_out
    return language.replace(spellings=spellings, left_out={**left_out, **_moved_keys(prefix, left_out)})


def _moved_keys(prefix: str, named: Mapping[str, str]) -> dict[str, str]:
    return {moved(prefix, name): x for name, x in named.items()}


def within(prefix: str, language: Architecture) -> Architecture:
    """The checkpoint has the language model's "model." tensors under `prefix`. It may have no Optax links."""

    def move(part: Part) -> Part:
        return Part(part.blueprint, {path: moved(prefix, name) for path, name in part.names.items()})

    return language.map_parts(move).replace(
        aliases={alias: moved(prefix, name) for alias, name in language.checkpoint.aliases.items()},
        left_out=_moved_keys(prefix, language.checkpoint.left_out),
        export_config={"tie_word_embeddings": bool(language.checkpoint.aliases)},
        # transformers can load a language model without its tower, and an adapter may have been made on that.
        adapter_prefixes={short: moved(prefix, short) for short in ("model.layers.", "model.embed_tokens.")},
    )


def with_other_prefixes(whole_model: Architecture, others: Mapping[str, Sequence[str]]) -> Architecture:
    """`others` are what files may have in place of each prefix of the model's names, the published one first."""

    def names(name: str) -> list[str]:
        prefix = next(prefix for prefix in others if name.startswith(prefix))
        return [*(other + name.removeprefix(prefix) for other in others[prefix]), name]

    checkpoint = whole_model.checkpoint
    return whole_model.replace(
        spellings=lambda name, _: [whole(stored) for stored in names(name)],
        aliases={stored: name for alias, name in checkpoint.aliases.items() for stored in names(alias)},
        left_out={stored: what for prefix, what in checkpoint.left_out.items() for stored in names(prefix)},
        adapter_prefixes={**checkpoint.adapter_prefixes, **{x: own for own in others for x in others[own]}},
    )


def compose(language: Architecture, prefix: str, tower: TowerConfig, encoder: Sequence[Part]) -> Architecture:
    """The `encoder` in front of a language model that lies `within` the prefix."""

    def flops(totals: ComposeDataBatchInfo) -> float:
        attention = 4 * tower.depth * tower.width * float(totals.squared_image_patches)
        return 2 * per_token * float(totals.step_consumed_img_tokens) + attention

    is_projector = functools.cache(lambda blueprint: isinstance(blueprint.unbound(), PerToken))
    # A projector runs once a token, and the rest once a patch. The table is only looked up.
    per_token = sum(
        math.prod(spec.shape) * (1 if is_projector(part.blueprint) else tower.merge_side**2)
        for part in encoder
        for path, spec in part.blueprint.tensors
        if len(spec.shape) > 1 and path != "table"
    )
    return within(prefix, language).replace(
        encoder=encoder,
        encoder_flops=flops,
        pre_batch_info=image_totals,
        logs=[*language.reporting.logs, _log_attention],
    )


def _log_attention(device: Any, dtype: jnp.dtype, attention: Attention) -> None:
    if attention.over_segments is not None and attention.for_spans is None and not attention.images_on_cudnn:
        logger.warning(
            "the encoder's attention runs on the slow blockwise kernel; cuDNN needs JAX 0.11.2 and cuDNN 9.18.1 for it"
        )


def image_totals(batch: Batch) -> ComposeDataBatchInfo:
    tokens, squares = jnp.int32(0), jnp.float32(0)
    if batch.tokens.media_rows is not None and batch.patch_spans is not None:
        tokens = (batch.tokens.media_rows >= 0).sum(dtype=jnp.int32)
        seen = batch.patch_spans.last - batch.patch_spans.first + 1
        squares = jnp.where(seen > 1, seen, 0).sum(dtype=jnp.float32)
    return ComposeDataBatchInfo(
        **vars(token_totals(batch)), step_consumed_img_tokens=tokens, squared_image_patches=squares
    )
