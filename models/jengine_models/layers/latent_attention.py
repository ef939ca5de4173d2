"""Multi-head latent attention: queries, keys and values come from narrow projections, and only a part is rotated."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.kernels.rotary import rotate
from jengine.model import AttentionSpec, Context
from jengine.model.tensors import Axis
from jengine_models.layers.basic import Linear, RMSNorm
from jengine_models.layers.config import DecoderConfig, count, flag
from jengine_models.layers.rope import yarn_gain

# transformers gives the two inner norms this value, whatever the config says.
_EPS = 1e-6


class LatentAttention(nnx.Module):
    def __init__(self, sizes: DecoderConfig, config: Mapping[str, Any]) -> None:
        self.plain = count(config, "qk_nope_head_dim", least=0)
        rotated = count(config, "qk_rope_head_dim")
        self.heads = sizes.heads
        self.value_width = count(config, "v_head_dim")
        self.rank = count(config, "kv_lora_rank")
        self.interleaved = flag(config, "rope_interleave")
        bias, std = flag(config, "attention_bias"), sizes.std
        scaling = config["rope_scaling"] or {}
        gain = yarn_gain(scaling, scaling["mscale_all_dim"]) if scaling.get("mscale_all_dim") else 1
        # The attention kernels take one width, so the narrower of keys and values is padded.
        self.head_width = max(self.plain + rotated, self.value_width)
        self.scale = (self.plain + rotated) ** -0.5 * gain**2

        queries = sizes.heads * (self.plain + rotated)
        self.low_rank_queries = config["q_lora_rank"] is not None
        if self.low_rank_queries:
            rank = count(config, "q_lora_rank")
            self.q_a_proj = Linear(sizes.width, rank, bias=bias, std=std)
            self.q_a_layernorm = RMSNorm(rank, _EPS)
            self.q_b_proj = Linear(rank, queries, bias=False, std=std, axes=("heads",))
        else:
            self.q_proj = Linear(sizes.width, queries, bias=False, std=std, axes=("heads", "embed"))
        self.kv_a_proj_with_mqa = Linear(sizes.width, self.rank + rotated, bias=bias, std=std)
        self.kv_a_layernorm = RMSNorm(self.rank, _EPS)
        keys_and_values = sizes.heads * (self.plain + self.value_width)
        self.kv_b_proj = Linear(self.rank, keys_and_values, bias=False, std=std, axes=("heads",))
        self.o_proj = Linear(sizes.heads * self.value_width, sizes.width, bias=bias, std=std, axes=("embed", "heads"))

    @property
    def spec(self) -> AttentionSpec:
        return AttentionSpec(self.heads, self.heads, self.head_width, self.scale, value_dim=self.value_width)

    @property
    def tensor_axes(self) -> dict[Axis, int]:
        return {"heads": self.heads}

    @jax.named_scope("attention")
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        # A tensor axis gathers the narrow projections, and not `x`.
        shard = context.tensor_shard(self)
        own, heads = shard.block, self.heads // shard.count
        if self.low_rank_queries:
            q = own.q_b_proj(shard.gather(self.q_a_layernorm(self.q_a_proj(x))))
        else:
            q = own.q_proj(shard.gather(x))
        q, q_rotary = jnp.split(q.reshape(len(q), heads, -1), [self.plain], axis=2)
        latent, k_rotary = jnp.split(self.kv_a_proj_with_mqa(x), [self.rank], axis=1)
        keys_and_values = own.kv_b_proj(shard.gather(self.kv_a_layernorm(latent)))
        k, v = jnp.split(keys_and_values.reshape(len(q), heads, -1), [self.plain], 2)
        q = jnp.concatenate([q, self._rotate(q_rotary, shard.context)], axis=2)
        k_rotary = shard.gather(self._rotate(k_rotary[:, None], context))
        k = jnp.concatenate([k, jnp.broadcast_to(k_rotary, q_rotary.shape)], axis=2)
        q, k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, self.head_width - x.shape[2]))) for x in (q, k, v))
        out = shard.context.attend(q, k, v, self.spec)[:, :, : self.value_width]
        return shard.scatter(own.o_proj(out.reshape(len(q), -1)))

    def _rotate(self, x: jax.Array, context: Context) -> jax.Array:
        if self.interleaved:  # Neighbours are the pairs. Queries and keys are reordered alike, so scores do not change.
            x = x.reshape(*x.shape[:2], -1, 2).swapaxes(2, 3).reshape(x.shape)
        return rotate(x, context.positional)
