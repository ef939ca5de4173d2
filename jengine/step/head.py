"""The head and the loss, a chunk of tokens at a time.

A chunk's gradient is taken while its logits exist, so they are never kept or made twice.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.batching.batch import Tokens
from jengine.batching.statistics import Mean, Statistic, fold, neutral
from jengine.errors import DatumError
from jengine.losses import LossFn, ModelOutput
from jengine.model import Context, Part, Tensors
from jengine.parallel import fsdp
from jengine.parallel.layout import WeightLayout
from jengine.step.loss_call import ChunkOutputs, call_loss

# The per-token input that a loss across Datums sends back. It alone then tells which tokens have a gradient.
COTANGENTS = "jengine.cotangents"


class LossInputs(NamedTuple):
    per_token: Tensors
    pad_values: Tensors
    replicated: Tensors

    def weights(self, tokens: Tokens) -> jax.Array:
        if COTANGENTS not in self.per_token:
            return tokens.weights
        return (self.per_token[COTANGENTS] != 0).reshape(len(tokens.weights), -1).any(axis=1).astype(jnp.float32)

    def take(self, index: jax.Array) -> Tensors:
        """The inputs of some tokens. An index out of range is padding, which belongs to the first token's Datum."""

        def rows(name: str, x: jax.Array) -> jax.Array:
            real = jnp.expand_dims(index < len(x), range(1, x.ndim))
            taken = x.at[index].get(mode="clip")
            return jnp.where(real, taken, self.pad_values.get(name, taken[:1]))

        return {name: rows(name, x) for name, x in self.per_token.items()} | self.replicated


class Summed(NamedTuple):
    loss_sum: jax.Array
    statistics: dict[str, Statistic | Mean]
    d_weights: Tensors


class PerToken(NamedTuple):
    outputs: dict[str, Any]
    d_hidden: jax.Array | None


Scores = tuple[Summed, PerToken]


@dataclasses.dataclass(frozen=True)
class Head:
    layout: WeightLayout
    part: Part
    own: Mapping[str, Part]  # The user's heads.
    chunks: tuple[int, ...]  # Sizes in tokens, largest first. The smaller ones take what the larger leave over.
    normalises: bool = True  # False for hidden states that go straight to the logits.

    @property
    def keys(self) -> list[str]:
        return [key for part in (self.part, *self.own.values()) for key in part.names.values()]

    def score(
        self,
        weights: Tensors,
        gradients: Tensors,
        hidden: jax.Array,
        tokens: Tokens,
        inputs: LossInputs,
        loss_fn: LossFn,
        *,
        outputs: bool,
        backward: bool,
    ) -> Scores:
        """Score the real tokens, or without `outputs` only the weighted ones. Add to the local `gradients`."""
        placements = {name: self.layout.placements[name] for name in self.keys}
        whole = {name: fsdp.gather(weights[name], at.split) for name, at in placements.items()}
        trainable = [name for name, at in placements.items() if at.spec.trainable]
        count = len(hidden)
        token_weights = inputs.weights(tokens)
        sizes = sorted({min(size, count) for size in self.chunks}, reverse=True)
        wanted = tokens.datum >= 0 if outputs else token_weights > 0
        # Wanted tokens come first. The filler lies out of range: it reads as padding and is never written.
        order = jnp.nonzero(wanted, size=count + sizes[0], fill_value=count)[0]

        @jax.jit
        def score_chunk(index: jax.Array) -> Scores:
            chunk = inputs.take(index) | {"weights": token_weights.at[index].get(mode="fill", fill_value=0)}
            # Cast inside the loop, where XLA cancels it. Outside, it would make a float32 copy of the head.
            wide = {name: x.astype(jnp.float32) for name, x in whole.items()}

            def loss(rows: jax.Array, trained: Tensors) -> tuple[jax.Array, ChunkOutputs]:
                return call_loss(loss_fn, self._output(wide | trained, rows, chunk), chunk)

            primals = hidden.at[index].get(mode="clip"), {name: wide[name] for name in trainable}
            if backward:
                (total, extras), (d_hidden, d_weights) = jax.value_and_grad(loss, argnums=(0, 1), has_aux=True)(
                    *primals
                )
            else:
                (total, extras), (d_hidden, d_weights) = loss(*primals), (None, {})
            return Summed(total, extras.per_call, d_weights), PerToken(extras.per_token if outputs else {}, d_hidden)

        def add_chunk(start: jax.Array, size: int, number: jax.Array, total: Scores) -> Scores:
            index = lax.dynamic_slice_in_dim(order, start + number * size, size)
            summed, per_token = score_chunk(index)
            written = jax.tree.map(lambda x, rows: x.at[index].set(rows, mode="drop"), total[1], per_token)
            return fold(total[0], summed), written

        summed, per_token = jax.eval_shape(score_chunk, order[: sizes[0]])
        empty = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), per_token)
        # A gradient that is not sharded is added to in place.
        in_place = {name: x for name, x in gradients.items() if placements[name].split is None}
        summed = neutral(summed)
        total = summed._replace(d_weights=summed.d_weights | in_place), empty
        start = jnp.int32(0)
        # Shards run different numbers of chunks, so the loops must hold no collective.
        for size in sizes:
            left = -(-(wanted.sum() - start) // sizes[-1]) * sizes[-1]  # Rounded up to the smallest chunk.
            runs = jnp.maximum(left // size, 0)
            total = lax.fori_loop(0, runs, functools.partial(add_chunk, start, size), total)
            start += runs * size
        summed, per_token = total
        added = {
            name: x if name in in_place else gradients[name] + fsdp.scatter(x, placements[name].split)
            for name, x in summed.d_weights.items()
        }
        return summed._replace(d_weights=added), per_token

    def score_ahead(
        self,
        weights: Tensors,
        gradients: Tensors,
        hidden: jax.Array,
        context: Context,
        inputs: LossInputs,
        coef: float,
        *,
        backward: bool,
    ) -> Scores:
        """One of an architecture's `lookahead` losses. Each token takes the next one's target and weight."""
        targets = inputs.per_token.get("target_tokens")
        if targets is None or targets.ndim != 1:
            raise DatumError(
                "multi-token prediction needs 'target_tokens' in loss_fn_inputs, with one id a token; "
                "for other Datums, load the model without it"
            )
        tokens = dataclasses.replace(context.tokens, weights=context.following(context.tokens.weights))
        ahead = LossInputs({"target_tokens": context.following(targets)}, {}, {})

        def loss(output: ModelOutput, _: Any) -> jax.Array:
            return -coef * output.logprobs

        head = dataclasses.replace(self, normalises=False)
        return head.score(weights, gradients, hidden, tokens, ahead, loss, outputs=False, backward=backward)

    def _output(self, weights: Tensors, rows: jax.Array, inputs: Tensors) -> ModelOutput:
        head = self.part.bind(weights)
        hidden = head(rows) if self.normalises else rows

        def guard(x: jax.Array) -> jax.Array:
            # A loss may be NaN or infinite on a token of weight 0, and 0 times that would poison the gradient.
            return jnp.where(jnp.expand_dims(inputs["weights"] > 0, range(1, x.ndim)), x, lax.stop_gradient(x))

        logits = guard(head.logits(hidden).astype(jnp.float32))
        own = {name: guard(part.bind(weights)(hidden.astype(jnp.float32))) for name, part in self.own.items()}
        return ModelOutput(guard(hidden), logits, inputs.get("target_tokens"), own)
