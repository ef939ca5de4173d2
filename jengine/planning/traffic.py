"""The bytes that the busiest device sends in an optimizer step, if collectives run as rings."""

import collections
import math

from jengine.kernels.fp8 import E4M3
from jengine.model import AttentionSpec, Part, RecurrenceSpec, Role
from jengine.parallel.context import HeadShare
from jengine.parallel.exchange import wants_padding
from jengine.parallel.expert import CAPACITY_FACTOR
from jengine.parallel.fsdp import repeated_axes
from jengine.planning.memory import from_other_shards, passed_bytes, routed_bytes, view_elements
from jengine.planning.run import Run


def traffic(run: Run) -> dict[str, int]:
    stages = run.layout.stages
    kinds = {"weights and gradients": _weights, "attention": _attention, "routed tokens": _routed}
    if run.split.tensor > 1:
        kinds["tensor axis"] = _between_blocks
    by_stage = [{name: count(run, stage) for name, count in kinds.items()} for stage in range(stages)]
    parts = max(by_stage, key=lambda parts: sum(parts.values())) | {
        "between stages": 2 * len(run.schedule.forward) * passed_bytes(run) * (stages > 1),
        "once a step": _once(run),
    }
    return {name: round(size) for name, size in parts.items()}


def _others(size: int) -> float:
    """The share of an array that a device sends when `size` devices gather, scatter or exchange it."""
    return (size - 1) / size


def _weights(run: Run, stage: int) -> float:
    """A layer is gathered twice, the embedding and the head once, and every gradient is scattered in float32."""
    layout, architecture = run.layout, run.model.architecture
    parts = [(part, 2) for part in (*_layers(run, stage), *(architecture.vision.encoder if stage == 0 else ()))]
    if stage == 0:
        parts.append((architecture.embed, 1))
    if stage == layout.stages - 1:
        parts += [(architecture.head, 1)] * (1 + len(architecture.traits.lookahead))
    return run.microbatches * sum(
        (gathers * at.spec.held_type(run.model.dtype).itemsize + 4 * at.spec.trainable)
        * run.elements([key])
        * _others(math.prod(layout.mesh.shape[axis] for axis in at.split.over))
        for part, gathers in parts
        for key in part.names.values()
        if (at := layout.placements[key]).split is not None
    )


def _routed(run: Run, stage: int) -> float:
    """With even loads. Rows go out and back in each pass, and the inputs go out again, twice if recomputed."""
    sizes, exchanges = run.layout.mesh.shape, 0.0
    for part in _layers(run, stage):
        if specs := [spec for _, spec in part.blueprint.tensors if spec.by_expert]:
            # Rows go out to experts in FP8 as bytes, and come back in the compute type.
            out = 1 / run.model.dtype.itemsize if any(spec.dtype == E4M3 for spec in specs) else 1
            exchanges += (3 + (run.recompute == "full")) * out + 2
    rows = routed_bytes(run) * (CAPACITY_FACTOR if wants_padding(sizes, run.device_kind) else 1)
    return run.microbatches * exchanges * rows * _others(sizes["expert"])


def _between_blocks(run: Run, stage: int) -> float:
    """A block gathers and scatters the hidden states in each pass. Recomputation repeats the gather, or both."""
    each = {"none": 4, "selective": 5, "full": 6}[run.recompute]
    blocks = [count for part in _layers(run, stage) if (count := len(run.split_blocks(part)))]
    # Nothing needs a layer's last result again.
    collectives = each * sum(blocks) - len(blocks) * (run.recompute == "full")
    return run.microbatches * collectives * from_other_shards(run)


def _layers(run: Run, stage: int) -> list[Part]:
    layout = run.layout
    return [slot.part for slot in layout.slots for filled in slot.filled[stage :: layout.stages] if filled]


def _attention(run: Run, stage: int) -> float:
    """Each of the stage's layers counts as the model's mean layer."""
    architecture = run.model.architecture
    share = sum(run.layout.counts[stage :: run.layout.stages]) / len(architecture.layers)
    specs = collections.Counter(architecture.sizes.attention)
    slots = run.layout.slots
    by_heads = sum(sum(slot.filled) for slot in slots for axes in run.split_blocks(slot.part) if "heads" in axes)
    per_token = sum(_recurrence_bytes_per_token(run, spec) for spec in architecture.sizes.recurrences)
    for tensor, layers in ((run.split.tensor, by_heads), (1, specs.total() - by_heads)):
        for spec, count in specs.items():
            per_token += layers * count / specs.total() * _attention_bytes_per_token(run, spec, tensor)
    return run.microbatches * share * per_token * run.tokens


def _attention_bytes_per_token(run: Run, spec: AttentionSpec, tensor: int) -> float:
    """Where `tensor` shards have split the heads already, only the context shards trade."""
    itemsize, shards = run.model.dtype.itemsize, run.split.shards // tensor
    heads, key_heads = spec.heads // tensor, spec.kv_heads // math.gcd(spec.kv_heads, tensor)
    if run.split.strategy == "all_gather":
        # Keys and values are gathered in both passes, and their gradients scattered in float32.
        return 2 * key_heads * spec.head_dim * (2 * itemsize + 4) * _others(shards)
    share = HeadShare.of(heads, key_heads, shards)
    both_ways = 2 * (share.queries + share.keys)
    recomputed = {"none": 0, "selective": share.queries, "full": both_ways}[run.recompute]
    return (2 * both_ways + recomputed) * spec.head_dim * itemsize * _others(shards)


def _recurrence_bytes_per_token(run: Run, spec: RecurrenceSpec) -> float:
    """Its heads are exchanged under either strategy. Selective recomputation repeats only the outputs' exchange."""
    both_ways = spec.inputs + spec.outputs
    recomputed = {"none": 0, "selective": spec.outputs, "full": both_ways}[run.recompute]
    own_heads = math.ceil(spec.heads / run.split.shards)
    return (2 * both_ways + recomputed) * own_heads * run.model.dtype.itemsize * _others(run.split.shards)


def _once(run: Run) -> float:
    """Sums of the gradients that several devices hold, and the moves between the compute view and the masters."""
    layout, total = run.layout, 0.0
    for key, size in view_elements(run).items():
        at = layout.placements[key]
        itemsize = at.spec.held_type(run.model.dtype).itemsize
        holders = math.prod(layout.mesh.shape[axis] for axis in repeated_axes(at, layout.mesh))
        gradient = 4 * at.spec.trainable
        moved = itemsize * (at.spec.role is not Role.BASE) + gradient * at.staged
        total += size * (2 * gradient * _others(holders) + moved * _others(layout.stages))
    return total
