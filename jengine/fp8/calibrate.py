"""The scales of the first step.

The first real batch would make them depend on how it is split, and no constant suits every model: a pretrained layer's
inputs reach thousands where a random one's stay below 1. So each layer runs once, unrounded, on fixed tokens.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jengine.batching.batch import Tokens
from jengine.fp8.layer import HISTORY_STEPS, Scaling
from jengine.fp8.scales import Names, scales_for
from jengine.kernels.attention import BLOCKWISE_CPU
from jengine.kernels.experts import Experts
from jengine.kernels.fp8 import largest
from jengine.kernels.matmul import linear
from jengine.model import Architecture, Blueprint, Context, Part, Tensors
from jengine.model.activations import Activations, run_embedding, run_layer
from jengine.model.linear import attach
from jengine.parallel.context import ContextSplit
from jengine.parallel.expert import ExpertSplit
from jengine.step.platform import compiler_options

_DATUMS, _LENGTH = 16, 16
# More headroom than later steps have: real text gives larger inputs than these tokens.
_UNSEEN = 2
# A gradient is that of a sum over tokens, so its size does not follow the batch's. e5m2 spans 2^32 around this guess.
_FIRST_GRADIENT = 16.0
Read = Callable[[str], jax.Array]


def first_state(
    plain: Architecture, layers: Mapping[int, Names], start_token: Any, mesh: Mesh, dtype: jnp.dtype, read: Read
) -> dict[str, np.ndarray]:
    """`plain` is the architecture without FP8, `layers` are by number, and `start_token` is the config's."""
    delayed = any(names.history for names in layers.values())
    tokens = _tokens(plain.sizes.vocab_size, start_token)
    state = dict(plain.upkeep.derive(mesh, dtype, read))

    def read_any(name: str) -> Any:
        return state[name] if name in state else read(name)

    inputs = _input_maxima(plain, layers, tokens, mesh, dtype, read_any) if delayed else {}
    for number, names in layers.items():
        weights = np.array([jax.jit(largest)(read(name)) for name in names.weights.values()])
        columns = np.broadcast_arrays(_UNSEEN * inputs.get(number, 1.0), weights, _FIRST_GRADIENT)
        state[names.scales] = np.asarray(jax.jit(scales_for)(np.stack(columns, axis=1, dtype=np.float32)))
        if names.history is not None:
            state[names.history] = np.zeros((len(weights), 3, HISTORY_STEPS), np.float32)
    return state


def _tokens(vocab_size: int, start_token: Any) -> Tokens:
    """Many short Datums, because the largest inputs come at a Datum's first token, and depend on which it is."""
    datum, positions = np.divmod(np.arange(_DATUMS * _LENGTH, dtype=np.int32), _LENGTH)
    ids = np.random.RandomState(0).randint(vocab_size, size=len(datum), dtype=np.int32)
    if isinstance(start_token, int) and 0 <= start_token < vocab_size:
        ids[0] = start_token
    arrays: Any = ids, positions, datum, np.ones(len(ids), np.float32), np.full((1, _DATUMS), _LENGTH, np.int32)
    return Tokens(*arrays)


def _input_maxima(
    plain: Architecture, layers: Mapping[int, Names], tokens: Tokens, mesh: Mesh, dtype: jnp.dtype, read: Read
) -> dict[int, np.ndarray]:
    def run(part: Part, paths: tuple[str, ...], activations: Activations | None) -> Any:
        weights = {path: read(name) for path, name in part.names.items()}
        return compiled(part.blueprint, paths, plain.positional, mesh, dtype, weights, tokens, activations)

    # A layer at a time, so that equal layers compile once, and a device gathers only one.
    compiled = jax.jit(_run_part, static_argnums=range(5), compiler_options=compiler_options(mesh))
    activations, _ = run(plain.embed, (), None)
    maxima = {}
    for number, layer in enumerate(plain.layers):
        paths = tuple(layers[number].weights) if number in layers else ()
        activations, seen = jax.block_until_ready(run(layer, paths, activations))
        maxima[number] = np.array(seen)
    return maxima


def _run_part(
    blueprint: Blueprint,
    paths: tuple[str, ...],
    positional: Callable[[Tokens], Any],
    mesh: Mesh,
    dtype: jnp.dtype,
    weights: Tensors,
    tokens: Tokens,
    activations: Activations | None,
) -> Any:
    """Every device does the same work, but for its own experts."""

    def on_device(weights: Tensors, tokens: Tokens, activations: Activations | None) -> Any:
        weights = {path: x.astype(jnp.float32) for path, x in weights.items()}
        observers = {path: _Observer(weights[path]) for path in paths}
        experts = _ObservedExperts(ExpertSplit.over(mesh), list(observers.values()))
        context = Context(tokens, positional(tokens), dtype, ContextSplit(BLOCKWISE_CPU, 1, "all_to_all"), experts)
        module = blueprint.bind(weights)
        if activations is None:
            return run_embedding(module, None, context), []
        attach(module, "scaling", {**observers})
        # The layer's number only picks layer inputs and image features, which these tokens lack.
        return run_layer(module, activations, context, 0)[0], [observer.maximum for observer in observers.values()]

    specs = {path: P("expert") if spec.by_expert else P() for path, spec in blueprint.tensors}
    held = {path: weights[path].astype(spec.held_type(dtype)) for path, spec in blueprint.tensors}
    run = jax.shard_map(on_device, mesh=mesh, in_specs=(specs, P(), P()), out_specs=P(), check_vma=False)
    return run(held, tokens, activations)


@dataclasses.dataclass
class _Observer(Scaling):
    """A Scaling that rounds nothing."""

    weight: jax.Array
    maximum: Any = 1.0

    def round(self, x: jax.Array) -> jax.Array:
        return largest(x)

    def linear(self, rounded: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
        self.maximum = rounded
        return linear(x, weight)


@dataclasses.dataclass(frozen=True, eq=False)
class _ObservedExperts:
    """An ExpertMixer that gives the observers of the experts' weights their maxima."""

    split: ExpertSplit
    observers: list[_Observer]

    def apply(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, experts: Experts) -> jax.Array:
        for observer in self.observers:
            if observer.weight is experts.gate_up:
                observer.maximum = largest(x)
            elif observer.weight is experts.down:
                observer.maximum = self.split.largest_hidden(x, chosen, weights, experts)
        return self.split.apply(x, chosen, weights, experts)

    def look_up(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        return self.split.look_up(table, ids)
