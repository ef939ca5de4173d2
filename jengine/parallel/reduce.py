"""Bring a call's results together over the mesh, inside the step's shard_map."""

import jax
from jax import lax
from jax.sharding import Mesh

from jengine.batching.statistics import Tree, map_statistics
from jengine.parallel.mesh import BATCH_AXES, above_one

_COLLECTIVES = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}


def fold_over_mesh(tree: Tree, mesh: Mesh) -> Tree:
    """Each token's loss and each layer's report come from exactly one device, so every axis folds."""
    axes = above_one(mesh)
    return map_statistics(lambda reduction, value: _COLLECTIVES[reduction](value, axes), tree) if axes else tree


def on_any_shard(flags: jax.Array) -> jax.Array:
    """Shards must take a branch together if it holds a collective."""
    return lax.pmax(flags.astype("int32"), BATCH_AXES) > 0


def gather_shards(x: jax.Array) -> jax.Array:
    """On every device, all data shards of a [capacity, data shards, ...] array."""
    return lax.all_gather(x, BATCH_AXES, axis=1, tiled=True)
