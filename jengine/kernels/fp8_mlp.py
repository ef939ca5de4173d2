"""The gated MLP in FP8, where one kernel in each pass works out the gate and casts what it gives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels import fp8, hopper
from jengine.kernels.fp8 import E4M3, E5M2, GRADIENT, INPUT, Fp8Tensor, Recipe
from jengine.kernels.gate import allows
from jengine.kernels.matmul import EXPENSIVE
from jengine.kernels.mlp import GATES, Gate

CHECK_NAMES: dict[Gate, str] = {"silu": "hopper-fp8-mlp", "gelu": "hopper-fp8-gelu-mlp"}


def gated_mlp(
    recipe: Recipe,
    ready: bool,
    x: jax.Array,
    real: jax.Array,
    weights: Sequence[jax.Array],
    scales: Sequence[jax.Array],
    activation: Gate,
) -> jax.Array:
    """The gate, up and down `weights` each have `scales`, as in `fp8.linear`. `real` marks what is not padding."""
    rounded = fp8.round_input(recipe, x, real, scales[0])
    inner, width = weights[0].shape
    if fp8.suits_hopper(recipe, x.dtype, (len(x), inner)) and allows(CHECK_NAMES[activation], width, inner):
        hidden, gate_up = _fused(recipe, ready, activation, x, rounded, weights[:2], scales[:2])
        gated = functools.partial(hopper.load("mlp").gated, activation)
        [rounded] = fp8.cast_on_hopper(gated, lax.stop_gradient(gate_up), [scales[2][INPUT]], E4M3, real)
    else:
        hidden = GATES[activation](*_project(fp8.linear, recipe, ready, x, rounded, weights[:2], scales[:2]))
        rounded = fp8.round_input(recipe, hidden, real, scales[2])
    return checkpoint_name(fp8.linear(recipe, ready, hidden, rounded, weights[2], scales[2]), EXPENSIVE)


def _project(
    linear: Any, recipe: Recipe, ready: bool, x: jax.Array, rounded: Fp8Tensor, weights: Any, scales: Any
) -> list[jax.Array]:
    pairs = zip(weights, scales, strict=True)
    return [checkpoint_name(linear(recipe, ready, x, rounded, *pair), EXPENSIVE) for pair in pairs]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _fused(recipe: Recipe, ready: bool, activation: Gate, *inputs: Any) -> tuple[jax.Array, list[jax.Array]]:
    """The hidden values, which only carry the gradient, and what they are made from, which takes none."""
    return _forward(recipe, ready, activation, *inputs)[0]


def _forward(
    recipe: Recipe, ready: bool, activation: Gate, x: jax.Array, rounded: Fp8Tensor, weights: Any, scales: Any
) -> Any:
    gate_up = _project(fp8.linear.fun, recipe, ready, x, rounded, weights, scales)
    return (GATES[activation](*gate_up), gate_up), (rounded.for_weight_gradient(), weights, scales, gate_up)


def _backward(recipe: Recipe, ready: bool, activation: Gate, saved: Any, cotangents: Any) -> Any:
    x, weights, scales, gate_up = saved
    d_hidden = cotangents[0]

    def make(*tiles: jax.Array) -> Sequence[jax.Array]:
        return hopper.load("mlp").gradients(activation, *tiles)[:2]

    gradients = fp8.cast_on_hopper(make, [d_hidden, *gate_up], [own[GRADIENT] for own in scales], E5M2)
    of_each = (
        fp8.linear_gradients(recipe, ready, (x, weight, own), gradient, d_hidden.dtype)
        for weight, own, gradient in zip(weights, scales, gradients, strict=True)
    )
    (through_gate, through_up), d_weights, maxima = zip(*of_each, strict=True)
    return through_gate + through_up, None, list(d_weights), list(maxima)


_fused.defvjp(_forward, _backward)
