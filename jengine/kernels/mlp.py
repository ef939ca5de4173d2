"""The gated MLP: down(activation(gate(x)) * up(x))."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels import hopper
from jengine.kernels.gate import allows
from jengine.kernels.low_rank import LowRank, narrowed
from jengine.kernels.matmul import EXPENSIVE, einsum, linear, linear_gradients, product
from jengine.kernels.recompute import keeping_inputs

Arrays = tuple[jax.Array, ...]
Gate = Literal["silu", "gelu"]  # The GELU is the approximation with tanh.
CHECK_NAMES: dict[Gate, str] = {"silu": "hopper-mlp", "gelu": "hopper-gelu-mlp"}
ADAPTED_CHECK_NAMES: dict[Gate, str] = {"silu": "hopper-lora-mlp", "gelu": "hopper-lora-gelu-mlp"}
_RANK_STEP = 64  # The kernel sums over this many columns at a time.


class _Factors(NamedTuple):
    """Adapters as the kernel takes them: more columns of each product's sum, padded with zeros. B has the scale."""

    a: jax.Array  # [ranks, width]: the gate's, and then the up projection's.
    gate_b: jax.Array  # [inner, ranks]
    up_b: jax.Array
    down_a: jax.Array  # [rank, inner]
    down_b: jax.Array  # [width, rank]


def gated_mlp(
    x: jax.Array, gate_weight: jax.Array, up_weight: jax.Array, down_weight: jax.Array, activation: Gate = "silu"
) -> jax.Array:
    """For [tokens, width] inputs, with weights as `linear` takes them."""
    if _fuses(CHECK_NAMES[activation], x, len(gate_weight)):
        return _fused(activation, x, _wide([gate_weight, up_weight, down_weight]), None)
    return linear(GATES[activation](linear(x, gate_weight), linear(x, up_weight)), down_weight)


def adapted_mlp(
    x: jax.Array, weights: Sequence[jax.Array], updates: Sequence[LowRank], activation: Gate = "silu"
) -> jax.Array:
    """As `gated_mlp`, where the gate, up and down `weights` each have an update."""
    if _fuses(ADAPTED_CHECK_NAMES[activation], x, len(weights[0])):
        return _fused(activation, x, _wide(weights), _factors(*updates))

    def adapted(x: jax.Array, number: int, narrow: jax.Array) -> jax.Array:
        update = product(narrow, updates[number].b)
        return linear(x, weights[number], lambda x, weight: product(x, weight) + update)

    narrows = narrowed(checkpoint_name(x, "input"), updates[:2])
    hidden = GATES[activation](adapted(x, 0, narrows[0]), adapted(x, 1, narrows[1]))
    return adapted(hidden, 2, *narrowed(checkpoint_name(hidden, "input"), updates[2:]))


def _fuses(check_name: str, x: jax.Array, inner: int) -> bool:
    tokens, width = x.shape
    return (
        hopper.serves(x.dtype) and hopper.load("mlp").takes(tokens, width, inner) and allows(check_name, width, inner)
    )


def _wide(weights: Sequence[jax.Array]) -> Arrays:
    return tuple(weight.astype(jnp.float32) for weight in weights)


def _factors(gate: LowRank, up: LowRank, down: LowRank) -> _Factors:
    def padded(x: jax.Array, before: int, ranks: int) -> jax.Array:
        return jnp.pad(x, ((0, 0), (before, ranks + -ranks % _RANK_STEP - before - x.shape[1])))

    both, own = len(gate.a) + len(up.a), len(down.a)
    return _Factors(
        padded(jnp.concatenate([gate.a, up.a]).T, 0, both).T,
        padded(gate.scale * gate.b, 0, both),
        padded(up.scale * up.b, len(gate.a), both),
        padded(down.a.T, 0, own).T,
        padded(down.scale * down.b, 0, own),
    )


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
def _fused(activation: Gate, x: jax.Array, weights: Arrays, factors: _Factors | None) -> jax.Array:
    return _forward(activation, x, weights, factors)[0]


def _forward(activation: Gate, x: jax.Array, weights: Arrays, factors: _Factors | None) -> tuple[jax.Array, Any]:
    weights, factors = jax.tree.map(lambda weight: weight.astype(x.dtype), (weights, factors))
    terms, narrow_x, narrow_hidden = [(x, *weights[:2])], None, None
    if factors:
        narrow_x = checkpoint_name(einsum("ti,ri->tr", x, factors.a), EXPENSIVE)
        terms.append((narrow_x, factors.gate_b, factors.up_b))
    gate, up, hidden = hopper.load("mlp").forward(terms, activation)
    gate, up = checkpoint_name(gate, EXPENSIVE), checkpoint_name(up, EXPENSIVE)
    y = einsum("ti,oi->to", hidden, weights[2])
    if factors:
        narrow_hidden = checkpoint_name(einsum("ti,ri->tr", hidden, factors.down_a), EXPENSIVE)
        y += einsum("tr,or->to", narrow_hidden, factors.down_b)
    return checkpoint_name(y, EXPENSIVE), (x, gate, up, weights, factors, narrow_x, narrow_hidden)


def _backward(activation: Gate, saved: Any, dy: jax.Array) -> tuple[jax.Array, Arrays, _Factors | None]:
    x, gate, up, (gate_weight, up_weight, down_weight), factors, narrow_x, narrow_hidden = saved
    terms, d_factors = [(dy, down_weight)], None
    if factors:
        d_narrow_hidden, d_down_b = linear_gradients((narrow_hidden, factors.down_b), dy)
        terms.append((d_narrow_hidden, factors.down_a))
    d_gate, d_up, hidden = hopper.load("mlp").backward(terms, gate, up, activation)

    through_gate, d_gate_weight = linear_gradients((x, gate_weight), d_gate)
    through_up, d_up_weight = linear_gradients((x, up_weight), d_up)
    if factors:
        from_gate, d_gate_b = linear_gradients((narrow_x, factors.gate_b), d_gate)
        from_up, d_up_b = linear_gradients((narrow_x, factors.up_b), d_up)
        through_a, d_a = linear_gradients((x, factors.a), from_gate + from_up)
        through_up += through_a  # In this order the large products do the adding.
        d_down_a = linear_gradients((hidden, factors.down_a), d_narrow_hidden)[1]
        d_factors = _Factors(d_a, d_gate_b, d_up_b, d_down_a, d_down_b)
    d_weights = d_gate_weight, d_up_weight, linear_gradients((hidden, down_weight), dy)[1]
    return through_gate + through_up, d_weights, d_factors


_fused.defvjp(_forward, _backward)


def gelu(x: jax.Array, *, approximate: bool) -> jax.Array:
    return keeping_inputs(lambda x: jax.nn.gelu(x.astype(jnp.float32), approximate).astype(x.dtype))(x)
