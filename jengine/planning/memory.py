"""The bytes that each device holds at the peak of a step."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding

from jengine.batching.batch import Tokens
from jengine.batching.media import PIXELS
from jengine.kernels import hopper
from jengine.kernels.spans import Spans
from jengine.model import Blueprint, Context, Model, Part, Tensors
from jengine.model.context import Patches
from jengine.parallel.context import ContextSplit
from jengine.parallel.expert import CAPACITY_FACTOR, ExpertSplit
from jengine.planning.run import Run
from jengine.step.platform import GPU_SIZES
from jengine.step.stage import Block, Recompute, Stage

_PROBE_TOKENS = 2048
_H100 = AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu")


def memory(run: Run, *, moments: float = 2) -> dict[str, int]:
    """By part, for an optimizer with `moments` tensors a weight. Working memory and workspace are estimates."""
    layout = run.layout
    shapes = {name: layout.tensors[name].shape for name in layout.masters}
    masters = {name: _held(layout.logical_sharding(shape), shape) for name, shape in shapes.items()}
    specs = [(layout.placements[key].spec, size) for key, size in view_elements(run).items()]
    # Every stage has room for every slot, filled or not.
    kept = sum(bytes_per_token(run, run.recompute)[slot.part.blueprint] for slot in layout.slots)
    encoded = run.own_patches and run.own_patches * _probe_encoder(run.model, run.recompute)
    return {
        "master weights": 4 * sum(masters.values()),
        "optimizer state": round(4 * moments * sum(masters[name] for name in layout.trainable)),
        "compute copy": sum(size * spec.held_type(run.model.dtype).itemsize for spec, size in specs),
        "gradients": 4 * sum(size for spec, size in specs if spec.trainable),
        "saved activations": round(run.depth * (run.own_tokens * kept + encoded)),
        "working memory": round(_working(run)),
        **({"cuDNN's workspace": workspace} if (workspace := _attention_workspace(run)) else {}),
        **({"indexers' selections": selections} if (selections := _selection_bytes(run)) else {}),
    }


def view_elements(run: Run) -> dict[str, int]:
    """How much a device holds of each tensor of the compute view."""
    return {
        key: _held(
            NamedSharding(run.layout.mesh, at.partition),
            (len(at.members), *at.spec.shape) if at.staged else at.spec.shape,
        )
        for key, at in run.layout.placements.items()
    }


def _held(sharding: NamedSharding, shape: tuple[int, ...]) -> int:
    return math.prod(sharding.shard_shape(shape))


def _working(run: Run) -> float:
    """The larger of what the head and one layer's backward pass need, with what is alive during both."""
    architecture, itemsize = run.model.architecture, run.model.dtype.itemsize
    head, embed = (part.names.values() for part in (architecture.head, architecture.embed))
    logits = min(max(GPU_SIZES.head_chunks), run.own_tokens) * architecture.sizes.vocab_size * itemsize
    in_head = itemsize * run.elements(head, sharded=True) + 4 * run.elements(run.trained(head)) + 2 * logits
    # Each further pass through the head has an unreduced gradient of its own.
    in_head += 4 * len(architecture.traits.lookahead) * run.elements(run.trained(head), sharded=True)
    selective = bytes_per_token(run, "selective")
    in_layer = max(
        # Two layers' gathered weights and unreduced gradients; activations, made again, and their gradients.
        2 * itemsize * run.elements(slot.part.names.values(), sharded=True)
        + 2 * 4 * run.elements(run.trained(slot.part.names.values()), sharded=True)
        + 2 * run.own_tokens * selective[slot.part.blueprint]
        + _expert_working(run, slot.part)
        for slot in run.layout.slots
    )
    if run.split.shards > 1 and run.split.strategy == "all_gather":
        key_features = max((spec.kv_heads * spec.head_dim for spec in architecture.sizes.attention), default=0)
        in_layer += 2 * (2 * itemsize + 4) * run.tokens * key_features
    # Within one stage, XLA sets the embedding's unreduced gradient aside at the start.
    beside = 4 * run.elements(run.trained(embed), sharded=True) if run.layout.stages == 1 else 0
    beside += 2 * max(passed_bytes(run) - hidden_bytes(run), 0)  # Values for later layers, and their gradients.
    return max(in_head, in_layer) + beside + 4 * hidden_bytes(run) + _pixel_bytes(run) + _exchange_bytes(run)


def _attention_workspace(run: Run) -> int:
    """For the batch that needs most, so that memory does not run out in the middle of a run."""
    specs = run.model.architecture.sizes.attention
    split = ContextSplit.choose(run.kernel_for, specs, run.layout.mesh, run.context_strategy)
    return max((split.workspace(spec, run.own_tokens) for spec in specs), default=0)


def _selection_bytes(run: Run) -> int:
    """A bit for each pair of a query and a key: those that layers keep, and two copies of the one in use."""
    indexed = sum(spec.indexer is not None for spec in run.model.architecture.sizes.attention)
    if not indexed:
        return 0
    kept = 0 if run.recompute == "full" else run.depth * math.ceil(indexed / len(run.layout.counts)) * run.layout.chunks
    queries = run.tokens if run.split.strategy == "all_to_all" else run.own_tokens
    return (kept * run.own_tokens + 2 * queries) * run.tokens // 8


def _pixel_bytes(run: Run) -> int:
    """Of the whole call's images."""
    media = run.model.architecture.vision.media
    a_patch = 0 if media is None else math.prod(media.forms[PIXELS][1]) * run.model.dtype.itemsize
    return run.microbatches * run.own_patches * a_patch


def _expert_working(run: Run, part: Part) -> float:
    """The experts' weight gradients before they are accumulated, and the routed rows of the backward pass."""
    specs = {key: run.layout.placements[key].spec for key in part.names.values()}
    experts = [key for key, spec in specs.items() if spec.by_expert and (spec.matrix or spec.trainable)]
    if not experts:
        return 0
    return 4 * run.elements(experts, sharded=False) + 3 * routed_bytes(run)


def _exchange_bytes(run: Run) -> float:
    """The rows that the experts trade. XLA keeps them in a pool of its own, which the head cannot use."""
    return 3 * CAPACITY_FACTOR * routed_bytes(run) if run.layout.mesh.shape["expert"] > 1 else 0


def routed_bytes(run: Run) -> int:
    sizes = run.model.architecture.sizes
    if not sizes.routed_width:
        return sizes.experts_per_token * hidden_bytes(run)
    return sizes.experts_per_token * run.own_tokens * sizes.routed_width * run.model.dtype.itemsize


def hidden_bytes(run: Run) -> int:
    """Of the hidden states of a device's tokens, which is all that a layer keeps under full recomputation."""
    return round(run.own_tokens * min(bytes_per_token(run, "full").values()))


def passed_bytes(run: Run) -> int:
    """Of what passes between layers: the hidden states, and any values beside them, such as shared keys."""
    return round(run.own_tokens * _probe_passed(run.model))


def bytes_per_token(run: Run, recompute: Recompute) -> dict[Blueprint, float]:
    """What each kind of layer keeps for its backward pass, found by tracing it."""
    # Experts pad their rows to whole tiles, so what they keep is not proportional to the tokens.
    padded = run.model.architecture.expert_counts and recompute != "full"
    sizes = (run.own_tokens, run.layout.mesh.shape["expert"]) if padded else (_PROBE_TOKENS, 1)
    return _probe(run.model, recompute, *sizes)


@functools.lru_cache(maxsize=64)
def _probe(model: Model, recompute: Recompute, count: int, expert_shards: int) -> dict[Blueprint, float]:
    alone = Run(model, {}, 1, count)
    stage = Stage(alone.layout, model.architecture, recompute)
    slots = {slot.part.blueprint: number for number, slot in enumerate(alone.layout.slots)}

    def saved(weights: Tensors, context: Context) -> list[Any]:
        embed, layers = stage.blocks
        hidden = stage.forward(embed, weights, None, context, save=False)[0]
        blocks = (Block({number: layers.parts[number]}, layers.runs_on) for number in slots.values())
        return [stage.forward(block, weights, hidden, context, save=True)[2] for block in blocks]

    totals = _saved_bytes(alone, expert_shards, saved)
    return {blueprint: total / count for blueprint, total in zip(slots, totals, strict=True)}


@functools.lru_cache(maxsize=64)
def _probe_passed(model: Model) -> float:
    alone = Run(model, {}, 1, _PROBE_TOKENS)
    stage = Stage(alone.layout, model.architecture, "full")

    def passed(weights: Tensors, context: Context) -> list[Any]:
        return [stage.forward(stage.blocks[0], weights, None, context, save=False)[0]]

    return _saved_bytes(alone, 1, passed)[0] / _PROBE_TOKENS


@functools.lru_cache(maxsize=64)
def _probe_encoder(model: Model, recompute: Recompute) -> float:
    """What the encoder keeps of a patch."""
    alone, media = Run(model, {}, 1, _PROBE_TOKENS), model.architecture.vision.media
    assert media is not None
    stage, count = Stage(alone.layout, model.architecture, recompute), _PROBE_TOKENS * media.merge

    def saved(weights: Tensors, context: Context) -> list[Any]:
        forms = media.in_type(model.dtype).forms
        arrays = {name: jnp.zeros((count, *shape), dtype) for name, (dtype, shape) in forms.items()}
        patches = Patches(arrays, Spans(*jnp.zeros((2, count), jnp.int32)), alone.split)
        tokens = dataclasses.replace(context.tokens, media_rows=context.tokens.positions)
        context = dataclasses.replace(context, tokens=tokens, patches=patches)
        return [stage.forward(stage.blocks[0], weights, None, context, save=True)[2]]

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
    mesh = AbstractMesh((1,), ("device",), abstract_device=_H100)
    with jax.sharding.use_abstract_mesh(mesh), hopper.switched(hopper.read_switch()):
        _, shapes = jax.make_jaxpr(traced, axis_env=[("expert", expert_shards)], return_shape=True)()
    return [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(one)) for one in shapes]
