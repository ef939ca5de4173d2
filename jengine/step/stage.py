"""The encoder, the embedding and one stage's run of layers, on one shard's micro-batch."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jengine.batching.statistics import Statistic, map_statistics
from jengine.kernels import cudnn
from jengine.kernels.matmul import EXPENSIVE
from jengine.model import Architecture, Blueprint, Context, Part, Tensors
from jengine.model.activations import Activations
from jengine.parallel import fsdp, pipeline
from jengine.parallel.layout import Split, WeightLayout
from jengine.parallel.mesh import weight_shards
from jengine.step.saved import Saved

Recompute = Literal["none", "selective", "full"]
EMBEDDING = -1
_MOVES = ("convert_element_type", "broadcast_in_dim", "reshape", "transpose", "gather", "pad")


def _all_but_weights(primitive: Any, *_: Any, **__: Any) -> bool:
    # Weights, and other shards' keys, reach a layer through a gather and then casts and moves, which are cheap to redo.
    return primitive.name not in (fsdp.GATHER_PRIMITIVE, *_MOVES)


def _matmuls_and_attention(primitive: Any, *_: Any, **params: Any) -> bool:
    return primitive.name == cudnn.FORWARD_PRIMITIVE or (primitive.name == "name" and params["name"] == EXPENSIVE)


# What each policy keeps for the backward pass, besides the layer's input.
POLICIES: dict[str, Callable[..., bool]] = {
    "none": _all_but_weights,
    "selective": _matmuls_and_attention,
    "full": jax.checkpoint_policies.nothing_saveable,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """The encoder and embedding, or neighbouring slots that the same positions fill. A position runs all or none."""

    parts: dict[int, Part]  # By slot. The embedding is EMBEDDING, and the encoder's parts count up to it.
    at: tuple[bool, ...]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for part in self.parts.values() for key in part.names.values()))


class Report(NamedTuple):
    """What a layer gives besides its hidden states."""

    losses: Tensors
    statistics: dict[str, Statistic]


Reports = dict[int, Report]  # By slot.


class Stage:
    """`weights` are a block's local tensors of one chunk. Gradients are float32 shards of the same shapes."""

    def __init__(self, layout: WeightLayout, architecture: Architecture, recompute: Recompute) -> None:
        self._layout, self._recompute = layout, recompute
        self._paced = weight_shards(layout.mesh) > 1
        first = dict(enumerate([*architecture.encoder, architecture.embed], EMBEDDING - len(architecture.encoder)))
        self.blocks = [Block(first, tuple(position == 0 for position in range(len(layout.counts))))]
        for at, run in itertools.groupby(enumerate(layout.slots), key=lambda item: item[1].filled):
            self.blocks.append(Block({number: slot.part for number, slot in run}, at))

    def forward(
        self,
        block: Block,
        weights: Tensors,
        flow: Activations | None,
        context: Context,
        position: Any = 0,
        *,
        save: bool,
    ) -> tuple[Activations, Reports, Saved | None]:
        parts = {slot: part for slot, part in block.parts.items() if slot >= EMBEDDING or context.patches is not None}

        def run(sinks: Tensors, flow: Any) -> tuple[Any, Reports]:
            reports, own = {}, weights
            for (slot, part), later in itertools.zip_longest(parts.items(), list(parts.values())[1:]):
                if later is not None and self._paced:
                    flow, own, sinks = self._pace(later, flow, own, sinks)
                call = functools.partial(self._call, part, own, sinks)
                if slot < EMBEDDING:
                    flow = call(flow, context.patches)
                elif slot == EMBEDDING:
                    flow = context.join(flow, call(context))
                else:
                    output = call(flow.hidden, self._in_layer(context, slot, position))
                    flow = self._after_layer(flow._replace(hidden=output.hidden), slot, position)
                    reports[slot] = Report(output.losses, output.statistics)
            return (flow, {slot: report.losses for slot, report in reports.items()}, sinks), reports

        if not save:
            (result, *_), reports = run({}, flow)
            return result, reports, None
        sinks = self._sinks(weights)
        (result, *_), pull_back, reports = jax.vjp(run, sinks, flow, has_aux=True)
        return result, reports, Saved.of(pull_back, (weights, sinks, context))

    def backward(
        self, weights: Tensors, totals: Tensors, saved: Saved, d_flow: Activations, context: Context, seeds: Any
    ) -> tuple[Tensors, Any]:
        """`totals` plus the gradients of a block's weights, and its input's. `seeds` weigh each slot's own losses.

        The totals enter as the sinks' own gradient, so that pacing also holds each addition to its layer.
        An observed tensor's total is a maximum instead.
        """
        sinks = self._sinks(weights)
        summed = {key: x for key, x in totals.items() if not self._layout.placements[key].spec.observed}
        found, d_input = saved.pull_back((weights, sinks, context))((d_flow, seeds, sinks | summed))
        return {key: found[key] if key in summed else jnp.maximum(x, found[key]) for key, x in totals.items()}, d_input

    def send(self, flow: Activations, step: int) -> Activations:
        """A Activations or its gradient, to a neighbouring stage. Additions that the first position uses up do not travel."""
        used = self._layout.counts[0]
        hidden, later = pipeline.send((flow.hidden, flow.additions[used:]), step)
        return Activations(hidden, (*map(jnp.zeros_like, flow.additions[:used]), *later))

    def by_layer(self, reports: Reports) -> Report:
        """From reports with a leading axis of positions: the losses' sums, and statistics in the layers' order."""
        slots = self._layout.slots
        places = sorted(
            (layer, n, at) for n in reports for at, layer in enumerate(slots[n].layers) if layer is not None
        )
        layers = [jax.tree.map(operator.itemgetter(position), reports[slot]) for _, slot, position in places]
        losses = {name: jnp.stack(terms).sum() for name, terms in _by_name([x.losses for x in layers]).items()}
        statistics = {
            name: map_statistics(lambda _, *values: jnp.stack(values), *of_layers)
            for name, of_layers in _by_name([x.statistics for x in layers]).items()
        }
        return Report(losses, statistics)

    def _in_layer(self, context: Context, slot: int, position: Any) -> Context:
        """Without the patches, and with only this layer's part of the layer inputs."""
        context = dataclasses.replace(context, patches=None)
        if not context.tokens.layer_inputs:
            return context
        layer = jnp.array([number or 0 for number in self._layout.slots[slot].layers])[position]
        own = {name: x[:, layer] for name, x in context.tokens.layer_inputs.items()}
        return dataclasses.replace(context, tokens=dataclasses.replace(context.tokens, layer_inputs=own))

    def _after_layer(self, flow: Activations, slot: int, position: Any) -> Activations:
        for at, layer in enumerate(self._layout.slots[slot].layers):
            if layer is not None and layer < len(flow.additions):
                flow = flow._replace(hidden=flow.hidden + (position == at) * flow.additions[layer])
        return flow

    def _pace(self, later: Part, hidden: Any, weights: Tensors, sinks: Tensors) -> tuple[Any, Tensors, Tensors]:
        """Let a layer's weights and gradients travel while the layer before it runs, and no longer."""
        keys = later.names.values()
        # A pipeline would take weights that were held back for activations, and save them. Its blocks are short.
        held = {key: weights[key] for key in keys if self._layout.stages == 1}
        hidden, held, paced = fsdp.in_step(hidden, held, {key: sinks[key] for key in keys if key in sinks})
        return hidden, weights | held, sinks | paced

    def _sinks(self, weights: Tensors) -> Tensors:
        """What gradients flow to. They are zeros, which the forward pass never reads."""
        specs = {key: self._layout.placements[key].spec for key in weights}
        return {
            key: jnp.zeros(weights[key].shape, jnp.float32) for key, x in specs.items() if x.trainable or x.observed
        }

    def _call(self, part: Part, weights: Tensors, sinks: Tensors, *inputs: Any) -> Any:
        splits = tuple((path, self._layout.placements[key].split) for path, key in part.names.items())
        own_weights = {path: weights[key] for path, key in part.names.items()}
        own_sinks = {path: sinks[key] for path, key in part.names.items() if key in sinks}
        return _run_part(part.blueprint, splits, self._recompute, own_weights, own_sinks, inputs)


# The jit traces equal layers once; XLA still inlines and unrolls them.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_part(
    blueprint: Blueprint,
    splits: tuple[tuple[str, Split | None], ...],
    recompute: Recompute,
    weights: Tensors,
    sinks: Tensors,
    inputs: tuple[Any, ...],
) -> Any:
    @functools.partial(jax.checkpoint, policy=POLICIES[recompute])
    def run(weights: Tensors, sinks: Tensors, inputs: tuple[Any, ...]) -> Any:
        whole = {
            path: fsdp.gather_trainable(weights[path], sinks[path], split)
            if path in sinks
            else fsdp.gather(weights[path], split).astype(jnp.float32)
            for path, split in splits
        }
        return blueprint.bind(whole)(*inputs)

    return run(weights, sinks, inputs)


def _by_name(records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record[name] for record in records if name in record] for name in names}
