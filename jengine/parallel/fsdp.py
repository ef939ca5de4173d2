"""Gather weights in the compute type and reduce their gradients in float32, inside the step's shard_map."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import Mesh

from jengine.batching.statistics import Tree
from jengine.model import Role, Tensors
from jengine.parallel.layout import Placement, Split
from jengine.parallel.mesh import above_one

GATHER_PRIMITIVE = "all_gather"


def gather(shard: jax.Array, split: Split | None) -> jax.Array:
    return shard if split is None else lax.all_gather(shard, split.over, axis=split.axis, tiled=True)


def scatter(gradient: jax.Array, split: Split | None) -> jax.Array:
    if split is None:
        return gradient
    return lax.psum_scatter(gradient, split.over, scatter_dimension=split.axis, tiled=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def gather_trainable(shard: jax.Array, grad_slot: jax.Array, split: Split | None) -> jax.Array:
    """The whole weight, typed float32. Its gradient goes to `grad_slot`, a float32 shard whose value is never read.

    A gradient has the type of its input, so one that went to `shard` would be reduced in bfloat16.
    """
    return gather(shard, split).astype(jnp.float32)


gather_trainable.defvjp(
    lambda shard, grad_slot, split: (gather(shard, split).astype(jnp.float32), None),
    lambda split, _, gradient: (None, scatter(gradient, split)),
)


def prefetch_barrier(hidden: Tree, weights: Tensors, grad_slots: Tensors) -> tuple[Tree, Tensors, Tensors]:
    """The identity. It makes `weights` wait for `hidden`, and the gradient of `hidden` wait for that of `grad_slots`.

    XLA's latency-hiding scheduler otherwise gathers dozens of layers early, and leaves every layer's weight gradients
    to the end, keeping their inputs until then.
    """
    passed, weights, grad_slots = _barrier(hidden, weights, grad_slots)
    return jax.tree.map(_constant_like, passed, hidden), lax.stop_gradient(weights), grad_slots


@jax.custom_vjp
def _barrier(hidden: Tree, weights: Tensors, grad_slots: Tensors) -> tuple[Tree, Tensors, Tensors]:
    hidden, weights = lax.optimization_barrier((hidden, weights))
    return hidden, weights, grad_slots


def _barrier_backward(_: None, gradients: tuple[Tree, Tensors, Tensors]) -> tuple[Tree, None, Tensors]:
    d_hidden, d_slots = lax.optimization_barrier((gradients[0], gradients[2]))
    return d_hidden, None, d_slots


_barrier.defvjp(lambda *inputs: (_barrier.fun(*inputs), None), _barrier_backward)


@jax.custom_jvp
def _constant_like(x: jax.Array, original: jax.Array) -> jax.Array:
    """`x`, with a gradient only if `original` has one. A barrier would give a frozen encoder a backward pass."""
    return x


@functools.partial(_constant_like.defjvp, symbolic_zeros=True)
def _tangent_like(values: Any, tangents: Any) -> Any:
    return values[0], tangents[1] if isinstance(tangents[1], SymbolicZero) else tangents[0]


def open_sum(gradient: jax.Array, placement: Placement, mesh: Mesh) -> jax.Array:
    """Zero a replicated gradient on all devices but one. Each then adds its own, and `close_sum` counts it once."""
    axes = repeated_axes(placement, mesh)
    return jnp.where(lax.axis_index(axes) == 0, gradient, 0.0) if axes else gradient


def close_sum(gradient: jax.Array, placement: Placement, mesh: Mesh) -> jax.Array:
    axes = repeated_axes(placement, mesh)
    return (lax.pmax if placement.spec.role is Role.OBSERVED else lax.psum)(gradient, axes) if axes else gradient


def repeated_axes(placement: Placement, mesh: Mesh) -> tuple[str, ...]:
    split = jax.tree.leaves(tuple(placement.partition))
    return tuple(axis for axis in above_one(mesh) if axis not in split)
