"""Matrix products in the compute type whose weight gradients are float32."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

# Results under this name are what selective recomputation keeps.
EXPENSIVE = "expensive"
# Another way to multiply by the weight, such as in FP8.
Multiply = Callable[[jax.Array, jax.Array], jax.Array]


def einsum(equation: str, a: jax.Array, b: jax.Array, dtype: jax.typing.DTypeLike | None = None) -> jax.Array:
    # GPUs round float32 operands to TF32 unless told otherwise.
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=dtype)


def linear(x: jax.Array, weight: jax.Array, multiply: Multiply | None = None) -> jax.Array:
    """[tokens, in] times a float32 [out, in] weight, in the type of `x`.

    The engine widens its compute copy of a weight to float32 only so that the gradient has that type. XLA cancels
    the two casts, and can accumulate the gradient inside the matrix product.
    """
    weight = weight.astype(jnp.float32)  # One that was quantised arrives in the compute type.
    # Named, so that without recomputation `x` is kept, and not the float32 values that it was cast from.
    # No policy looks for this name: any step that is not a cast or a move is kept then.
    return checkpoint_name((multiply or product)(checkpoint_name(x, "input"), weight), EXPENSIVE)


@jax.custom_vjp
def product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The plain Multiply."""
    return _forward(x, weight)[0]


def _forward(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    weight = weight.astype(x.dtype)
    return einsum("ti,oi->to", x, weight), (x, weight)


def linear_gradients(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    return einsum("to,oi->ti", dy, weight), einsum("to,ti->oi", dy, x, jnp.float32)


product.defvjp(_forward, linear_gradients)


def add_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
    """In the type of `y`, so that XLA lets the matrix product do the adding. The bias's gradient is float32."""
    return checkpoint_name(_add_bias(y, bias), EXPENSIVE)


@jax.custom_vjp
def _add_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
    return y + bias.astype(y.dtype)[None]


def _bias_gradients(_: None, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Without the barrier XLA writes `dy` out in float32 too, for the sum.
    dy = jax.lax.optimization_barrier(dy)
    return dy, dy.sum(axis=0, dtype=jnp.float32)


_add_bias.defvjp(lambda *inputs: (_add_bias.fun(*inputs), None), _bias_gradients)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def fan_out(x: jax.Array, count: int) -> list[jax.Array]:
    """`x` for several linears. XLA adds their gradients inside the matrix products only when summed in this order.

    The last one's product is then the one that adds nothing.
    """
    return [x] * count


def _summed_from_last(_: int, __: None, parts: list[jax.Array]) -> tuple[jax.Array]:
    return (functools.reduce(lambda total, part: part + total, reversed(parts)),)


fan_out.defvjp(lambda x, count: ([x] * count, None), _summed_from_last)
