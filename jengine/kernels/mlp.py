"""The gated MLP: down(activation(gate(x)) * up(x))."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels import hopper
from jengine.kernels.gate import allows
from jengine.kernels.matmul import EXPENSIVE, einsum, linear, linear_gradients
from jengine.kernels.recompute import keeping_inputs

Arrays = tuple[jax.Array, ...]
Gate = Literal["silu", "gelu"]  # The GELU is the approximation with tanh.
CHECK_NAMES: dict[Gate, str] = {"silu": "hopper-mlp", "gelu": "hopper-gelu-mlp"}


def gated_mlp(
    x: jax.Array, gate_weight: jax.Array, up_weight: jax.Array, down_weight: jax.Array, activation: Gate = "silu"
) -> jax.Array:
    """For [tokens, width] inputs, with weights as `linear` takes them."""
    (tokens, width), inner = x.shape, len(gate_weight)
    suits = hopper.serves(x.dtype) and hopper.load("mlp").takes(tokens, width, inner)
    if suits and allows(CHECK_NAMES[activation], width, inner):
        return _fused(activation, x, *(weight.astype(jnp.float32) for weight in (gate_weight, up_weight, down_weight)))
    return linear(GATES[activation](linear(x, gate_weight), linear(x, up_weight)), down_weight)


@keeping_inputs
def sigmoid_gated(x: jax.Array, gate: jax.Array) -> jax.Array:
    return (x.astype(jnp.float32) * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(x.dtype)


@keeping_inputs
def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return (jax.nn.silu(gate.astype(jnp.float32)) * up.astype(jnp.float32)).astype(gate.dtype)


@keeping_inputs
def geglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return (jax.nn.gelu(gate.astype(jnp.float32), approximate=True) * up.astype(jnp.float32)).astype(gate.dtype)


GATES = {"silu": swiglu, "gelu": geglu}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(activation: Gate, x: jax.Array, *weights: jax.Array) -> jax.Array:
    return _forward(activation, x, *weights)[0]


def _forward(activation: Gate, x: jax.Array, *weights: jax.Array) -> tuple[jax.Array, Arrays]:
    gate_weight, up_weight, down_weight = (weight.astype(x.dtype) for weight in weights)
    gate, up, hidden = hopper.load("mlp").forward(x, gate_weight, up_weight, activation)
    gate, up = checkpoint_name(gate, EXPENSIVE), checkpoint_name(up, EXPENSIVE)
    y = checkpoint_name(einsum("ti,oi->to", hidden, down_weight), EXPENSIVE)
    return y, (x, gate, up, gate_weight, up_weight, down_weight)


def _backward(activation: Gate, saved: Arrays, dy: jax.Array) -> Arrays:
    x, gate, up, gate_weight, up_weight, down_weight = saved
    d_gate, d_up, hidden = hopper.load("mlp").backward(dy, down_weight, gate, up, activation)
    through_gate, d_gate_weight = linear_gradients((x, gate_weight), d_gate)
    through_up, d_up_weight = linear_gradients((x, up_weight), d_up)
    return through_gate + through_up, d_gate_weight, d_up_weight, linear_gradients((hidden, down_weight), dy)[1]


_fused.defvjp(_forward, _backward)


def gelu(x: jax.Array, *, approximate: bool) -> jax.Array:
    return keeping_inputs(lambda x: jax.nn.gelu(x.astype(jnp.float32), approximate).astype(x.dtype))(x)
