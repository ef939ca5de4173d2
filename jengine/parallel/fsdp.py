"""Gather weights in the compute type and reduce their gradients in float32, inside the step's shard_map."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jengine.model import Tensors
from jengine.parallel.layout import Placement
from jengine.parallel.mesh import AXES, WEIGHT_AXES

GATHER_PRIMITIVE = "all_gather"


def gather(shard: jax.Array, axis: int | None) -> jax.Array:
    return shard if axis is None else lax.all_gather(shard, WEIGHT_AXES, axis=axis, tiled=True)


def scatter(gradient: jax.Array, axis: int | None) -> jax.Array:
    return gradient if axis is None else lax.psum_scatter(gradient, WEIGHT_AXES, scatter_dimension=axis, tiled=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def gather_trainable(shard: jax.Array, sink: jax.Array, axis: int | None) -> jax.Array:
    """The whole weight, typed float32. Its gradient goes to `sink`, a float32 shard whose value is never read.

    A gradient has the type of its input, so one that went to `shard` would be reduced in bfloat16.
    """
    return gather(shard, axis).astype(jnp.float32)


gather_trainable.defvjp(
    lambda shard, sink, axis: (gather(shard, axis).astype(jnp.float32), None),
    lambda axis, _, gradient: (None, scatter(gradient, axis)),
)


@jax.custom_vjp
def reduce_before(hidden: jax.Array, sinks: Tensors) -> tuple[jax.Array, Tensors]:
    """The identity. The backward pass goes on from `hidden` only once the gradients of `sinks` are reduced.

    XLA's latency-hiding scheduler otherwise leaves every layer's weight gradients to the end, and keeps their inputs.
    """
    return hidden, sinks


reduce_before.defvjp(lambda *inputs: (inputs, None), lambda _, gradients: lax.optimization_barrier(gradients))


def open_sum(gradient: jax.Array, placement: Placement, mesh: Mesh) -> jax.Array:
    """Keep a repeated gradient on one of its holders, so that all can add to it in place before `close_sum`."""
    axes = repeated_axes(placement, mesh)
    return jnp.where(lax.axis_index(axes) == 0, gradient, 0.0) if axes else gradient


def close_sum(gradient: jax.Array, placement: Placement, mesh: Mesh) -> jax.Array:
    axes = repeated_axes(placement, mesh)
    return lax.psum(gradient, axes) if axes else gradient


def repeated_axes(placement: Placement, mesh: Mesh) -> tuple[str, ...]:
    split = jax.tree.leaves(tuple(placement.partition))
    return tuple(axis for axis in AXES if mesh.shape[axis] > 1 and axis not in split)
