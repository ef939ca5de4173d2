"""MLPs over rows that are grouped by expert, and their gradients.

A row's routing weight scales its hidden values and not its result, so the backward pass never needs the result.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jengine.kernels.grouped import Groups, matmul, outer, sums

# From [..., 2 * inner] projected values to [..., inner], in float32. Experts without a gate project only inner.
Activation = Callable[[jax.Array], jax.Array]


def silu_gated(projected: jax.Array) -> jax.Array:
    gate, up = _halves(projected)
    return jax.nn.silu(gate) * up


def gelu_gated(projected: jax.Array) -> jax.Array:
    gate, up = _halves(projected)
    return jax.nn.gelu(gate, approximate=True) * up


def relu_squared(projected: jax.Array) -> jax.Array:
    return jnp.square(jax.nn.relu(projected.astype(jnp.float32)))


def _halves(projected: jax.Array) -> list[jax.Array]:
    return [half.astype(jnp.float32) for half in jnp.split(projected, 2, axis=-1)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experts:
    gate_up: jax.Array  # [experts, 2 * inner, width], in the order that the activation reads.
    down: jax.Array  # [experts, width, inner]
    gate_up_bias: jax.Array | None = None  # [experts, 2 * inner]
    activation: Activation = dataclasses.field(default=silu_gated, metadata={"static": True})

    @property
    def widths(self) -> tuple[int, ...]:
        """Those of `down`, and the projection's if there is no gate."""
        (_, width, inner), projected = self.down.shape, self.gate_up.shape[1]
        return (width, inner) if projected == 2 * inner else (width, inner, projected)


def project(x: jax.Array, experts: Experts, groups: Groups) -> jax.Array:
    """Without the bias, which XLA adds inside the activation's pass."""
    return matmul(x, experts.gate_up, groups, transposed=True)


def finish(projected: jax.Array, scales: jax.Array, experts: Experts, groups: Groups) -> jax.Array:
    return matmul(_hidden(experts, groups, projected, scales), experts.down, groups, transposed=True)


def gradients(
    x: jax.Array, projected: jax.Array, scales: jax.Array, dy: jax.Array, experts: Experts, groups: Groups
) -> tuple[jax.Array, jax.Array, Experts]:
    """Of `x`, of the [rows, 1] `scales`, and in float32 of the experts."""
    hidden, pull_back = jax.vjp(functools.partial(_hidden, experts, groups), projected, scales)
    d_projected, d_scales = pull_back(matmul(dy, experts.down, groups, transposed=False))
    dx = matmul(d_projected, experts.gate_up, groups, transposed=False)
    d_bias = None if experts.gate_up_bias is None else sums(d_projected, groups)
    return dx, d_scales, Experts(outer(d_projected, x, groups), outer(dy, hidden, groups), d_bias, experts.activation)


def _hidden(experts: Experts, groups: Groups, projected: jax.Array, scales: jax.Array) -> jax.Array:
    biased = projected
    if experts.gate_up_bias is not None:
        by_tile = experts.gate_up_bias[groups.owners(projected)].astype(jnp.float32)
        biased = (groups.tiles(projected) + by_tile[:, None]).reshape(projected.shape)
    return (experts.activation(biased) * scales).astype(projected.dtype)
