"""RMS norm in one pass over memory each way, with what follows or precedes it: a rotation, or a residual's gradient.

Arrays are [rows, groups, width]. A warpgroup takes a tile of rows, and goes through their groups.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jengine.kernels import hopper
from jengine.kernels.hopper import common
from jengine.kernels.hopper.common import Ref, plgpu
from jengine.kernels.rotary import Rotation

Parts = list[jax.Array]
# The tokens of one warpgroup.
_TOKENS = 16


class _Tile(NamedTuple):
    """`rows` rows, in `parts` equal runs of columns: the two halves where a rotation mixes them."""

    rows: int
    width: int
    parts: int

    @property
    def layout(self) -> Any:
        columns = self.width // self.parts
        if self.parts == 2:  # Sixteen lanes hold a row, so its sum stays inside a warp.
            tiling = plgpu.Tiling(((8, columns), (2, columns), (columns // 16,)))
            return common.tiled(tiling, warp_dims=(-5,), lane_dims=(-3, -2))
        vector = math.gcd(columns // 128, 4)
        tiling = plgpu.Tiling(((1, 128 * vector), (32 * vector,), (vector,)))
        return common.tiled(tiling, warp_dims=(-3,), lane_dims=(-2,))

    def columns(self) -> list[Any]:
        size = self.width // self.parts
        return [pl.ds(part * size, size) for part in range(self.parts)]

    def load(self, ref: Ref) -> jax.Array:
        layout = self.layout if ref.ndim == 2 else self.layout.reduce(0)
        value = plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)
        return value if ref.ndim == 2 else self.spread(value, axis=1)

    def load_parts(self, ref: Ref) -> Parts:
        return [self.load(ref.at[..., columns]) for columns in self.columns()]

    def load_weights(self, ref: Ref, offset: float) -> Parts:
        return [part + offset if offset else part for part in self.load_parts(ref)]

    def store_parts(self, ref: Ref, parts: Parts) -> None:
        for columns, part in zip(self.columns(), parts, strict=True):
            ref[..., columns] = part.astype(ref.dtype)

    def spread(self, x: jax.Array, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, (self.rows, self.width // self.parts), [axis]), self.layout)

    def mean(self, parts: Parts) -> jax.Array:
        return functools.reduce(jnp.add, parts).sum(axis=1) * (1 / self.width)

    def scale(self, x: Parts, eps: float) -> jax.Array:
        return self.spread(lax.rsqrt(self.mean([part * part for part in x]) + eps), axis=0)

    def own_rows(self) -> Any:
        return pl.ds(lax.axis_index("block") * self.rows, self.rows)


def takes(shape: tuple[int, ...], *, rotated: bool) -> bool:
    """Whether the tiles divide an array, and a row fits the registers."""
    if rotated:
        return shape[0] % _TOKENS == 0 and shape[-1] in hopper.ROTATED_WIDTHS
    return len(shape) == 2 and shape[0] % _TOKENS == 0 and shape[1] % 256 == 0 and shape[1] <= 5120


def forward(x: jax.Array, weight: jax.Array, rotation: Rotation | None, eps: float, offset: float) -> jax.Array:
    tile, shape = _tiling(x, rotation)

    def kernel(x: Ref, weight: Ref, angles: list[Ref], y: Ref) -> None:
        rows, weights = tile.own_rows(), tile.load_weights(weight, offset)
        cos_sin = [tile.load(ref.at[rows]) for ref in angles]

        @pl.loop(0, shape[1])
        def _(group: jax.Array) -> None:
            parts = tile.load_parts(x.at[rows, group])
            scale = tile.scale(parts, eps)
            parts = [part * scale * w for part, w in zip(parts, weights, strict=True)]
            tile.store_parts(y.at[rows, group], _rotate(parts, *cos_sin) if angles else parts)

    call = common.launch_small("norm_forward", kernel, jax.ShapeDtypeStruct(shape, x.dtype), shape[0] // tile.rows)
    return call(x.reshape(shape), weight, _angles(rotation)).reshape(x.shape)


def backward(
    x: jax.Array,
    weight: jax.Array,
    rotation: Rotation | None,
    eps: float,
    offset: float,
    dy: jax.Array,
    *addends: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The gradient of `x` plus the `addends`, and the float32 gradient of `weight`."""
    tile, shape = _tiling(x, rotation)
    tiles = shape[0] // tile.rows

    def kernel(arrays: list[Ref], weight: Ref, angles: list[Ref], dx: Ref, d_weights: Ref) -> None:
        rows, weights = tile.own_rows(), tile.load_weights(weight, offset)
        cos_sin = [tile.load(ref.at[rows]) for ref in angles]

        def visit(group: jax.Array, sums: Parts) -> Parts:
            x, dy, *addends = (tile.load_parts(ref.at[rows, group]) for ref in arrays)
            if angles:  # Swapping the halves reverses the rotation.
                dy = _rotate(dy[::-1], *cos_sin)[::-1]
            scale = tile.scale(x, eps)
            unit, d_unit = [part * scale for part in x], [part * w for part, w in zip(dy, weights, strict=True)]
            along = tile.spread(tile.mean([u * d for u, d in zip(unit, d_unit, strict=True)]), axis=0)
            result = [(d - u * along) * scale for u, d in zip(unit, d_unit, strict=True)]
            tile.store_parts(
                dx.at[rows, group], [functools.reduce(jnp.add, p) for p in zip(result, *addends, strict=True)]
            )
            return [total + u * d for total, u, d in zip(sums, unit, dy, strict=True)]

        zeros = [plgpu.layout_cast(jnp.zeros_like(w), tile.layout) for w in weights]
        sums = lax.fori_loop(0, shape[1], visit, zeros)
        tile.store_parts(d_weights.at[lax.axis_index("block")], [total.sum(axis=0) for total in sums])

    out_type = jax.ShapeDtypeStruct(shape, x.dtype), jax.ShapeDtypeStruct((tiles, tile.width), jnp.float32)
    arrays = [array.reshape(shape) for array in (x, dy, *addends)]
    dx, d_weights = common.launch_small("norm_backward", kernel, out_type, tiles)(arrays, weight, _angles(rotation))
    return dx.reshape(x.shape), d_weights.sum(axis=0)


def _tiling(x: jax.Array, rotation: Rotation | None) -> tuple[_Tile, tuple[int, ...]]:
    width = x.shape[-1]
    if rotation is not None:
        return _Tile(_TOKENS, width, 2), x.shape
    return _Tile(1, width, 1), (len(x) // _TOKENS, _TOKENS, width)


def _angles(rotation: Rotation | None) -> list[jax.Array]:
    return [table[:, 0, 1] for table in rotation or ()]


def _rotate(halves: Parts, cos: jax.Array, sin: jax.Array) -> Parts:
    low, high = halves
    return [low * cos - high * sin, high * cos + low * sin]
