"""Matrix products of FP8 operands with one scale a tensor: e4m3 for inputs and weights, e5m2 for gradients.

Scales are powers of two. Scaling is then exact, and another scale rounds a value differently only at the range's ends.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.kernels import gate

E4M3, E5M2 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)
# cuBLAS takes FP8 matrices whose sides are multiples of this.
MULTIPLE = 16
# The places of a linear's scales, and of its maxima.
INPUT, WEIGHT, GRADIENT = range(3)
_MANTISSA = 2**23 - 1


class Scaled(NamedTuple):
    """It stands for `values * scale`."""

    values: jax.Array
    scale: jax.Array


# `product(a, b, axes, dtype)` sums over one axis of each matrix.
Product = Callable[[Scaled, Scaled, tuple[int, int], jnp.dtype], jax.Array]


def largest(x: jax.Array) -> jax.Array:
    return jnp.abs(x).max().astype(jnp.float32)


def scale_for(maximum: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The least power of two that brings `maximum` within the type's range."""
    least = jnp.clip(maximum / float(jnp.finfo(dtype).max), 2.0**-60, 2.0**60)  # Two scales get multiplied.
    return lax.bitcast_convert_type((lax.bitcast_convert_type(least, jnp.int32) + _MANTISSA) & ~_MANTISSA, jnp.float32)


def cast(x: jax.Array, scale: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """A value past the range saturates. Infinity becomes NaN, so that the step is skipped as it is without FP8."""
    limit, wide = float(jnp.finfo(dtype).max), x.astype(jnp.float32)
    return jnp.where(jnp.isinf(wide), jnp.nan, jnp.clip(wide * (1 / scale), -limit, limit)).astype(dtype)


def has_hardware(device: Any = None) -> bool:
    """Whether a device, by default that of the mesh being traced for, multiplies in FP8: NVIDIA's from Ada on."""
    device = device or jax.sharding.get_abstract_mesh().abstract_device
    if getattr(device, "platform", None) not in ("gpu", "cuda"):
        return False
    # A mesh that is traced for tells only its kind of card.
    versions = (str(card.compute_capability) for card in jax.local_devices() if card.device_kind == device.device_kind)
    return all(version[0].isdigit() and float(version) >= 8.9 for version in versions)


def product(a: Scaled, b: Scaled, axes: tuple[int, int], dtype: jnp.dtype) -> jax.Array:
    """On FP8 hardware, and elsewhere emulated."""
    if not has_hardware():
        return emulated_product(a, b, axes, dtype)
    # Scaling the operands would run in bfloat16 under XLA's defaults, and a float32 result at half the speed.
    return _dot(a, b, (a.values, b.values), axes, jnp.dtype(jnp.bfloat16)).astype(dtype)


def emulated_product(a: Scaled, b: Scaled, axes: tuple[int, int], dtype: jnp.dtype) -> jax.Array:
    """The portable twin: the same operands in a wider type."""
    # Without the barrier XLA may drop a cast that is undone at once, and the rounding with it.
    left, right = (x.astype(dtype) for x in lax.optimization_barrier((a.values, b.values)))
    # Without this one it would see through the widening, and multiply on FP8 hardware after all.
    return _dot(a, b, lax.optimization_barrier((left, right)), axes, dtype)


def _dot(
    a: Scaled, b: Scaled, operands: tuple[jax.Array, jax.Array], axes: tuple[int, int], result: jnp.dtype
) -> jax.Array:
    # For FP8 the default is a narrower accumulator, which is too coarse for gradients.
    precision = lax.Precision.HIGHEST if a.values.dtype == E5M2 or result == jnp.float32 else None
    summed = lax.dot_general(*operands, (((axes[0],), (axes[1],)), ((), ())), precision, result)
    return summed * (a.scale * b.scale).astype(result)


class Recipe(NamedTuple):
    delayed: bool  # Whether inputs and gradients take the scales given, and not those of their own largest values.
    multiply: Product
    check_name: str = "fp8-product"  # The name under which `multiply` is checked.

    def product_for(self, weight: jax.Array) -> Product:
        refused = has_hardware() and not gate.allows(self.check_name, *weight.shape)
        return emulated_product if refused else self.multiply


class Fp8Tensor(NamedTuple):
    """An input or a gradient in FP8, and its largest value before the cast."""

    # As bytes: JAX rounds the floats that it keeps for a backward pass by IEEE's rules, which make e4m3's 256 a NaN.
    bits: jax.Array
    scale: jax.Array
    maximum: jax.Array

    @classmethod
    def of(cls, x: jax.Array, maximum: jax.Array, scale: jax.Array | None, dtype: jnp.dtype) -> "Fp8Tensor":
        """Without a scale, `maximum` gives it."""
        scale = scale_for(maximum, dtype) if scale is None else scale
        # Tied together, the two take one pass over `x`. XLA would leave the maximum for later, and keep `x` for it.
        bits, maximum = lax.optimization_barrier((lax.bitcast_convert_type(cast(x, scale, dtype), jnp.uint8), maximum))
        return cls(bits, scale, maximum)

    def read(self, dtype: jnp.dtype) -> Scaled:
        return Scaled(lax.bitcast_convert_type(self.bits, dtype), self.scale)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def linear(
    recipe: Recipe, ready: bool, x: jax.Array, rounded: Fp8Tensor, weight: jax.Array, scales: jax.Array
) -> jax.Array:
    """[tokens, in] times an [out, in] weight, in the type of `x`, which is read only as `rounded`.

    `scales` are those of the input, the weight and the result's gradient. A `ready` weight has been cast already.
    In place of a gradient, `scales` gets the largest input, 0 and the largest gradient.
    """
    return _forward(recipe, ready, x, rounded, weight, scales)[0]


def _forward(
    recipe: Recipe, ready: bool, x: jax.Array, rounded: Fp8Tensor, weight: jax.Array, scales: jax.Array
) -> Any:
    y = recipe.product_for(weight)(rounded.read(E4M3), _narrow(ready, weight, scales), (1, 1), x.dtype)
    return y, (rounded, weight, scales)


def _backward(recipe: Recipe, ready: bool, saved: tuple[Fp8Tensor, jax.Array, jax.Array], dy: jax.Array) -> Any:
    x, weight, scales = saved
    # Padding has no gradient, so it needs no mask.
    gradient = Fp8Tensor.of(dy, largest(dy), scales[GRADIENT] if recipe.delayed else None, E5M2)
    multiply = recipe.product_for(weight)
    dx = multiply(gradient.read(E5M2), _narrow(ready, weight, scales), (1, 0), dy.dtype)
    d_weight = multiply(gradient.read(E5M2), x.read(E4M3), (0, 0), dy.dtype).astype(jnp.float32)
    return dx, None, d_weight, jnp.stack([x.maximum, 0.0, gradient.maximum])


def _narrow(ready: bool, weight: jax.Array, scales: jax.Array) -> Scaled:
    return Scaled(weight.astype(E4M3) if ready else cast(weight, scales[WEIGHT], E4M3), scales[WEIGHT])


linear.defvjp(_forward, _backward)
