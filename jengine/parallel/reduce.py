"""Fold statistics over the mesh, inside the step's shard_map."""

from jax import lax
from jax.sharding import Mesh

from jengine.parallel.mesh import BATCH_AXES
from jengine.statistics import Tree, map_statistics

_COLLECTIVES = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}


def fold_over_shards(tree: Tree, mesh: Mesh) -> Tree:
    axes = tuple(axis for axis in BATCH_AXES if mesh.shape[axis] > 1)
    return map_statistics(lambda reduction, value: _COLLECTIVES[reduction](value, axes), tree) if axes else tree
