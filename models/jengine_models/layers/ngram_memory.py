"""Hashed n-gram embeddings, which some layers add to their residual streams through a gate."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.errors import ConfigError
from jengine.kernels import convolution
from jengine.model import Architecture, Context, Recurrence, RecurrenceSpec, parameter
from jengine.model.checkpoint_map import Spelling, whole
from jengine_models.layers.basic import Linear, Weight, project
from jengine_models.layers.config import DecoderConfig, count
from jengine_models.layers.ngram_hash import HASH_DEFAULTS, NgramHash
from jengine_models.layers.streams import StreamNorm, Streams

MEMORY_DEFAULTS = HASH_DEFAULTS | {
    "ple_layer_ids": None,
    "ple_embed_dim": None,
    "ple_conv_kernel_size": 4,
    "make_ngram_vocab_size_divisible_by": 128,
    "split_ngram_parts": 512,
    "eos_token_id": None,
}
_TABLE = ".ngram_embedding.weight"
_MAX_TABLES = 16


class _NgramEmbedding(nnx.Module):
    def __init__(self, config: Mapping[str, Any], hashed: NgramHash, width: int, std: float) -> None:
        if width % (heads := len(hashed.sizes)):
            raise ConfigError(f"ple_embed_dim: expected a multiple of the {heads} n-gram heads, got {width}")
        step = count(config, "make_ngram_vocab_size_divisible_by")
        rows = -(-sum(hashed.sizes) // step) * step
        self.hashed = hashed
        self.ngram_embedding = Weight(parameter(rows, width // heads, std=std, axes=("expert", "looked_up")))

    def __call__(self, context: Context) -> jax.Array:
        # Before a Datum's start a window holds 0, which then reads as the end token.
        ids = context.tokens.input_ids[:, None, None] - self.hashed.end_id
        windows = context.recur(Recurrence(_windows, (len(self.hashed.multipliers) - 1, 1)), ids.astype(jnp.float32))
        rows = self.hashed.rows(windows[:, 0, ::-1, 0].astype(jnp.int32) + self.hashed.end_id)
        looked_up = context.look_up_sharded(self.ngram_embedding.weight[...], rows)
        return looked_up.reshape(len(rows), -1).astype(context.dtype)


def _windows(earlier: jax.Array, starts: jax.Array, ids: jax.Array, _: Any) -> tuple[jax.Array, jax.Array]:
    return convolution.windows(earlier, starts, ids)


class NgramMemory(nnx.Module):
    def __init__(self, sizes: DecoderConfig, streams: Streams, config: Mapping[str, Any], table: int) -> None:
        width = sizes.width if config["ple_embed_dim"] is None else count(config, "ple_embed_dim")
        self.ple_embedding = _NgramEmbedding(config, NgramHash.read(config, table), width, sizes.std)
        self.key_proj = Linear(width, streams.number * sizes.width, bias=False, std=sizes.std, scalable=False)
        self.value_proj = Linear(width, sizes.width, bias=False, std=sizes.std, scalable=False)
        self.norm_key, self.norm_query, self.norm_conv = (StreamNorm(sizes, streams) for _ in range(3))
        taps = count(config, "ple_conv_kernel_size")
        self.conv1d = Weight(parameter(streams.number * sizes.width, 1, taps, float32=True))
        self.spec = RecurrenceSpec(streams.number, sizes.width, sizes.width, products=0)

    @jax.named_scope("ngram_memory")
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        key, value = project(self.ple_embedding(context), (self.key_proj, self.value_proj))
        products = self.norm_key(key).astype(jnp.float32) * self.norm_query(x)  # [tokens, streams, width]
        score = products.sum(axis=2, keepdims=True) * value.shape[1] ** -0.5
        gate = jax.nn.sigmoid(jnp.sign(score) * jnp.sqrt(jnp.maximum(jnp.abs(score), 1e-6)))
        gated = (gate * value[:, None]).astype(x.dtype)

        filters, dilation = self.conv1d.weight[...], len(self.ple_embedding.hashed.multipliers)
        state = (filters.shape[2] - 1) * dilation, value.shape[1]
        convolve = Recurrence(functools.partial(convolution.scan, dilation=dilation), state)
        convolved = context.recur(convolve, self.norm_conv(gated), filters.reshape(*gated.shape[1:], -1))
        return (gated + convolved).reshape(x.shape)


def memories(config: Mapping[str, Any], sizes: DecoderConfig, streams: Streams) -> dict[int, NgramMemory]:
    """By the number of their layer. The config counts those from 1."""
    ids = [] if config["ple_layer_ids"] is None else config["ple_layer_ids"]
    valid = isinstance(ids, list | tuple) and all(type(n) is int and 1 <= n <= sizes.depth for n in ids)
    if not valid or len(ids) > _MAX_TABLES:
        raise ConfigError(
            f"ple_layer_ids: expected up to {_MAX_TABLES} layers from 1 to {sizes.depth}, got {ids!r:.80}"
        )
    return {n - 1: NgramMemory(sizes, streams, config, table) for table, n in enumerate(sorted(set(ids)))}


def with_memories(
    config: Mapping[str, Any], decoder: Architecture, by_layer: Mapping[int, NgramMemory]
) -> Architecture:
    """A checkpoint has each table in parts, and the hash's numbers beside it."""
    parts = count(config, "split_ngram_parts")

    def spellings(name: str, shape: tuple[int, ...]) -> Any:
        if not name.endswith(_TABLE):
            return decoder.checkpoint.spellings(name, shape)
        step, stem = -(-shape[0] // parts), name.removesuffix(".weight")
        starts = enumerate(range(0, shape[0], step))
        apart: Spelling = {f"{stem}.shard_{n}.weight": (slice(start, start + step),) for n, start in starts}
        return [apart, whole(name)]

    constants = {}
    for layer, memory in by_layer.items():
        hashed = memory.ple_embedding.hashed
        stored = {"layer_multipliers": hashed.multipliers, "ngram_heads_vocab_sizes": hashed.sizes}
        for name, values in (stored | {"ngram_heads_offsets": hashed.offsets}).items():
            constants[f".layers.{layer}.ple.ple_embedding.{name}"] = values
    return decoder.replace(spellings=spellings, constants=constants)
