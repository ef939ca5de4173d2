"""The indexer that chooses an attention's keys. The loss gives it no gradient, so it does not train."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.errors import ConfigError
from jengine.kernels import convolution
from jengine.kernels.indexer import Index, IndexerSpec
from jengine.kernels.norm import rms_norm
from jengine.kernels.rotary import rotate
from jengine.model import Context, Recurrence, apply_linear, parameter
from jengine_models.layers.basic import Weight
from jengine_models.layers.config import DecoderConfig, count, require_fixed

_SIZES = {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_compress_ratio": 4, "indexer_budget": 2048}
INDEXER_DEFAULTS = _SIZES | {"indexer_kv_heads": 1}


class Indexer(nnx.Module):
    def __init__(self, sizes: DecoderConfig, config: Mapping[str, Any], rotated: int) -> None:
        """RoPE turns the first `rotated` features of a head."""
        require_fixed(config, {"indexer_kv_heads": 1})
        self.spec = spec = IndexerSpec(*(count(config, key) for key in _SIZES))
        if spec.budget % spec.group:
            raise ConfigError(
                f"indexer_budget: expected a multiple of indexer_compress_ratio={spec.group}, got {spec.budget}"
            )
        if spec.head_dim < rotated:
            raise ConfigError(f"indexer_head_dim: expected at least the {rotated} that RoPE turns, got {spec.head_dim}")
        self.eps, self.offset = sizes.eps, sizes.norm_offset
        # PEFT's "all-linear" names it, so an adapter may have an update for it.
        shape = (spec.heads + 1) * spec.head_dim, sizes.width
        self.index_qk_proj = Weight(parameter(*shape, std=sizes.std, trainable=False, adaptable="if named"))
        self.q_layernorm = Weight(parameter(spec.head_dim, mean=1 - self.offset, trainable=False))
        self.k_layernorm = Weight(parameter(spec.head_dim, mean=1 - self.offset, trainable=False))

    @jax.named_scope("indexer")
    def __call__(self, x: jax.Array, context: Context) -> Index:
        """A group's key is the mean of its tokens', turned to the position of the first."""
        projected = apply_linear(self.index_qk_proj, "weight", jax.lax.stop_gradient(x))
        q, k = jnp.split(projected.reshape(len(x), -1, self.spec.head_dim), [self.spec.heads], axis=1)
        rotation = jnp.stack(context.positional, axis=2)
        inputs = k, rotation.reshape(len(x), 1, -1)
        pooled = context.recur(Recurrence(_pool, [(self.spec.group - 1, y.shape[2]) for y in inputs]), inputs)
        k, of_first = jnp.split(pooled, [self.spec.head_dim], axis=2)
        cos, sin = jnp.unstack(of_first.reshape(rotation.shape), axis=2)
        keys = rotate(self._normed(self.k_layernorm, k.astype(x.dtype)), (cos, sin))
        return Index(rotate(self._normed(self.q_layernorm, q), context.positional), keys[:, 0])

    def _normed(self, norm: Weight, x: jax.Array) -> jax.Array:
        return rms_norm(x, norm.weight[...], self.eps, offset=self.offset)


def _pool(earlier: Any, starts: jax.Array, inputs: Any, _: Any) -> tuple[jax.Array, list[jax.Array]]:
    """For the group that would end at each token: its mean key, and then its first token's rotation."""
    pairs = (convolution.windows(before, starts, x) for before, x in zip(earlier, inputs, strict=True))
    (keys, rotations), tails = zip(*pairs, strict=True)
    return jnp.concatenate([keys.mean(axis=2), rotations[:, :, 0]], axis=2), list(tails)
