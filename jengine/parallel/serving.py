"""Where the weights lie while sampling.

Decoding reads every weight for every token, so nothing may be gathered then. The same devices form a mesh with no
pipeline or context axis. The weights are split over its expert and tensor axes, and repeated over the data axis.
"""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable

import jax
from jax.sharding import NamedSharding

from jengine.model import Architecture, Tensors
from jengine.parallel.expert import expert_sizes
from jengine.parallel.layout import WeightLayout
from jengine.parallel.mesh import make_mesh, shards_over
from jengine.parallel.tensor import tensor_sizes

logger = logging.getLogger(__name__)


def serving_layout(architecture: Architecture, trained: WeightLayout, room: float) -> WeightLayout:
    """The least split layout whose copy of the weights takes at most `room` bytes of a device."""
    devices = list(trained.mesh.devices.flat)
    own = trained.mesh.shape["expert"], shards_over(trained.mesh, "tensor")
    choices = itertools.product(expert_sizes(architecture, len(devices)), tensor_sizes(architecture, len(devices)))

    def layout(expert: int, tensor: int) -> WeightLayout:
        mesh = make_mesh(expert=expert, tensor=tensor, devices=devices)
        return WeightLayout(architecture, mesh, trained.dtype)

    for expert, tensor in sorted(choices, key=math.prod):
        if expert >= own[0] and tensor >= own[1] and len(devices) % (expert * tensor) == 0:
            whole = _without_fsdp(layout(expert, tensor))
            if copied_bytes(trained, whole) <= room:
                return whole
    logger.warning("sampling gathers the weights for every token, which is slow, because no other layout fits")
    return layout(*own)


def layout_like(architecture: Architecture, serving: WeightLayout) -> WeightLayout:
    """For the same base under another adapter. The base lies as in `serving`, and so does the cache."""
    layout = WeightLayout(architecture, serving.mesh, serving.dtype)
    return layout if any(at.split for at in serving.placements.values()) else _without_fsdp(layout)


def _without_fsdp(layout: WeightLayout) -> WeightLayout:
    layout.placements = {key: dataclasses.replace(at, split=None) for key, at in layout.placements.items()}
    return layout


def copied_bytes(trained: WeightLayout, serving: WeightLayout) -> int:
    """What `lay_out` adds to each device."""
    copied = (x for key, x in abstract_weights(serving).items() if not _lies_ready(trained, serving, key))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in copied)


def abstract_weights(serving: WeightLayout) -> dict[str, jax.ShapeDtypeStruct]:
    """What `lay_out` gives."""
    weights = {}
    for key, at in serving.placements.items():
        shape = (1, *at.spec.shape) if at.staged else at.spec.shape
        weights[key] = jax.ShapeDtypeStruct(shape, at.spec.held_type(serving.dtype), sharding=_sharding(serving, key))
    return weights


def lay_out(trained: WeightLayout, serving: WeightLayout, compute: Tensors) -> Tensors:
    """The compute view of `serving`, from that of `trained` or a part of it. What already lies right is not copied."""
    weights: Tensors = {}
    moved: dict[tuple[str, NamedSharding], list[jax.Array]] = {}
    for key in serving.placements:
        source, row = _source(trained, serving, key)
        sharding = _sharding(serving, key)
        if source not in compute:
            continue
        if _lies_ready(trained, serving, key):
            weights[key] = compute[source]
            continue
        if (source, sharding) not in moved:
            # One tensor at a time, so that what travels takes little room.
            moved[source, sharding] = jax.block_until_ready(_mover(sharding, row is not None)(compute[source]))
        weights[key] = moved[source, sharding][row or 0]
    return weights


def _source(trained: WeightLayout, serving: WeightLayout, key: str) -> tuple[str, int | None]:
    """The key and the row of a copy in the trained view. Only the layers' tensors have rows, in either view."""
    at = serving.placements[key]
    return next(copy for copy in trained.copies[str(at.members[0])] if (copy.row is not None) == at.staged)


def _sharding(layout: WeightLayout, key: str) -> NamedSharding:
    return NamedSharding(layout.mesh, layout.placements[key].partition)


def _lies_ready(trained: WeightLayout, serving: WeightLayout, key: str) -> bool:
    at = serving.placements[key]
    now = _sharding(trained, _source(trained, serving, key)[0])
    return now.is_equivalent_to(_sharding(serving, key), len(at.spec.shape) + at.staged)


@functools.lru_cache(maxsize=256)
def _mover(sharding: NamedSharding, staged: bool) -> Callable[[jax.Array], list[jax.Array]]:
    return jax.jit(lambda x: [x[row : row + 1] for row in range(len(x))] if staged else [x], out_shardings=sharding)
