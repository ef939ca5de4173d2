"""A pre-norm decoder, and its tensors' names in a Hugging Face checkpoint."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jengine.batching.batch import Tokens
from jengine.kernels.matmul import EXPENSIVE
from jengine.model import (
    Architecture,
    AttentionSpec,
    Blueprint,
    Context,
    LayerOutput,
    Part,
    RecurrenceSpec,
    apply_linear,
    look_up,
    parameter,
)
from jengine.model.architecture import Sizes
from jengine_models.layers.basic import RMSNorm, scaled, takes_tiles
from jengine_models.layers.config import DecoderConfig

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Embedding(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.weight = parameter(config.vocab_size, config.width, std=config.std, axes=("vocab", "embed"), table=True)
        self.pad_id, self.scale = config.pad_id, config.embedding_scale

    def __call__(self, context: Context) -> jax.Array | LayerOutput:
        rows = look_up(self, "weight", context.tokens.input_ids, self.pad_id)
        # Cast after the lookup, so that the gradients of a repeated token add up in float32.
        return scaled(rows, self.scale).astype(context.dtype)


class DecoderLayer(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        attention: Callable[[jax.Array, Context], jax.Array],
        mlp: Callable[[jax.Array, Context], LayerOutput],
        attention_name: str = "self_attn",
    ) -> None:
        """`attention` is any module in which tokens meet, and `attention_name` is a checkpoint's for it."""
        self.input_layernorm = RMSNorm(config.width, config.eps, config.norm_offset)
        self.attention_name = attention_name
        setattr(self, attention_name, attention)
        self.post_attention_layernorm = RMSNorm(config.width, config.eps, config.norm_offset)
        self.mlp, self.scale = mlp, config.residual_scale

    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        normed, x = self.input_layernorm.with_residual(x)
        attended = getattr(self, self.attention_name)(normed, context)
        # The sum is kept instead of the projection, which lets the matrix product do the adding.
        x = checkpoint_name(x + scaled(attended, self.scale), EXPENSIVE)
        if takes_tiles(self.mlp):
            return LayerOutput(context.by_tiles(lambda rows: self._second_half(rows, context).hidden, x))
        return self._second_half(x, context)

    def _second_half(self, x: jax.Array, context: Context) -> LayerOutput:
        normed, x = self.post_attention_layernorm.with_residual(x)
        added = self.mlp(normed, context)
        return dataclasses.replace(added, hidden=x + scaled(added.hidden, self.scale))


class Head(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.norm = RMSNorm(config.width, config.eps, config.norm_offset)
        self.weight = parameter(config.vocab_size, config.width, std=config.std, axes=("vocab", "embed"), table=True)
        self.scale, self.cap = config.logit_scale, config.logit_cap

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        logits = scaled(apply_linear(self, "weight", hidden).astype(jnp.float32), self.scale)
        return logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)


def decoder(
    config: DecoderConfig,
    layers: Sequence[nnx.Module],
    rope: Callable[[Tokens], Any],
    *,
    top_k: int = 0,
    embedding: nnx.Module | None = None,
    head: nnx.Module | None = None,
) -> Architecture:
    """An embedding, the layers and a head. A token runs `top_k` of a layer's experts.

    An `embedding` or a `head` of your own holds its table as its `weight`.
    """
    embed = Part.under("model", Blueprint.of(Embedding(config) if embedding is None else embedding))
    blueprints = {layer: Blueprint.of(layer) for layer in dict.fromkeys(layers)}
    last = Part.under("model", Blueprint.of(Head(config) if head is None else head))
    return Architecture(
        embed=Part(embed.blueprint, {**embed.names, "weight": _EMBEDDING}),
        layers=[Part.under(f"model.layers.{index}", blueprints[layer]) for index, layer in enumerate(layers)],
        head=Part(last.blueprint, {**last.names, "weight": _EMBEDDING if config.tied else _HEAD}),
        positional=rope,
        sizes=_sizes(config, embed.blueprint, last.blueprint, layers, blueprints, top_k),
        attends_only=True,
        aliases={_HEAD: _EMBEDDING} if config.tied else {},
    )


def _sizes(
    config: DecoderConfig,
    embed: Blueprint,
    head: Blueprint,
    layers: Sequence[nnx.Module],
    blueprints: dict[nnx.Module, Blueprint],
    top_k: int,
) -> Sizes:
    declared = {layer: _mixer_specs(layer) for layer in blueprints}
    specs = [spec for layer in layers for spec in declared[layer]]
    # Layers that hold no spec pass a scale and a window to `context.attend`, and have the config's heads.
    specs = specs or [AttentionSpec(config.heads, config.kv_heads, config.head_width)] * len(layers)
    attention = [spec for spec in specs if isinstance(spec, AttentionSpec)]
    recurrences = [spec for spec in specs if isinstance(spec, RecurrenceSpec)]
    matrices = [spec for layer in layers for _, spec in blueprints[layer].tensors if spec.matrix]
    matrices += [spec for _, spec in embed.tensors if "adapter" in spec.accepts]  # Its linears, and not its tables.
    matrices += [spec for _, spec in head.tensors if spec.matrix]
    weights = sum(math.prod(spec.shape[1:]) * (top_k if spec.by_expert else spec.shape[0]) for spec in matrices)
    weights += sum(spec.products for spec in recurrences)

    def flops(keys: float) -> float:
        return 6 * weights + sum(_attention_flops(spec, keys) for spec in attention)

    return Sizes(config.vocab_size, config.width, attention, top_k, flops, recurrences)


def _attention_flops(spec: AttentionSpec, keys: float) -> float:
    """An indexer scores every group of keys, in the forward pass alone. Its budget counts as a window."""
    if (indexer := spec.indexer) is None:
        return 12 * spec.heads * spec.head_dim * _keys_seen(keys, spec.window)
    scores = 2 * indexer.heads * indexer.head_dim * keys / indexer.group
    return 12 * spec.heads * spec.head_dim * _keys_seen(keys, indexer.budget) + scores


def _keys_seen(keys: float, window: int | None) -> float:
    """The mean over a Datum of twice `keys` tokens, whose first ones see less than a whole window."""
    return keys if window is None or 2 * keys <= window else window - window**2 / (4 * keys)


def _mixer_specs(layer: nnx.Module) -> list[AttentionSpec | RecurrenceSpec]:
    modules = (node for _, node in nnx.iter_graph(layer) if isinstance(node, nnx.Module))
    specs = (getattr(module, "spec", None) for module in modules)
    return [spec for spec in specs if isinstance(spec, AttentionSpec | RecurrenceSpec)]
