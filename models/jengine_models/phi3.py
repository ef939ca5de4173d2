"""Phi-3, 3.5 and 4: Llama with fused projections. The models for long contexts have LongRoPE."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jengine.errors import require_choice
from jengine.kernels.mlp import gated_mlp, swiglu
from jengine.model import Architecture, Context, Family
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.basic import MLP, Linear
from jengine_models.layers.config import DECODER_DEFAULTS, DecoderConfig, require_fixed, with_one_window
from jengine_models.layers.decoder import DecoderLayer, decoder
from jengine_models.layers.long_rope import LongRope, TwoRotations
from jengine_models.layers.rope import Rope, rotated_part

_FIXED = {"resid_pdrop": 0}
DEFAULTS = {
    **DECODER_DEFAULTS,
    **_FIXED,
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_key_value_heads": None,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 32000,
    "sliding_window": None,
}


# The matrices stay fused, since PEFT gives each of them one adapter.
class FusedAttention(SelfAttention):
    def __init__(self, sizes: DecoderConfig, window: int | None) -> None:
        super().__init__(sizes, qkv_bias=False, out_bias=False, window=window)
        del self.q_proj, self.k_proj, self.v_proj
        rows = (sizes.heads + 2 * sizes.kv_heads) * sizes.head_width
        self.qkv_proj = Linear(sizes.width, rows, bias=False, std=sizes.std)

    def project(self, x: jax.Array) -> list[jax.Array]:
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        return jnp.split(self.qkv_proj(x), [queries, queries + keys], axis=1)

    def position(self, q: jax.Array, k: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
        if isinstance(context.positional, TwoRotations):
            context = dataclasses.replace(context, positional=context.positional.for_lengths(context.datum_lengths()))
        return super().position(q, k, context)


class FusedMLP(MLP):
    def __init__(self, sizes: DecoderConfig) -> None:
        width, inner = sizes.width, sizes.mlp_width
        self.gate_up_proj = Linear(width, 2 * inner, bias=False, std=sizes.std, axes=("gate_up", "embed"))
        self.down_proj = Linear(inner, width, bias=False, std=sizes.std, axes=("embed", "mlp"))

    def transform(self, x: jax.Array) -> jax.Array:
        if self.gate_up_proj.plain and self.down_proj.plain:
            gate, up = jnp.split(self.gate_up_proj.weight[...], 2)
            return gated_mlp(x, gate, up, self.down_proj.weight[...])
        return self.down_proj(swiglu(*jnp.split(self.gate_up_proj(x), 2, axis=1)))


def build(config: Mapping[str, Any]) -> Architecture:
    require_fixed(config, _FIXED)
    sizes, window = with_one_window({**config, "partial_rotary_factor": 1})
    scaling, width = rotated_part(config, sizes.head_width)
    require_choice("rope_type", scaling["rope_type"], ("default", "longrope", "su"))  # The last is its old name.
    layers = [DecoderLayer(sizes, FusedAttention(sizes, window), FusedMLP(sizes))] * sizes.depth
    if scaling["rope_type"] == "default":
        return decoder(sizes, layers, Rope.partial(config, sizes.head_width))
    rope = LongRope.read(config, scaling, width)
    return decoder(sizes, layers, rope).replace(switch_length=rope.original)


FAMILY = Family(DEFAULTS, build)
