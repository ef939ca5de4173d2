"""Bring a call's results together over the mesh, inside the step's shard_map."""

import jax
from jax import lax
from jax.sharding import Mesh

from jengine.batching.statistics import Tree, map_statistics
from jengine.parallel.mesh import AXES, BATCH_AXES

_COLLECTIVES = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}


def fold_over_mesh(tree: Tree, mesh: Mesh) -> Tree:
    """Each token and layer runs on exactly one device, so every axis folds."""
    axes = tuple(axis for axis in AXES if mesh.shape[axis] > 1)
    return map_statistics(lambda reduction, value: _COLLECTIVES[reduction](value, axes), tree) if axes else tree


def gather_shards(x: jax.Array) -> jax.Array:
    """On every device, all data shards of a [capacity, data shards, ...] array."""
    return lax.all_gather(x, BATCH_AXES, axis=1, tiled=True)
