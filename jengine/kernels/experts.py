"""MLPs over rows that are grouped by expert, and their gradients.

A row's routing weight scales its hidden values and not its result, so the backward pass never needs the result.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jengine.kernels.grouped import Groups, matmul, outer, sums
from jengine.kernels.low_rank import LowRank

# From [..., 2 * inner] projected values to [..., inner], in float32. Experts without a gate project only inner.
Activation = Callable[[jax.Array], jax.Array]
MATRICES = ("gate_up", "down")  # Fields of `Experts`.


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
    gate_up_update: LowRank | None = None
    down_update: LowRank | None = None
    fp8_scales: jax.Array | None = None  # [2, 3]: those of each of the `MATRICES`, which then hold scaled FP8 values.

    @property
    def widths(self) -> tuple[int, ...]:
        """Those of `down`, and the projection's if there is no gate."""
        (_, width, inner), projected = self.down.shape, self.gate_up.shape[1]
        return (width, inner) if projected == 2 * inner else (width, inner, projected)


def project(x: jax.Array, experts: Experts, groups: Groups) -> jax.Array:
    """Without the bias, which XLA adds inside the activation's pass."""
    return _product(x, experts.gate_up, experts.gate_up_update, groups)


def finish(projected: jax.Array, scales: jax.Array, experts: Experts, groups: Groups) -> jax.Array:
    return _product(activate(experts, groups, projected, scales), experts.down, experts.down_update, groups)


def gradients(
    x: jax.Array,
    projected: jax.Array,
    scales: jax.Array,
    dy: jax.Array,
    experts: Experts,
    groups: Groups,
    frozen: Container[str] = (),
    totals: Mapping[str, jax.Array] = {},
) -> tuple[jax.Array, jax.Array, Experts]:
    """Of `x`, of the [rows, 1] `scales`, and in float32 of the experts. Their `frozen` fields get None.

    The gradients of the `MATRICES` are added to those that `totals` has under their names.
    """
    hidden, pull_back = jax.vjp(functools.partial(activate, experts, groups), projected, scales)
    d_hidden, d_down_update = _product_gradients(hidden, dy, experts.down, experts.down_update, groups)
    d_projected, d_scales = pull_back(d_hidden)
    dx, d_gate_up_update = _product_gradients(x, d_projected, experts.gate_up, experts.gate_up_update, groups)
    d_bias = bias_gradient(d_projected, experts, groups, frozen)
    d_gate_up: Any = None if "gate_up" in frozen else outer(d_projected, x, groups, totals.get("gate_up"))
    d_down: Any = None if "down" in frozen else outer(dy, hidden, groups, totals.get("down"))
    return dx, d_scales, Experts(d_gate_up, d_down, d_bias, experts.activation, d_gate_up_update, d_down_update)


def bias_gradient(d_projected: jax.Array, experts: Experts, groups: Groups, frozen: Container[str]) -> Any:
    return None if experts.gate_up_bias is None or "gate_up_bias" in frozen else sums(d_projected, groups)


def _product(x: jax.Array, weight: jax.Array, update: LowRank | None, groups: Groups) -> jax.Array:
    y = matmul(x, weight, groups, transposed=True)
    return y if update is None else y + matmul(_narrowed(x, update, groups), update.b, groups, transposed=True)


def _narrowed(x: jax.Array, update: LowRank, groups: Groups) -> jax.Array:
    return update.scaled(matmul(x, update.a, groups, transposed=True))


def _product_gradients(
    x: jax.Array, dy: jax.Array, weight: jax.Array, update: LowRank | None, groups: Groups
) -> tuple[jax.Array, LowRank | None]:
    """Of `x` and of the update."""
    dx = matmul(dy, weight, groups, transposed=False)
    if update is None:
        return dx, None
    d_narrow = update.scaled(matmul(dy, update.b, groups, transposed=False))
    d_update = LowRank(outer(d_narrow, x, groups), outer(dy, _narrowed(x, update, groups), groups), update.scale)
    return dx + matmul(d_narrow, update.a, groups, transposed=False), d_update


def activate(experts: Experts, groups: Groups, projected: jax.Array, scales: jax.Array) -> jax.Array:
    """The hidden values, with the routing weights in them."""
    biased = projected
    if experts.gate_up_bias is not None:
        by_tile = experts.gate_up_bias[groups.owners(projected)].astype(jnp.float32)
        biased = (groups.tiles(projected) + by_tile[:, None]).reshape(projected.shape)
    return (experts.activation(biased) * scales).astype(projected.dtype)
