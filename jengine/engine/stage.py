"""The embedding and one stage's run of layers, on one shard's micro-batch."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jengine.kernels import cudnn
from jengine.kernels.matmul import EXPENSIVE
from jengine.model import Blueprint, Context, LayerOutput, Part, Tensors
from jengine.parallel import fsdp
from jengine.parallel.layout import WeightLayout
from jengine.statistics import map_statistics

Recompute = Literal["none", "selective", "full"]


def _all_but_weights(primitive: Any, *_: Any, **__: Any) -> bool:
    # Weights reach a layer through a gather and casts, so a saved cast could be a gathered weight.
    return primitive.name not in (fsdp.GATHER_PRIMITIVE, "convert_element_type")


def _matmuls_and_attention(primitive: Any, *_: Any, **params: Any) -> bool:
    return primitive.name == cudnn.FORWARD_PRIMITIVE or (primitive.name == "name" and params["name"] == EXPENSIVE)


# What each policy keeps for the backward pass, besides the layer's input.
POLICIES: dict[str, Callable[..., bool]] = {
    "none": _all_but_weights,
    "selective": _matmuls_and_attention,
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Stage:
    """`weights` is the local compute view. Gradients flow to `sinks`, its float32 twin, which may be empty."""

    def __init__(self, layout: WeightLayout, embed: Part, recompute: Recompute) -> None:
        self._layout, self._embed, self._recompute = layout, embed, recompute

    def embed(self, weights: Tensors, sinks: Tensors, context: Context) -> jax.Array:
        return self._call(self._embed, weights, sinks, context)

    def layers(self, weights: Tensors, sinks: Tensors, hidden: jax.Array, context: Context) -> LayerOutput:
        outputs: list[LayerOutput] = []
        for slot in self._layout.slots:
            outputs.append(self._call(slot, weights, sinks, hidden, context))
            hidden = outputs[-1].hidden
        losses = {
            name: jnp.stack(terms).sum() for name, terms in _by_name([output.losses for output in outputs]).items()
        }
        statistics = {
            name: map_statistics(lambda _, *values: jnp.stack(values), *of_layers)
            for name, of_layers in _by_name([output.statistics for output in outputs]).items()
        }
        return LayerOutput(hidden, losses, statistics)

    def _call(self, part: Part, weights: Tensors, sinks: Tensors, *inputs: Any) -> Any:
        axes = tuple((path, self._layout.placements[key].axis) for path, key in part.names.items())
        own_weights = {path: weights[key] for path, key in part.names.items()}
        own_sinks = {path: sinks[key] for path, key in part.names.items() if key in sinks}
        return _run_part(part.blueprint, axes, self._recompute, own_weights, own_sinks, inputs)


# The jit traces equal layers once; XLA still inlines and unrolls them.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_part(
    blueprint: Blueprint,
    axes: tuple[tuple[str, int | None], ...],
    recompute: Recompute,
    weights: Tensors,
    sinks: Tensors,
    inputs: tuple[Any, ...],
) -> Any:
    @functools.partial(jax.checkpoint, policy=POLICIES[recompute])
    def run(weights: Tensors, sinks: Tensors, inputs: tuple[Any, ...]) -> Any:
        whole = {
            path: fsdp.gather_trainable(weights[path], sinks[path], axis)
            if path in sinks
            else fsdp.gather(weights[path], axis).astype(jnp.float32)
            for path, axis in axes
        }
        return blueprint.bind(whole)(*inputs)

    return run(weights, sinks, inputs)


def _by_name(records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record[name] for record in records if name in record] for name in names}
