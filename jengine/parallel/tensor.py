"""Tensor parallelism with sequence parallelism (Korthikanti et al., 2022), inside the step's shard_map.

Between blocks, the tensor axis splits the tokens as the context axis does. A block gathers them, runs its own heads or
columns on all of them, and scatters the sum. So every gradient is one shard's part of a sum, as on the other axes.

A layer is bound to its whole weights, and a block asks for its part of them. JAX drops the gathers that nothing reads.
A layer that reads a block's weights in some other way is therefore slower, and never wrong.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jengine.batching.batch import Tokens
from jengine.errors import ConfigError
from jengine.kernels.matmul import EXPENSIVE
from jengine.model import Architecture, Blueprint, Context, Tensors, TensorSpec
from jengine.model.context import TensorShard
from jengine.model.tensors import Axis
from jengine.parallel.context import ContextSplit
from jengine.parallel.mesh import divisors


def tensor_sizes(architecture: Architecture, devices: int) -> list[int]:
    """The sizes that the tensor axis may have."""
    return divisors(math.gcd(devices, *(spec.heads for spec in architecture.sizes.attention)))


def check_tensor(architecture: Architecture, sizes: Mapping[str, int]) -> None:
    shards, devices = sizes.get("tensor", 1), math.prod(sizes.values())
    if shards not in (choices := tensor_sizes(architecture, devices)):
        heads = " and ".join(map(str, sorted({spec.heads for spec in architecture.sizes.attention})))
        raise ConfigError(
            f"mesh.tensor: the model's {heads} attention heads do not divide over {shards} shards; "
            f"on {devices} devices, choose from {choices}"
        )


class Cut(NamedTuple):
    """Which part of a block's tensor a shard uses."""

    axis: int | None  # None for the output's bias, which only the first shard adds.
    held: bool  # Whether a shard holds only its part. Otherwise it takes that from the whole.

    @classmethod
    def of(cls, spec: TensorSpec, divided: Sequence[Axis]) -> "Cut | None":
        """`divided` names the axes that are split. None means that every shard uses the whole."""
        axis = next((number for number, name in enumerate(spec.axes) if name in divided), None)
        # A quantised row's codes and scales lie in one run of words, which cannot be cut.
        return None if axis is None else cls(axis, held=len(spec.shape) > 1 and spec.form is None)


@functools.lru_cache(maxsize=256)
def split_blocks(layer: Blueprint, shards: int) -> dict[str, list[Axis]]:
    """The axes that are split, by each block's prefix. A block is split if the shards divide its first axis."""
    blocks = {}
    for path, block in nnx.iter_graph(layer.unbound()) if shards > 1 else ():
        # A subclass does not inherit the declaration, since it may mix the heads in a way of its own.
        counts = block.tensor_axes if "tensor_axes" in vars(type(block)) else {}
        divided = [name for name, count in counts.items() if count % shards == 0]
        if divided and divided[0] == next(iter(counts)):
            blocks["".join(f"{name}." for name in path)] = divided
    return blocks


def cuts_of(layer: Blueprint, shards: int) -> dict[str, Cut]:
    """By the tensors' paths."""
    cuts = {
        path: cut
        for prefix, divided in split_blocks(layer, shards).items()
        for path, spec in layer.tensors
        if path.startswith(prefix) and (cut := Cut.of(spec, divided)) is not None
    }
    # A linear whose inputs are split gives a part of a sum, which must have the bias once.
    biases = {re.sub(r"weight$", "bias", path) for path, cut in cuts.items() if cut.axis == 1}
    return {path: Cut(None, held=False) for path, _ in layer.tensors if path in biases} | cuts


def gather_cut(part: jax.Array, cut: Cut | None) -> jax.Array:
    """The whole tensor, from what a shard holds of it."""
    return lax.all_gather(part, "tensor", axis=cut.axis or 0, tiled=True) if cut and cut.held else part


def _own_part(whole: jax.Array, cut: Cut) -> jax.Array:
    shard, shards = lax.axis_index("tensor"), lax.axis_size("tensor")
    if cut.axis is None:
        return jnp.where(shard == 0, whole, 0)
    before, after = whole.shape[: cut.axis], whole.shape[cut.axis + 1 :]
    # By a gather and not a slice, so that no recomputation policy keeps the result.
    parts = whole.reshape(*before, shards, -1, *after)
    return jnp.take(parts, shard[None], cut.axis, mode="clip").reshape(*before, -1, *after)


def own_parts(whole: Tensors, held: Tensors, cuts: Mapping[str, Cut]) -> list[tuple[jax.Array, jax.Array]]:
    """Each whole tensor that is cut, with this shard's part of it."""
    return [
        (whole[path], held[path].astype(jnp.float32) if cut.held else _own_part(whole[path], cut))
        for path, cut in cuts.items()
    ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TensorSplit:
    """The TensorMixer of training."""

    tokens: Tokens  # Of all the tensor shards together.
    positional: Any
    # Each array that the layer was given, with what takes its place within a block.
    counterparts: Sequence[tuple[jax.Array, jax.Array]] = ()

    @classmethod
    def for_layer(cls, context: Context, whole: Tensors, held: Tensors, cuts: Mapping[str, Cut]) -> Context:
        """The context of a layer that is bound to the `whole` tensors. `held` are gathered over the other axes."""
        split = context.tensor_mixer
        assert isinstance(split, cls)
        counterparts = [*zip(_per_token(context), _per_token(split), strict=True), *own_parts(whole, held, cuts)]
        return dataclasses.replace(context, tensor_mixer=dataclasses.replace(split, counterparts=counterparts))

    def shard(self, block: Any, context: Context) -> TensorShard:
        """See `Context.tensor_shard`."""
        counterparts = {id(outer): inner for outer, inner in self.counterparts}
        mixer = context.token_mixer
        is_cut = any(id(x) in counterparts for x in jax.tree.leaves(block))
        # A layer may have changed what is positional, whose form only the model knows.
        is_known = all(id(x) in counterparts for x in jax.tree.leaves((context.positional, context.tokens.segments)))
        if not (is_cut and is_known and isinstance(mixer, ContextSplit)):
            return TensorShard(block, context)
        own, positional = jax.tree.map(lambda x: counterparts.get(id(x), x), (block, context.positional))
        tokens = jax.tree.map(
            lambda x: counterparts[id(x)] if id(x) in counterparts else _gather(x),
            _without_layer_inputs(context.tokens),
        )
        inner = Context(tokens, positional, context.dtype, mixer.within_tensor, context.expert_mixer)
        return _Shard(own, inner, mixer.tensor)


def _per_token(source: Context | TensorSplit) -> list[jax.Array]:
    return jax.tree.leaves((_without_layer_inputs(source.tokens), source.positional))


def _without_layer_inputs(tokens: Tokens) -> Tokens:
    return dataclasses.replace(tokens, layer_inputs={})


def _gather(x: jax.Array) -> jax.Array:
    return lax.all_gather(x, "tensor", tiled=True)


class _Shard(TensorShard):
    """What travels is named, where selective recomputation would otherwise keep a larger array and send it again."""

    def gather(self, x: jax.Array) -> jax.Array:
        return _gather(x)

    def exchange(self, x: jax.Array) -> jax.Array:
        return checkpoint_name(lax.all_to_all(x, "tensor", 1, 0, tiled=True), EXPENSIVE)

    def scatter(self, x: jax.Array) -> jax.Array:
        return checkpoint_name(lax.psum_scatter(x, "tensor", tiled=True), EXPENSIVE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RepeatedTokens:
    """The TensorMixer of sampling, where tokens are few. Every shard has them all, and a block ends in one sum."""

    tokens: Tokens
    counterparts: Sequence[tuple[jax.Array, jax.Array]]  # See `own_parts`.

    def shard(self, block: Any, context: Context) -> TensorShard:
        counterparts = {id(whole): own for whole, own in self.counterparts}
        if not any(id(x) in counterparts for x in jax.tree.leaves(block)):
            return TensorShard(block, context)
        own = jax.tree.map(lambda x: counterparts.get(id(x), x), block)
        return _SummedShard(own, dataclasses.replace(context, tensor_mixer=None), lax.axis_size("tensor"))


class _SummedShard(TensorShard):
    def exchange(self, x: jax.Array) -> jax.Array:
        return _own_part(x, Cut(1, held=False))

    def scatter(self, x: jax.Array) -> jax.Array:
        return lax.psum(x, "tensor")
