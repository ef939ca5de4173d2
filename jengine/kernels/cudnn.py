"""Packed causal attention on cuDNN."""

import jax
import jax.numpy as jnp

from jengine import private_jax
from jengine.errors import ConfigError

# The primitive whose results selective recomputation keeps.
FORWARD_PRIMITIVE = "dot_product_attention_fwd_wrapper"


def attention(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float) -> jax.Array:
    """See `Attention.apply`."""
    tokens, heads, width = q.shape
    rows, slots = segments.shape
    if slots > 1 and tokens * heads * width >= 2**31:
        raise ConfigError(
            f"microbatch_tokens: {tokens} tokens of {heads * width} query features overflow cuDNN's 32-bit offsets; "
            "use a smaller micro-batch or packing=False"
        )
    q, k, v = (x.reshape(rows, tokens // rows, *x.shape[1:]) for x in (q, k, v))
    fused = private_jax.cudnn_attention()
    if slots == 1:
        out = fused.dot_product_attention(q, k, v, scale=scale, mask_type=fused.MaskType.CAUSAL)
    else:
        lengths, offsets = ragged_layout(segments, tokens)
        out = fused.dot_product_attention(
            q,
            k,
            v,
            q_seqlen=lengths,
            kv_seqlen=lengths,
            q_offsets=offsets,
            kv_offsets=offsets,
            scale=scale,
            mask_type=fused.MaskType.PADDING_CAUSAL,
        )
    return out.reshape(tokens, heads, -1)


def ragged_layout(segments: jax.Array, tokens: int) -> tuple[jax.Array, jax.Array]:
    """Lengths [rows, slots] and offsets from each row's start [rows, slots + 1], with -1 in unused slots.

    JAX adds each row's start back and hands cuDNN one flat list, so a segment may lie past the row that lists it.
    It may not start before that row, as a negative offset means unused; longest-first order rules that out.
    """
    rows = len(segments)
    starts = jnp.cumsum(segments.reshape(-1)).reshape(segments.shape) - segments
    offsets = jnp.where(segments > 0, starts - jnp.arange(rows)[:, None] * (tokens // rows), -1)
    offsets = jnp.pad(offsets, ((0, 0), (0, 1)), constant_values=-1)
    return jnp.where(segments > 0, segments, -1), offsets.astype(jnp.int32)
