"""The bytes that each device holds at the peak of a step."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding

from jengine.batching.batch import Tokens
from jengine.engine.platform import GPU_SIZES
from jengine.engine.stage import Block, Recompute, Stage
from jengine.model import Blueprint, Context, Model
from jengine.planning.run import Run

_PROBE_TOKENS = 2048
_H100 = AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu")


def memory(run: Run, *, moments: int = 2) -> dict[str, int]:
    """By part, for an optimizer with `moments` tensors a weight. The last part is an estimate, and the rest exact."""
    layout, itemsize = run.layout, run.model.dtype.itemsize
    masters = {name: _held(layout.logical_sharding(x.shape), x.shape) for name, x in layout.tensors.items()}
    view = list(view_elements(run).items())
    trained = sum(size for key, size in view if layout.placements[key].spec.trainable)
    # Every stage has room for every slot, filled or not.
    kept = sum(bytes_a_token(run.model, run.recompute)[slot.part.blueprint] for slot in layout.slots)
    return {
        "master weights": 4 * sum(masters.values()),
        "optimizer state": 4 * moments * sum(masters[name] for name in layout.trainable),
        "compute copy": itemsize * trained + 4 * (sum(size for _, size in view) - trained),
        "gradients": 4 * trained,
        "saved activations": round(run.depth * run.own_tokens * kept),
        "working memory": round(_working(run)),
    }


def view_elements(run: Run) -> dict[str, int]:
    """How much a device holds of each tensor of the compute view."""
    return {
        key: _held(NamedSharding(run.layout.mesh, at.partition), (len(at.members),) * at.staged + at.spec.shape)
        for key, at in run.layout.placements.items()
    }


def _held(sharding: NamedSharding, shape: tuple[int, ...]) -> int:
    return math.prod(sharding.shard_shape(shape))


def _working(run: Run) -> float:
    """The larger of what the head and one layer's backward pass need, with what is alive during both."""
    architecture, itemsize = run.model.architecture, run.model.dtype.itemsize
    head, embed = (part.names.values() for part in (architecture.head, architecture.embed))
    logits = min(max(GPU_SIZES.head_chunks), run.own_tokens) * architecture.vocab_size * itemsize
    in_head = itemsize * run.elements(head, sharded=True) + 4 * run.elements(head) + 2 * logits
    selective = bytes_a_token(run.model, "selective")
    in_layer = max(
        # Two layers' gathered weights and unreduced gradients; activations, made again, and their gradients.
        2 * (itemsize + 4) * run.elements(slot.part.names.values(), sharded=True)
        + 2 * run.own_tokens * selective[slot.part.blueprint]
        for slot in run.layout.slots
    )
    if run.split.shards > 1 and run.split.strategy == "all_gather":
        in_layer += 2 * (2 * itemsize + 4) * run.tokens * architecture.attention_heads[1] * architecture.attention_width
    # Within one stage, XLA sets the embedding's unreduced gradient aside at the start.
    beside = 4 * run.elements(embed, sharded=True) if run.layout.stages == 1 else 0
    return max(in_head, in_layer) + beside + 4 * hidden_bytes(run)


def hidden_bytes(run: Run) -> int:
    """Of the hidden states of a device's tokens, which is all that a layer keeps under full recomputation."""
    return round(run.own_tokens * min(bytes_a_token(run.model, "full").values()))


@functools.lru_cache(maxsize=6)
def bytes_a_token(model: Model, recompute: Recompute) -> dict[Blueprint, float]:
    """What each kind of layer keeps for its backward pass, found by tracing it."""
    alone, architecture = Run(model, {}, 1, _PROBE_TOKENS), model.architecture
    stage = Stage(alone.layout, architecture.embed, recompute)
    slots = {slot.part.blueprint: number for number, slot in enumerate(alone.layout.slots)}

    def saved() -> list[Any]:
        ids = jnp.zeros(_PROBE_TOKENS, jnp.int32)
        tokens = Tokens(ids, ids, ids, ids.astype(jnp.float32), ids[None])
        context = Context(tokens, architecture.positional(tokens), model.dtype, alone.split)
        weights = {key: jnp.zeros(at.spec.shape, model.dtype) for key, at in alone.layout.placements.items()}
        embed, layers = stage.blocks
        hidden = stage.forward(embed, weights, None, context, save=False)[0]
        blocks = (Block({number: layers.parts[number]}, layers.at) for number in slots.values())
        return [stage.forward(block, weights, hidden, context, save=True)[2] for block in blocks]

    # Kernels are chosen by the device of the mesh being traced for, and fused ones keep less.
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("device",), abstract_device=_H100)):
        totals = [sum(x.size * x.dtype.itemsize for x in one.activations) for one in jax.eval_shape(saved)]
    return {blueprint: total / _PROBE_TOKENS for blueprint, total in zip(slots, totals, strict=True)}
