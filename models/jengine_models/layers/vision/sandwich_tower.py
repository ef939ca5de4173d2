"""A vision transformer with RMS norms on both sides of each block, and a learned position for each row and column."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.batching.media import PIXELS
from jengine.kernels.mlp import geglu
from jengine.kernels.rotary import rotate
from jengine.model import Features, buffer, parameter
from jengine.model.context import Patches
from jengine_models.layers.basic import Linear, RMSNorm, normalised
from jengine_models.layers.vision.tower import GRID, PerToken, TowerConfig, axial_rotation, pooled


class GridEmbedding(nnx.Module):
    def __init__(self, config: TowerConfig) -> None:
        self.input_proj = Linear(math.prod(config.patch_shape), config.width, bias=False, std=config.std)
        self.table = parameter(2, config.table_side, config.width, std=config.std)

    @jax.named_scope("patch_embedding")
    def __call__(self, _: None, patches: Patches) -> Features:
        x, grid, table = self.input_proj(patches.arrays[PIXELS]), patches.arrays[GRID], self.table[...]
        return Features(x + (table[0, grid[:, 0]] + table[1, grid[:, 1]]).astype(x.dtype))


class _ClippedLinear(nnx.Module):
    """A `clipped` one keeps its inputs and its outputs within stored limits."""

    def __init__(self, inputs: int, outputs: int, std: float, clipped: bool) -> None:
        self.linear, self.clipped = Linear(inputs, outputs, bias=False, std=std), clipped
        if clipped:
            self.input_min, self.input_max = buffer(value=-math.inf), buffer(value=math.inf)
            self.output_min, self.output_max = buffer(value=-math.inf), buffer(value=math.inf)

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.clipped:
            return self.linear(x)
        return _clipped(self.linear(_clipped(x, self.input_min, self.input_max)), self.output_min, self.output_max)


def _clipped(x: jax.Array, low: nnx.Variable, high: nnx.Variable) -> jax.Array:
    return jnp.clip(x, low[...].astype(x.dtype), high[...].astype(x.dtype))


class _Attention(nnx.Module):
    def __init__(self, config: TowerConfig, clipped: bool) -> None:
        self.config, width = config, config.width
        linears = (_ClippedLinear(width, width, config.std, clipped) for _ in range(4))
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = linears
        head_dim = width // config.heads
        self.q_norm, self.k_norm = RMSNorm(head_dim, config.eps), RMSNorm(head_dim, config.eps, start=head_dim**-0.5)

    def __call__(self, x: jax.Array, patches: Patches) -> jax.Array:
        config = self.config
        assert config.rope_theta is not None
        q, k, v = (linear(x).reshape(len(x), config.heads, -1) for linear in (self.q_proj, self.k_proj, self.v_proj))
        rotation = axial_rotation(patches.arrays[GRID], config.rope_theta, q.shape[2])
        q, k = (rotate(_quarters_swapped(y), rotation) for y in (self.q_norm(q), self.k_norm(k)))
        return self.o_proj(patches.attend(q, k, normalised(v, config.eps), 1.0).reshape(x.shape))


def _quarters_swapped(x: jax.Array) -> jax.Array:
    """Each half of a head turns within itself. With the middle quarters swapped, the pairs lie as `rotate` has them."""
    return x.reshape(*x.shape[:2], 2, 2, -1).swapaxes(2, 3).reshape(x.shape)


class _MLP(nnx.Module):
    def __init__(self, config: TowerConfig, clipped: bool) -> None:
        self.gate_proj = _ClippedLinear(config.width, config.mlp_width, config.std, clipped)
        self.up_proj = _ClippedLinear(config.width, config.mlp_width, config.std, clipped)
        self.down_proj = _ClippedLinear(config.mlp_width, config.width, config.std, clipped)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(geglu(self.gate_proj(x), self.up_proj(x)))


class SandwichTowerLayer(nnx.Module):
    def __init__(self, config: TowerConfig, *, clipped: bool) -> None:
        self.self_attn, self.mlp = _Attention(config, clipped), _MLP(config, clipped)
        self.input_layernorm = RMSNorm(config.width, config.eps)
        self.post_attention_layernorm = RMSNorm(config.width, config.eps)
        self.pre_feedforward_layernorm = RMSNorm(config.width, config.eps)
        self.post_feedforward_layernorm = RMSNorm(config.width, config.eps)

    @jax.named_scope("tower")
    def __call__(self, features: Features, patches: Patches) -> Features:
        x = features.hidden
        x += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), patches))
        return Features(x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x))))


class StandardisingProjector(PerToken):
    """From the mean of each square of patches to a token. It may first shift and scale by stored statistics."""

    def __init__(self, config: TowerConfig, outputs: int, *, standardise: bool) -> None:
        self.config, self.standardise = config, standardise
        self.projection = Linear(config.width, outputs, bias=False, std=config.std)
        if standardise:
            self.std_bias, self.std_scale = buffer(config.width), buffer(config.width, value=1.0)

    @jax.named_scope("projector")
    def __call__(self, features: Features, _: Patches) -> Features:
        x = pooled(features.hidden, self.config.merge_side**2) * self.config.width**0.5
        if self.standardise:
            x = (x - self.std_bias[...][None]) * self.std_scale[...][None]
        return Features(self.projection(normalised(x.astype(features.hidden.dtype), self.config.eps)))
