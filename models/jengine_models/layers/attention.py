"""Grouped-query self-attention."""

import jax
from flax import nnx

from jengine.kernels.rotary import rotate
from jengine.model import Context
from jengine_models.layers.basic import Linear, RMSNorm, project
from jengine_models.layers.config import DecoderConfig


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
    ) -> None:
        self.head_width, self.scale, self.window = config.head_width, scale or config.head_width**-0.5, window
        queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
        self.q_proj = Linear(config.width, queries, bias=qkv_bias, std=config.std)
        self.k_proj = Linear(config.width, keys, bias=qkv_bias, std=config.std)
        self.v_proj = Linear(config.width, keys, bias=qkv_bias, std=config.std)
        self.o_proj = Linear(queries, config.width, bias=out_bias, std=config.std)
        self.q_norm = RMSNorm(config.head_width, config.eps) if qk_norm else None
        self.k_norm = RMSNorm(config.head_width, config.eps) if qk_norm else None

    @jax.named_scope("attention")
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        q, k, v = (y.reshape(len(x), -1, self.head_width) for y in project(x, (self.q_proj, self.k_proj, self.v_proj)))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q, context.positional), self.k_norm(k, context.positional)
        else:
            q, k = rotate(q, context.positional), rotate(k, context.positional)
        return self.o_proj(context.attend(q, k, v, self.scale, self.window).reshape(len(x), -1))
