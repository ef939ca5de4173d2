"""Norms over the last axis, with float32 weights."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jengine.kernels import gate, hopper
from jengine.kernels.recompute import keeping_inputs
from jengine.kernels.rotary import Rotation, rotate, rotated_width

NormGate = Literal["silu", "sigmoid"]


def rms_norm(
    x: jax.Array, weight: jax.Array, eps: float, rotation: Rotation | None = None, *, offset: float = 0.0
) -> jax.Array:
    """The norm of `x` times (offset + weight), then rotated if a rotation is given."""
    if _fuses(x, rotation):
        return _fused(eps, offset, False, x, weight, rotation)[0]
    y = keeping_inputs(functools.partial(_norm, eps))(x, weight + offset if offset else weight)
    return y if rotation is None else rotate(y, rotation)


def rms_norm_and_residual(
    x: jax.Array, weight: jax.Array, eps: float, *, offset: float = 0.0
) -> tuple[jax.Array, jax.Array]:
    """The norm, and `x` itself. The residual path goes on from that, so that one kernel adds up both gradients."""
    if _fuses(x, None):
        return _fused(eps, offset, True, x, weight, None)
    return rms_norm(x, weight, eps, offset=offset), x


def grouped_rms_norm(x: jax.Array, weight: jax.Array, eps: float, gate: jax.Array | None = None) -> jax.Array:
    """The norm of each group of [tokens, groups, width], with a weight of its own. SiLU(gate) multiplies `x` first."""

    def norm(x: jax.Array, weight: jax.Array, gate: jax.Array | None) -> jax.Array:
        gated = x if gate is None else x * jax.nn.silu(gate.astype(jnp.float32))
        return _norm(eps, gated, weight.reshape(x.shape[1:])).astype(x.dtype)

    return keeping_inputs(norm)(x, weight, gate)


def gated_rms_norm(
    x: jax.Array, gate: jax.Array, weight: jax.Array, eps: float, activation: NormGate = "silu"
) -> jax.Array:
    """The norm of `x`, times activation(gate)."""

    def norm(x: jax.Array, gate: jax.Array, weight: jax.Array) -> jax.Array:
        opened = getattr(jax.nn, activation)(gate.astype(jnp.float32))
        return (_norm(eps, x.astype(jnp.float32), weight) * opened).astype(x.dtype)

    return keeping_inputs(norm)(x, gate, weight)


def layer_norm(x: jax.Array, weight: jax.Array, bias: jax.Array, eps: float) -> jax.Array:
    def norm(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(axis=-1, keepdims=True)
        return (_norm(eps, centred, weight) + jnp.broadcast_to(bias, x.shape)).astype(x.dtype)

    return keeping_inputs(norm)(x, weight, bias)


def _norm(eps: float, x: jax.Array, weight: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(jnp.square(wide), axis=-1, keepdims=True) + eps)
    return (wide * scale * jnp.broadcast_to(weight, x.shape)).astype(x.dtype)


def _fuses(x: jax.Array, rotation: Rotation | None) -> bool:
    rotated = rotation is not None
    if rotation is not None and rotated_width(rotation) < x.shape[-1]:
        return False
    suits = hopper.serves(x.dtype) and hopper.load("norm").takes(x.shape, rotated=rotated)
    return suits and gate.allows("hopper-rotated-norm" if rotated else "hopper-norm", x.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _fused(eps: float, offset: float, residual: bool, x: jax.Array, weight: jax.Array, rotation: Any) -> Any:
    return _forward(eps, offset, residual, x, weight, rotation)[0]


def _forward(eps: float, offset: float, residual: bool, x: jax.Array, weight: jax.Array, rotation: Any) -> Any:
    # The kernel adds the offset, because the sum would lose the weight's low bits here.
    inputs = x, weight.astype(x.dtype), rotation
    y = hopper.load("norm").forward(*inputs, eps, offset)
    return (y, x) if residual else (y,), inputs


def _backward(eps: float, offset: float, _: bool, inputs: Any, cotangents: tuple[jax.Array, ...]) -> tuple[Any, ...]:
    return *hopper.load("norm").backward(*inputs, eps, offset, *cotangents), None


_fused.defvjp(_forward, _backward)
