"""Matrix products of FP8 operands with one scale a tensor: e4m3 for inputs and weights, e5m2 for gradients.

Scales are powers of two. Scaling is then exact, and another scale rounds a value differently only at the range's ends.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.kernels import gate, hopper

E4M3, E5M2 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)
# cuBLAS takes FP8 matrices whose sides are multiples of this.
MULTIPLE = 16
# The places of a linear's scales, and of its maxima.
INPUT, WEIGHT, GRADIENT = range(3)
CAST_CHECK_NAME = "hopper-fp8-cast"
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
    return _dot(a, b, widen(a.values, b.values, dtype), axes, dtype)


def widen(a: jax.Array, b: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    # Without the barrier XLA may drop a cast that is undone at once, and the rounding with it.
    left, right = (x.astype(dtype) for x in lax.optimization_barrier((a, b)))
    # Without this one it would see through the widening, and multiply on FP8 hardware after all.
    return lax.optimization_barrier((left, right))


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
    bits: Any
    scale: jax.Array
    maximum: jax.Array
    turned: jax.Array | None = None  # The transpose. FP8 hardware sums only over both matrices' last axis.

    @classmethod
    def of(cls, x: jax.Array, maximum: jax.Array, scale: jax.Array | None, dtype: jnp.dtype) -> "Fp8Tensor":
        """Without a scale, `maximum` gives it."""
        scale = scale_for(maximum, dtype) if scale is None else scale
        # Tied together, the two take one pass over `x`. XLA would leave the maximum for later, and keep `x` for it.
        bits, maximum = lax.optimization_barrier((lax.bitcast_convert_type(cast(x, scale, dtype), jnp.uint8), maximum))
        return cls(bits, scale, maximum)

    def read(self, dtype: jnp.dtype) -> Scaled:
        return Scaled(lax.bitcast_convert_type(self.bits, dtype), self.scale)

    def by_token(self, dtype: jnp.dtype) -> tuple[Scaled, int]:
        """For a sum over the tokens, and the axis that they lie on."""
        return (self.read(dtype), 0) if self.turned is None else (self._replace(bits=self.turned).read(dtype), 1)

    def for_weight_gradient(self) -> "Fp8Tensor":
        return self if self.turned is None else self._replace(bits=None)


def suits_hopper(recipe: Recipe, dtype: jnp.dtype, shape: tuple[int, ...]) -> bool:
    """Whether the cast's kernel could take an array. It needs the scale before it has seen the values."""
    return recipe.delayed and hopper.serves(dtype) and hopper.load("fp8_cast").takes(shape)


def cast_on_hopper(
    make: Any, inputs: Sequence[jax.Array], scales: Sequence[jax.Array], dtype: jnp.dtype, real: jax.Array | None = None
) -> list[Fp8Tensor]:
    """What `make` gives for tiles of the `inputs`, each by its scale. The maxima are those of the `real` rows."""
    scales, tensors = lax.stop_gradient(scales), []
    found = hopper.load("fp8_cast").cast(make, inputs, jnp.stack(scales), dtype)
    for (plain, turned, maxima), scale in zip(found, scales, strict=True):
        plain, turned = (lax.bitcast_convert_type(x, jnp.uint8) for x in (plain, turned))
        tensors.append(Fp8Tensor(plain, scale, largest(maxima if real is None else jnp.where(real, maxima, 0)), turned))
    return tensors


def round_to(dtype: jnp.dtype, recipe: Recipe, x: jax.Array, real: jax.Array | None, scale: jax.Array) -> Fp8Tensor:
    """The maximum is that of the `real` rows, or of all. Only a delayed recipe takes the `scale`."""
    if _casts_on_hopper(recipe, x):
        return cast_on_hopper(lambda tile: [tile], [x], [scale], dtype, real)[0]
    maximum = largest(x if real is None else jnp.where(real[:, None], x, 0))
    return Fp8Tensor.of(x, maximum, scale if recipe.delayed else None, dtype)


def round_input(recipe: Recipe, x: jax.Array, real: jax.Array, scales: jax.Array) -> Fp8Tensor:
    return round_to(E4M3, recipe, lax.stop_gradient(x), real, lax.stop_gradient(scales)[INPUT])


def _casts_on_hopper(recipe: Recipe, x: jax.Array) -> bool:
    return suits_hopper(recipe, x.dtype, x.shape) and gate.allows(CAST_CHECK_NAME, x.shape[1])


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
    _casts_on_hopper(recipe, y)  # Only this pass is traced to find the kernels to check, so it asks for the other.
    return y, (rounded.for_weight_gradient(), weight, scales)


def _backward(recipe: Recipe, ready: bool, saved: tuple[Fp8Tensor, jax.Array, jax.Array], dy: jax.Array) -> Any:
    # Padding has no gradient, so it needs no mask.
    gradient = round_to(E5M2, recipe, dy, None, saved[2][GRADIENT])
    dx, d_weight, maxima = linear_gradients(recipe, ready, saved, gradient, dy.dtype)
    return dx, None, d_weight, maxima


def linear_gradients(
    recipe: Recipe, ready: bool, saved: tuple[Fp8Tensor, jax.Array, jax.Array], dy: Fp8Tensor, dtype: jnp.dtype
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Of the input and the weight, and the maxima. `saved` has the input, the weight and the scales."""
    x, weight, scales = saved
    multiply = recipe.product_for(weight)
    dx = multiply(dy.read(E5M2), _narrow(ready, weight, scales), (1, 0), dtype)
    (left, left_axis), (right, right_axis) = dy.by_token(E5M2), x.by_token(E4M3)
    d_weight = multiply(left, right, (left_axis, right_axis), dtype).astype(jnp.float32)
    return dx, d_weight, jnp.stack([x.maximum, 0.0, dy.maximum])


def _narrow(ready: bool, weight: jax.Array, scales: jax.Array) -> Scaled:
    return Scaled(weight.astype(E4M3) if ready else cast(weight, scales[WEIGHT], E4M3), scales[WEIGHT])


linear.defvjp(_forward, _backward)
