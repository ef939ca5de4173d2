"""What a model's parts keep for the backward pass, found by tracing them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh

from jengine.batching.batch import Tokens
from jengine.kernels import hopper
from jengine.kernels.spans import Spans
from jengine.model import Blueprint, Context, Model, Tensors
from jengine.model.context import Patches
from jengine.parallel.expert import ExpertSplit
from jengine.planning.run import Run
from jengine.step.stage import Block, Recompute, Stage

_PROBE_TOKENS = 2048
# No weight has this many rows, so they tell the arrays that have a row for each token.
_TILED_TOKENS, _TILE = 31 * 1024, 1024


def bytes_per_token(run: Run, recompute: Recompute, *, tiled: bool = False) -> dict[Blueprint, float]:
    """What each kind of layer keeps. If `tiled`, that is nothing of what it computes a tile at a time."""
    if tiled:
        return _probe(run.model, run.device_kind, recompute, _TILED_TOKENS, 1, _TILE)
    # Experts pad their rows to whole tiles, so what they keep is not proportional to the tokens.
    padded = run.model.architecture.expert_counts and recompute != "full"
    sizes = (run.tile_tokens, run.layout.mesh.shape["expert"]) if padded else (_PROBE_TOKENS, 1)
    return _probe(run.model, run.device_kind, recompute, *sizes, None)


@functools.lru_cache(maxsize=64)
def _probe(
    model: Model, device_kind: str, recompute: Recompute, count: int, expert_shards: int, tile: int | None
) -> dict[Blueprint, float]:
    alone = Run(model, {}, 1, count, device_kind=device_kind)
    stage = Stage(alone.layout, model.architecture, recompute)
    slots = {slot.part.blueprint: number for number, slot in enumerate(alone.layout.slots)}

    def saved(weights: Tensors, context: Context) -> list[Any]:
        embed, layers = stage.blocks
        context = dataclasses.replace(context, tile=tile)
        hidden = stage.forward(embed, weights, None, context, save=False)[0]
        blocks = (Block({number: layers.parts[number]}, layers.runs_on) for number in slots.values())
        kept = [stage.forward(block, weights, hidden, context, save=True)[2] for block in blocks]
        return [[x for x in jax.tree.leaves(one) if tile is None or x.shape[:1] == (count,)] for one in kept]

    totals = _saved_bytes(alone, expert_shards, saved)
    return {blueprint: total / count for blueprint, total in zip(slots, totals, strict=True)}


@functools.lru_cache(maxsize=64)
def passed_per_token(model: Model) -> float:
    alone = Run(model, {}, 1, _PROBE_TOKENS)
    stage = Stage(alone.layout, model.architecture, "full")

    def passed(weights: Tensors, context: Context) -> list[Any]:
        return [stage.forward(stage.blocks[0], weights, None, context, save=False)[0]]

    return _saved_bytes(alone, 1, passed)[0] / _PROBE_TOKENS


@functools.lru_cache(maxsize=64)
def bytes_per_patch(model: Model, device_kind: str, recompute: Recompute) -> float:
    """What the encoder keeps of a patch."""
    alone, media = Run(model, {}, 1, _PROBE_TOKENS, device_kind=device_kind), model.architecture.vision.media
    assert media is not None
    stage, count = Stage(alone.layout, model.architecture, recompute), _PROBE_TOKENS * media.merge

    def saved(weights: Tensors, context: Context) -> list[Any]:
        forms = media.in_type(model.dtype).forms
        arrays = {name: jnp.zeros((count, *shape), dtype) for name, (dtype, shape) in forms.items()}
        patches = Patches(arrays, Spans(*jnp.zeros((2, count), jnp.int32)), alone.split)
        context = dataclasses.replace(context, patches=patches)
        return [stage.forward(stage.encoder, weights, None, context, save=True)[2]]

    return _saved_bytes(alone, 1, saved)[0] / count


def _saved_bytes(alone: Run, expert_shards: int, saved: Callable[[Tensors, Context], list[Any]]) -> list[int]:
    """Trace `saved` on one device's weights and a micro-batch of `alone.length` tokens."""
    model = alone.model

    def traced() -> list[Any]:
        ids = jnp.zeros(alone.length, jnp.int32)
        tokens = dataclasses.replace(Tokens.of_sample(ids), segments=ids[None])
        positional = model.architecture.positional(tokens)
        weights = {
            key: jnp.zeros(at.spec.held_shape(expert_shards), at.spec.held_type(model.dtype))
            for key, at in alone.layout.placements.items()
        }
        return saved(weights, Context(tokens, positional, model.dtype, alone.split, ExpertSplit(expert_shards)))

    # Kernels are chosen by the device of the mesh being traced for, and fused ones keep less.
    mesh = AbstractMesh((1,), ("device",), abstract_device=AbstractDevice(alone.device_kind, None, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh), hopper.switched(hopper.read_switch()):
        _, shapes = jax.make_jaxpr(traced, axis_env=[("expert", expert_shards)], return_shape=True)()
    return [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(one)) for one in shapes]
