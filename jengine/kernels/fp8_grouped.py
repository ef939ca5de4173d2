"""The products of `grouped` for FP8 operands. Their twin widens the operands, which changes no value."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from jengine.kernels import fp8, gate, grouped, hopper
from jengine.kernels.fp8 import Scaled
from jengine.kernels.grouped import Groups

CHECK_NAME = "hopper-fp8-grouped"


def has_kernel(widths: tuple[int, ...], dtype: jnp.dtype, device: Any = None) -> bool:
    """One check covers a matrix's three products, so that a trace of the forward pass asks for all of them."""
    suits = hopper.serves(dtype, device) and hopper.load("fp8_grouped").takes(widths)
    return suits and gate.allows(CHECK_NAME, *sorted(widths))


def matmul(x: Scaled, weights: Scaled, groups: Groups, dtype: jnp.dtype, *, transposed: bool) -> jax.Array:
    if not _on_hopper(groups, weights.values.shape[1:], dtype):
        return grouped.matmul(*_widened(x, weights, dtype), groups, transposed=transposed)
    by_output = weights.values if transposed else _turned(weights.values)
    scale, owners = x.scale * weights.scale, groups.owners(x.values)
    return hopper.load("fp8_grouped").matmul(x.values, by_output, scale, owners, groups.bounds)


def outer(left: Scaled, right: Scaled, groups: Groups, dtype: jnp.dtype, total: jax.Array | None = None) -> jax.Array:
    if not _on_hopper(groups, (left.values.shape[1], right.values.shape[1]), dtype):
        return grouped.outer(*_widened(left, right, dtype), groups, total)
    scale = left.scale * right.scale
    return hopper.load("fp8_grouped").outer(_turned(left.values), _turned(right.values), scale, groups.bounds, total)


def _on_hopper(groups: Groups, widths: tuple[int, ...], dtype: jnp.dtype) -> bool:
    # The gate is asked first, because the trace that finds the kernels to check has the twin's tiles.
    return has_kernel(widths, dtype) and groups.tiling.rows == grouped.HOPPER_TILE


def _turned(x: jax.Array) -> jax.Array:
    """With its last two axes swapped, in a pass over its bytes. XLA would rather turn the wider values before them."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim)))).swapaxes(-1, -2)


def _widened(a: Scaled, b: Scaled, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """The first operand takes both scales, which spares the weights a pass."""
    left, right = fp8.widen(a.values, b.values, dtype)
    return left * (a.scale * b.scale).astype(dtype), right
