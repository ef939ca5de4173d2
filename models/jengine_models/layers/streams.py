"""A decoder with several residual streams, which lie side by side in the hidden states.

A hyper-connection takes each norm's place. It mixes the streams into a block's input, and gives each stream a gain for
the block's output.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels.matmul import EXPENSIVE
from jengine.kernels.norm import grouped_rms_norm
from jengine.kernels.recompute import keeping_inputs
from jengine.model import Context, LayerOutput, parameter
from jengine_models.layers.basic import Linear
from jengine_models.layers.config import DecoderConfig, count
from jengine_models.layers.decoder import Embedding, Head

STREAM_DEFAULTS = {"hc_count": 4, "hc_lowrank": 320}
Block = Callable[[jax.Array, Context], jax.Array]


class Streams(NamedTuple):
    number: int
    rank: int  # Of the map from the streams to their shares in a block's input.

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "Streams":
        return cls(count(config, "hc_count", least=2), count(config, "hc_lowrank"))


class StreamNorm(nnx.Module):
    """An RMS norm of each stream, from [tokens, streams · width] to [tokens, streams, width]."""

    def __init__(self, config: DecoderConfig, streams: Streams) -> None:
        self.width, self.eps, self.offset = config.width, config.eps, config.norm_offset
        self.weight = parameter(streams.number * config.width, mean=1 - self.offset)

    def __call__(self, x: jax.Array) -> jax.Array:
        return grouped_rms_norm(x.reshape(len(x), -1, self.width), self.weight[...] + self.offset, self.eps)


class HyperConnection(nnx.Module):
    def __init__(self, config: DecoderConfig, streams: Streams, *, gains: bool = True) -> None:
        # These stay out of FP8, since they scale the whole residual path.
        linear = functools.partial(Linear, bias=False, std=config.std, scalable=False)
        width = streams.number * config.width
        self.hc_norm = StreamNorm(config, streams)
        self.input_mix_weight_down, self.input_mix_weight_up = linear(width, streams.rank), linear(streams.rank, width)
        self.block_inject_weight = linear(width, streams.number) if gains else None

    @jax.named_scope("hyper_connection")
    def __call__(self, x: jax.Array) -> tuple[jax.Array, Any]:
        """A block's input, and the [tokens, streams] gains."""
        normed = self.hc_norm(x)
        flat, number = normed.reshape(x.shape), normed.shape[1]
        low_rank = jax.nn.silu(self.input_mix_weight_down(flat).astype(jnp.float32) / number).astype(x.dtype)
        mixed = _mixed(normed, self.input_mix_weight_up(low_rank).reshape(normed.shape))
        if self.block_inject_weight is None:
            return mixed, None
        return mixed, 2 * jax.nn.sigmoid(self.block_inject_weight(flat).astype(jnp.float32) / number)


@keeping_inputs
def _mixed(normed: jax.Array, logits: jax.Array) -> jax.Array:
    return (jax.nn.sigmoid(logits.astype(jnp.float32)) * normed).mean(axis=1).astype(normed.dtype)


@keeping_inputs
def _added(x: jax.Array, output: jax.Array, gains: jax.Array) -> jax.Array:
    return (x + (gains[:, :, None] * output[:, None]).reshape(x.shape)).astype(x.dtype)


class StreamEmbedding(Embedding):
    def __init__(self, config: DecoderConfig, streams: Streams) -> None:
        super().__init__(config)
        self.streams = streams.number

    def __call__(self, context: Context) -> jax.Array:
        return jnp.tile(super().__call__(context), (1, self.streams))  # type: ignore[arg-type]


class StreamLayer(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        streams: Streams,
        attention: Block,
        mlp: Callable[[jax.Array, Context], LayerOutput],
        attention_name: str,
        memory: Block | None = None,
    ) -> None:
        """See `DecoderLayer`. A `memory` reads every stream, and adds to them first."""
        self.ple = memory
        self.attn_hyper_connection = HyperConnection(config, streams)
        self.attention_name = attention_name
        setattr(self, attention_name, attention)
        self.mlp_hyper_connection = HyperConnection(config, streams)
        self.mlp = mlp

    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        if self.ple is not None:
            x += self.ple(x, context)
        mixed, gains = self.attn_hyper_connection(x)
        x = _added(x, getattr(self, self.attention_name)(mixed, context), gains)
        mixed, gains = self.mlp_hyper_connection(x)
        output = self.mlp(mixed, context)
        kept = checkpoint_name(output.hidden, EXPENSIVE)  # The gains' gradient needs it.
        return dataclasses.replace(output, hidden=_added(x, kept, gains))


class StreamHead(Head):
    def __init__(self, config: DecoderConfig, streams: Streams) -> None:
        super().__init__(config)
        del self.norm
        self.hyper_connection_mixer = HyperConnection(config, streams, gains=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.hyper_connection_mixer(x)[0]
