"""The encoder, the embedding and one stage's run of layers, on one shard's micro-batch."""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jengine.batching.statistics import Statistic, map_statistics
from jengine.kernels.grad_slots import GradSlots
from jengine.kernels.matmul import EXPENSIVE
from jengine.kernels.widen import WIDEN_PRIMITIVE
from jengine.model import Architecture, Blueprint, Context, Part, Role, Tensors
from jengine.model.activations import Activations, run_embedding, run_layer
from jengine.parallel import fsdp, pipeline, tensor
from jengine.parallel.layout import Split, WeightLayout
from jengine.parallel.mesh import weight_shards
from jengine.parallel.tensor import Cut, TensorSplit
from jengine.step import platform
from jengine.step.offload import saving_on_host
from jengine.step.saved import Saved

Recompute = Literal["none", "selective", "full"]
EMBEDDING = -1
_MOVES = ("convert_element_type", "broadcast_in_dim", "reshape", "transpose", "gather", "pad")


def _all_but_weights(primitive: Any, *_: Any, **__: Any) -> bool:
    # Weights, and other shards' keys, reach a layer through a gather and then casts and moves, which are cheap to redo.
    return primitive.name not in (fsdp.GATHER_PRIMITIVE, WIDEN_PRIMITIVE, *_MOVES)


def _matmuls_and_attention(primitive: Any, *_: Any, **params: Any) -> bool:
    return primitive.name == "name" and params["name"] == EXPENSIVE


# What each policy keeps for the backward pass, besides the layer's input.
POLICIES: dict[str, Callable[..., bool]] = {
    "none": _all_but_weights,
    "selective": _matmuls_and_attention,
    "full": jax.checkpoint_policies.nothing_saveable,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """Parts that a virtual stage runs all or none of: the encoder, the embedding, or neighbouring slots."""

    parts: dict[int, Part]  # By slot. The embedding is EMBEDDING, and the encoder's parts count up to it.
    runs_on: tuple[bool, ...]  # For each virtual stage.

    @property
    def keys(self) -> list[str]:
        """Of its tensors, in the compute view."""
        return list(dict.fromkeys(key for part in self.parts.values() for key in part.names.values()))


class Report(NamedTuple):
    """What a layer gives besides its activations."""

    losses: Tensors
    statistics: dict[str, Statistic]


Reports = dict[int, Report]  # By slot.


class Stage:
    """Runs blocks forwards and backwards. `weights` are this device's shards of one block, for one virtual stage.

    The weights are in the compute type, and a gradient has the type of its input. So each trained weight has a
    float32 stand-in, its grad slot, which the forward pass never reads and to which the gradient goes.
    """

    def __init__(
        self, layout: WeightLayout, architecture: Architecture, recompute: Recompute, *, offload: bool = False
    ) -> None:
        """With `offload`, what the layers save waits in host memory."""
        self.offload = offload
        self._layout = layout
        self._recompute = recompute
        encoder = architecture.vision.encoder
        only_first = tuple(number == 0 for number in range(len(layout.counts)))
        # It comes before the blocks, in micro-batches that have images.
        self.encoder = Block(dict(enumerate(encoder, EMBEDDING - len(encoder))), runs_on=only_first)
        self.blocks = [Block({EMBEDDING: architecture.embed}, runs_on=only_first)]
        for filled, slots in itertools.groupby(enumerate(layout.slots), key=lambda item: item[1].filled):
            self.blocks.append(Block({number: slot.part for number, slot in slots}, runs_on=filled))

    def forward(
        self,
        block: Block,
        weights: Tensors,
        activations: Activations | None,
        context: Context,
        virtual_stage: Any = 0,
        *,
        save: bool,
    ) -> tuple[Activations, Reports, Saved | None]:
        """With `save`, it also gives what `backward` needs."""
        if not save:
            (result, _, _), reports = self._run(block, weights, context, virtual_stage, {}, activations)
            return result, reports, None

        def differentiable(known: Any, activations: Activations | None, virtual_stage: Any) -> Any:
            weights, grad_slots, context = known
            run = functools.partial(self._run, block, weights, context, virtual_stage)
            (activations, _, _), pull_back, reports = jax.vjp(run, grad_slots, activations, has_aux=True)
            return pull_back, (activations, reports)

        known = weights, self._grad_slots(weights), context
        saved, (result, reports) = Saved.record(differentiable, known, activations, virtual_stage)
        return result, reports, saved

    def backward(
        self, weights: Tensors, gradients: Tensors, saved: Saved, d_output: Any, context: Context, d_losses: Any
    ) -> tuple[Tensors, Any]:
        """`gradients` with this pass's added, and the gradient of the block's input."""
        grad_slots = self._grad_slots(weights)
        pull_back = saved.pull_back((weights, grad_slots, context))
        # Pass the accumulated gradients in as cotangents, so that XLA adds each layer's gradient at once and frees it.
        # `_run` returns the grad slots unchanged, so what comes back for each is its old sum plus the new gradient.
        sums = {key: x for key, x in gradients.items() if self._role(key) is Role.TRAINED}
        found, d_input = pull_back((d_output, d_losses, grad_slots | sums))
        # What comes back for an observed tensor is a maximum.
        return {key: found[key] if key in sums else jnp.maximum(x, found[key]) for key, x in gradients.items()}, d_input

    def send(self, activations: Activations, step: int) -> Activations:
        """Activations or their gradient, to a neighbouring stage. Additions that are used up do not travel."""
        used = self._layout.counts[0]
        send = pipeline.send_as_one if platform.collectives_race(self._layout.mesh) else pipeline.send
        sent = send(activations._replace(additions=activations.additions[used:]), step)
        return sent._replace(additions=(*map(jnp.zeros_like, activations.additions[:used]), *sent.additions))

    def by_layer(self, reports: Reports) -> Report:
        """From reports with a leading axis of virtual stages: the losses' sums, and statistics in the layers' order."""
        layers = {
            number: jax.tree.map(operator.itemgetter(virtual_stage), report)
            for slot, report in reports.items()
            for virtual_stage, number in enumerate(self._layout.slots[slot].layers)
            if number is not None
        }
        in_order = [layers[number] for number in sorted(layers)]
        losses = {name: jnp.stack(terms).sum() for name, terms in _by_name([x.losses for x in in_order]).items()}
        statistics = {
            name: map_statistics(lambda _, *values: jnp.stack(values), *of_layers)
            for name, of_layers in _by_name([x.statistics for x in in_order]).items()
        }
        return Report(losses, statistics)

    def _run(
        self,
        block: Block,
        weights: Tensors,
        context: Context,
        virtual_stage: Any,
        grad_slots: Tensors,
        activations: Any,
    ) -> tuple[Any, Reports]:
        """Gives the three things that `backward` has cotangents for, and the reports."""
        parts = block.parts
        sharded = weight_shards(self._layout.mesh) > 1
        reports = {}
        grad_slots = dict(grad_slots)  # Each call puts in the slots that have passed through it.
        for (slot, part), next_part in itertools.zip_longest(parts.items(), list(parts.values())[1:]):
            if context.tiled or (context.tile is not None and not sharded):
                # Memory counts for more here than early weights, so each layer ends before the next one begins.
                # XLA would otherwise put off many layers' weight gradients, and keep their inputs until then.
                activations, weights, grad_slots = self._prefetch_barrier(part, activations, weights, grad_slots)
            elif next_part is not None and sharded:
                activations, weights, grad_slots = self._prefetch_barrier(next_part, activations, weights, grad_slots)
            call = functools.partial(self._call, part, weights, grad_slots)
            if slot < EMBEDDING:
                activations = call(activations, context.patches)
            elif slot == EMBEDDING:
                activations = run_embedding(call, activations, context)
            else:
                numbers = self._layout.slots[slot].layers
                number = numbers[0] if len(numbers) == 1 else jnp.array([n or 0 for n in numbers])[virtual_stage]
                activations, output = run_layer(call, activations, context, number, among=numbers)
                reports[slot] = Report(output.losses, output.statistics)
        losses = {slot: report.losses for slot, report in reports.items()}
        return (activations, losses, grad_slots), reports

    def _prefetch_barrier(
        self, next_part: Part, activations: Any, weights: Tensors, grad_slots: Tensors
    ) -> tuple[Any, Tensors, Tensors]:
        """Let the next part's weights and gradients travel while this part runs, or, given this part, hold its own."""
        keys = next_part.names.values()
        # A pipeline would take weights that passed the barrier for activations, and save them. Its blocks are short.
        next_weights = {key: weights[key] for key in keys} if self._layout.stages == 1 else {}
        next_slots = {key: grad_slots[key] for key in keys if key in grad_slots}
        activations, next_weights, next_slots = fsdp.prefetch_barrier(activations, next_weights, next_slots)
        return activations, weights | next_weights, grad_slots | next_slots

    def _role(self, key: str) -> Role:
        return self._layout.placements[key].spec.role

    def _grad_slots(self, weights: Tensors) -> Tensors:
        keys = (key for key in weights if self._role(key) in (Role.TRAINED, Role.OBSERVED))
        return {key: jnp.zeros(weights[key].shape, jnp.float32) for key in keys}

    def _call(self, part: Part, weights: Tensors, grad_slots: Tensors, *inputs: Any) -> Any:
        placements = {path: self._layout.placements[key] for path, key in part.names.items()}
        splits = tuple((path, at.split, at.cut) for path, at in placements.items())
        own_weights = {path: weights[key] for path, key in part.names.items()}
        own_slots = {path: grad_slots[key] for path, key in part.names.items() if key in grad_slots}
        # The embedding's only input is the context, and it saves nothing else of any size.
        if self.offload and len(inputs) > 1:
            return _call_saving_on_host(part.blueprint, splits, self._recompute, own_weights, own_slots, inputs)
        # A tensor with two names here would get two slots, of which only one could be passed on.
        uses = collections.Counter(part.names.values())
        offered = tuple(x for x in own_slots if uses[key := part.names[x]] == 1 and self._layout.adds_in_kernel(key))
        output, passed = _gather_and_call(
            part.blueprint, splits, self._recompute, offered, own_weights, own_slots, inputs
        )
        grad_slots |= {part.names[path]: x for path, x in passed.items()}
        return output


# The jit traces equal layers once; XLA still inlines and unrolls them.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _gather_and_call(
    blueprint: Blueprint,
    splits: tuple[tuple[str, Split | None, Cut | None], ...],
    recompute: Recompute,
    offered: tuple[str, ...],
    weights: Tensors,
    grad_slots: Tensors,
    inputs: tuple[Any, ...],
) -> tuple[Any, Tensors]:
    """The part's output, and the grad slots that were `offered` to the experts' kernel."""

    @functools.partial(jax.checkpoint, policy=POLICIES[recompute])
    def run(weights: Tensors, grad_slots: Tensors, inputs: tuple[Any, ...]) -> Any:
        held = {
            path: fsdp.gather_trainable(weights[path], grad_slots[path], split)
            if path in grad_slots
            else fsdp.gather(weights[path], split)
            for path, split, _ in splits
        }
        cuts = {path: cut for path, _, cut in splits if cut is not None}
        whole = blueprint.widened({path: tensor.gather_cut(x, cuts.get(path)) for path, x in held.items()}, *inputs)
        if cuts:
            hidden, context = inputs  # Only layers have cuts.
            inputs = hidden, TensorSplit.for_layer(context, whole, held, cuts)
        slots = GradSlots(whole, {path: grad_slots[path] for path in offered})
        if offered:
            *hidden, context = inputs
            mixer = dataclasses.replace(context.expert_mixer, grad_slots=slots)
            inputs = *hidden, dataclasses.replace(context, expert_mixer=mixer)
        return blueprint.bind(whole)(*inputs), slots.slots

    return run(weights, grad_slots, inputs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _call_saving_on_host(
    blueprint: Blueprint, splits: Any, recompute: Recompute, weights: Tensors, grad_slots: Tensors, inputs: Any
) -> Any:
    def run(hidden: Any, shared: Any) -> Any:
        weights, grad_slots, context = shared
        return _gather_and_call(blueprint, splits, recompute, (), weights, grad_slots, (hidden, context))[0]

    hidden, context = inputs
    return saving_on_host(run, hidden, (weights, grad_slots, context))


def _by_name(records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record[name] for record in records if name in record] for name in names}
