"""A vision transformer over packed patches. Each module but the norm is a part of `Architecture.encoder`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jengine.batching.media import PIXELS
from jengine.errors import require_positive
from jengine.kernels.matmul import add_bias, linear
from jengine.kernels.mlp import gelu
from jengine.kernels.norm import layer_norm
from jengine.kernels.rotary import Rotation, rotate
from jengine.model import Features, parameter
from jengine.model.context import Patches
from jengine_models.layers.basic import Linear, RMSNorm, project

# A patch's other arrays: rows of the position table, their shares, and its row and column in the image.
TAPS, SHARES, GRID = "taps", "shares", "grid"


@dataclasses.dataclass(frozen=True)
class TowerConfig:
    width: int
    mlp_width: int
    depth: int
    heads: int
    patch_shape: tuple[int, ...]
    table_side: int  # Of the square of learned positions.
    merge_side: int  # Of the square of patches that becomes one token.
    eps: float
    std: float
    rope_theta: float | None = None

    def linear(self, inputs: int, outputs: int) -> Linear:
        return Linear(inputs, outputs, bias=True, std=self.std)

    @property
    def merged_width(self) -> int:
        return self.width * self.merge_side**2


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.weight, self.bias, self.eps = parameter(width, mean=1.0), parameter(width), eps

    def __call__(self, x: jax.Array) -> jax.Array:
        """A row may hold several vectors side by side."""
        rows = x.reshape(-1, len(self.weight[...]))
        return layer_norm(rows, self.weight[...], self.bias[...], self.eps).reshape(x.shape)


class PatchEmbedding(nnx.Module):
    def __init__(self, config: TowerConfig) -> None:
        self.weight, self.bias = parameter(config.width, *config.patch_shape, std=config.std), parameter(config.width)
        self.table = parameter(config.table_side**2, config.width, std=config.std)

    @jax.named_scope("patch_embedding")
    def __call__(self, _: None, patches: Patches) -> Features:
        pixels, taps, shares = (patches.arrays[name] for name in (PIXELS, TAPS, SHARES))
        x = linear(pixels, self.weight[...].reshape(-1, math.prod(self.weight.shape[1:])))
        positions = (self.table[...][taps] * shares[..., None]).sum(axis=1)
        return Features(add_bias(x, self.bias[...]) + positions.astype(x.dtype))


class TowerLayer(nnx.Module):
    def __init__(self, config: TowerConfig, *, fused_qkv: bool) -> None:
        self.config, width = config, config.width
        self.norm1, self.norm2 = LayerNorm(width, config.eps), LayerNorm(width, config.eps)
        self.qkv = nnx.List(config.linear(width, n) for n in ([3 * width] if fused_qkv else [width] * 3))
        self.out = config.linear(width, width)
        self.fc1, self.fc2 = config.linear(width, config.mlp_width), config.linear(config.mlp_width, width)

    @jax.named_scope("tower")
    def __call__(self, features: Features, patches: Patches) -> Features:
        x = features.hidden + self._attend(self.norm1(features.hidden), patches)
        return features._replace(hidden=x + self.fc2(gelu(self.fc1(self.norm2(x)), approximate=True)))

    def _attend(self, x: jax.Array, patches: Patches) -> jax.Array:
        projected = project(x, self.qkv)
        split = projected if len(projected) == 3 else jnp.split(projected[0], 3, axis=1)
        q, k, v = (y.reshape(len(x), self.config.heads, -1) for y in split)
        if self.config.rope_theta is not None:
            rotation = axial_rotation(patches.arrays[GRID], self.config.rope_theta, q.shape[2])
            q, k = (checkpoint_name(rotate(y, rotation), "input") for y in (q, k))  # As in `linear`.
        return self.out(patches.attend(q, k, v, q.shape[2] ** -0.5).reshape(x.shape))


def axial_theta(config: Mapping[str, Any], usual: float) -> float:
    """From a `vision_config`."""
    rope = config["rope_parameters"] or {}
    theta: Any = rope.get("rope_theta", usual) if isinstance(rope, Mapping) else None
    require_positive("vision_config.rope_parameters.rope_theta", theta)
    return theta


def axial_rotation(grid: jax.Array, theta: float, head_width: int) -> Rotation:
    """Half of the frequencies turn with each of a patch's two places in the grid."""
    frequencies = (theta ** -(np.arange(0, head_width // 2, 2) / (head_width // 2))).astype(np.float32)
    angles = (grid[..., None] * frequencies[None, None]).reshape(len(grid), 1, 1, -1)
    signed = jnp.concatenate([-angles, angles], axis=2)
    return jnp.cos(signed), jnp.sin(signed)


class PerToken(nnx.Module):
    """A part whose matrices run once for each token, and not for each patch."""


class Projector(PerToken):
    """From each square of patches to a token, by one linear or two.

    One that is `aside` leaves the tower's own states as they are, and gives an addition to a language layer instead.
    """

    def __init__(self, config: TowerConfig, outputs: int, *, mlp: bool, aside: bool = False) -> None:
        self.merged, self.aside = config.merged_width, aside
        self.norm = LayerNorm(self.merged if aside else config.width, config.eps)
        self.fc1 = config.linear(self.merged, self.merged) if mlp else None
        self.fc2 = Linear(self.merged, outputs, bias=mlp, std=config.std)

    @jax.named_scope("projector")
    def __call__(self, features: Features, _: Patches) -> Features:
        x = self.norm(features.hidden.reshape(-1, self.merged))
        x = self.fc2(x if self.fc1 is None else gelu(self.fc1(x), approximate=False))
        return features._replace(additions=(*features.additions, x)) if self.aside else features._replace(hidden=x)


class PoolingProjector(PerToken):
    """From the mean of each square of patches to a token."""

    def __init__(self, config: TowerConfig, outputs: int) -> None:
        self.merge = config.merge_side**2
        self.norm, self.pooled_norm = LayerNorm(config.width, config.eps), RMSNorm(config.width, config.eps, 1.0)
        self.weight = parameter(config.width, outputs, std=config.std)

    @jax.named_scope("projector")
    def __call__(self, features: Features, _: Patches) -> Features:
        x = self.norm(features.hidden)
        return Features(linear(self.pooled_norm(pooled(x, self.merge).astype(x.dtype)), self.weight[...].T))


def pooled(x: jax.Array, merge: int) -> jax.Array:
    """The float32 mean of each run of `merge` patches."""
    return x.reshape(-1, merge, x.shape[1]).mean(axis=1, dtype=jnp.float32)
