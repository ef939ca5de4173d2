"""Grouped-query self-attention."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.kernels.mlp import sigmoid_gated
from jengine.kernels.rotary import rotate
from jengine.model import AttentionSpec, Context, parameter
from jengine.model.context import TensorShard
from jengine.model.tensors import Axis
from jengine_models.layers.basic import Linear, RMSNorm, project
from jengine_models.layers.config import DecoderConfig
from jengine_models.layers.indexer import Indexer


class SelfAttention(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        *,
        qkv_bias: bool,
        out_bias: bool,
        qk_norm: bool = False,
        scale: float | None = None,
        window: int | None = None,
        gated: bool = False,
        sinks: bool = False,
        two_way_images: bool = False,
        rotary: bool = True,
        indexer: Indexer | None = None,
    ) -> None:
        """In a `gated` one, each head's rows of `q_proj` are its query and then a sigmoid gate for its output.

        With `sinks`, each head's softmax has one more logit, which is learned and has no value. An `indexer`
        chooses the keys that each query sees.
        """
        self.gated = gated
        self.heads = config.heads
        self.kv_heads = config.kv_heads
        self.head_width = head_dim = config.head_width
        self.scale = scale or head_dim**-0.5
        self.window = window
        self.two_way_images = two_way_images
        self.rotary = rotary
        self.indexer = indexer
        queries = config.heads * head_dim
        keys = config.kv_heads * head_dim
        rows = 2 * queries if gated else queries
        self.q_proj = Linear(config.width, rows, bias=qkv_bias, std=config.std, axes=("heads", "embed"))
        self.k_proj = Linear(config.width, keys, bias=qkv_bias, std=config.std, axes=("kv_heads", "embed"))
        self.v_proj = Linear(config.width, keys, bias=qkv_bias, std=config.std, axes=("kv_heads", "embed"))
        self.o_proj = Linear(queries, config.width, bias=out_bias, std=config.std, axes=("embed", "heads"))
        self.q_norm = RMSNorm(head_dim, config.eps, config.norm_offset) if qk_norm else None
        self.k_norm = RMSNorm(head_dim, config.eps, config.norm_offset) if qk_norm else None
        self.sinks = parameter(config.heads, std=config.std, axes=("heads",), float32=True) if sinks else None

    @property
    def spec(self) -> AttentionSpec:
        limits = self.window, self.two_way_images, None if self.indexer is None else self.indexer.spec
        sizes = self.heads, self.kv_heads, self.head_width
        return AttentionSpec(*sizes, self.scale, *limits, sinks=self.sinks is not None)

    @property
    def tensor_axes(self) -> dict[Axis, int]:
        """An indexer's choice is for all heads, and every shard would have to make it again."""
        return {"heads": self.heads, "kv_heads": self.kv_heads} if self.indexer is None else {}

    @jax.named_scope("attention")
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        shard = context.tensor_shard(self)
        gathered = shard.gather(x)
        if self.kv_heads % shard.count:
            projected = [shard.block.q_proj(gathered), *self._shared_keys_and_values(x, shard)]
        else:
            projected = shard.block.project(gathered)
        return shard.scatter(shard.block.after_projection(gathered, projected, shard.context))

    def _shared_keys_and_values(self, x: jax.Array, shard: TensorShard) -> list[jax.Array]:
        """Where several shards need one key head, each projects its own tokens, and sends a copy to all of those."""
        copies = shard.count // math.gcd(shard.count, self.kv_heads)
        by_head = (y.reshape(len(x), self.kv_heads, -1) for y in project(x, (self.k_proj, self.v_proj)))
        return [shard.exchange(jnp.repeat(y, copies, axis=1)) for y in by_head]

    def after_projection(self, x: jax.Array, projected: list[jax.Array], context: Context) -> jax.Array:
        q, k, v = (y.reshape(len(x), -1, self.head_width) for y in projected)  # [tokens, heads, head_dim]
        if self.gated:
            q, gate = jnp.split(q.reshape(len(x), -1, 2 * self.head_width), 2, axis=2)
        q, k = self.position(q, k, context)
        if self.indexer is not None:
            out = context.attend_indexed(q, k, v, self.spec, self.indexer(x, context))
        elif self.sinks is None:
            out = context.attend(q, k, v, self.spec)
        else:
            out, logsumexp = context.attend_with_logsumexp(q, k, v, self.spec)
            out = sigmoid_gated(out, (logsumexp - self.sinks[...][None])[..., None])
        if self.gated:
            out = sigmoid_gated(out, gate)
        return self.o_proj(out.reshape(len(x), -1))

    def project(self, x: jax.Array) -> list[jax.Array]:
        """Queries, keys and values, each [tokens, heads · head_dim]."""
        return project(x, (self.q_proj, self.k_proj, self.v_proj))

    def position(self, q: jax.Array, k: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
        """Rotate them, after each head's norm if there is one."""
        rotation = context.positional if self.rotary else None
        if self.q_norm is not None and self.k_norm is not None:
            return self.q_norm(q, rotation), self.k_norm(k, rotation)
        return (q, k) if rotation is None else (rotate(q, rotation), rotate(k, rotation))
