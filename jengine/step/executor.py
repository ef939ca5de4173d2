"""Run a schedule on one device. One stage is a pipeline of length 1, whose ticks are its micro-batches."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.batching.batch import SHORT_DIVISOR, Batch
from jengine.batching.statistics import PAIRWISE, Mean, Statistic, fold, map_statistics, neutral
from jengine.losses import LossFn
from jengine.model import Context, Model, Tensors
from jengine.model.activations import Activations, Features
from jengine.model.context import Patches
from jengine.parallel import pipeline
from jengine.parallel.context import ContextSplit
from jengine.parallel.expert import ExpertSplit
from jengine.parallel.pipeline import Pass
from jengine.parallel.reduce import on_any_shard
from jengine.parallel.schedule import Schedule
from jengine.parallel.tensor import TensorSplit
from jengine.step.head import Head, LossInputs
from jengine.step.saved import Saved
from jengine.step.stage import Block, Reports, Stage


class LossSums(NamedTuple):
    loss_sum: jax.Array
    weight_sum: jax.Array
    statistics: dict[str, Statistic | Mean]
    lookahead: Tensors  # The sums of those auxiliary losses.


class Sums(NamedTuple):
    loss: LossSums
    reports: Reports  # With a leading axis of virtual stages.


class Carry(NamedTuple):
    """What one tick hands to the next."""

    gradients: Tensors
    sums: Sums
    token_outputs: dict[str, Any]  # [capacity, own tokens, ...]
    # The rest is in flight. One stage finishes a micro-batch within a tick, and carries none of it.
    activations: Any = None
    d_activations: Any = None
    rings: Any = None  # For each block, what its forward pass saved. A pipeline has a ring buffer of them.
    encoder_ring: Any = None
    # In a batch with images: the encoder's result, and after the embedding's backward pass its gradient.
    features: Features | None = None

    def with_nothing_in_flight(self) -> "Carry":
        return Carry(self.gradients, self.sums, self.token_outputs)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Executor:
    """Lives for one trace. `weights` and `batch` are this device's shards."""

    model: Model
    stage: Stage
    head: Head
    split: ContextSplit
    weights: Tensors
    batch: Batch
    loss_fn: LossFn
    outputs: bool
    backward: bool
    auxiliary: bool  # Whether the layers' own losses get a gradient.
    tile: int | None

    def run(self, schedule: Schedule, gradients: Tensors) -> tuple[Tensors, Sums, dict[str, Any]]:
        """`gradients` with the batch's added, the sums of the losses and statistics, and the per-token outputs."""
        pipelined = schedule.forward.shape[1] > 1
        carry = self._first_carry(gradients, schedule.depth)
        carry = carry if pipelined else carry.with_nothing_in_flight()
        ticks, short = pipeline.count_ticks(schedule, self.batch.microbatches), self.batch.short_microbatches
        first_short = ticks if short is None else ticks - short
        carry = self._run_ticks(schedule, jnp.zeros_like(ticks), first_short, carry)
        if short is not None:
            on_short = dataclasses.replace(self, batch=_shortened(self.batch))
            carry = on_short._run_ticks(schedule, first_short, ticks, carry)  # noqa: SLF001
        return carry.gradients, carry.sums, carry.token_outputs

    def _run_ticks(self, schedule: Schedule, first: jax.Array, end: jax.Array, carry: Carry) -> Carry:
        microbatches = self.batch.microbatches
        blocks = range(len(self.stage.blocks))
        pipelined = schedule.forward.shape[1] > 1
        rows = self.batch.tokens.media_rows
        has_images = None if rows is None else on_any_shard((rows >= 0).any(axis=(1, 2)))

        def tick(number: jax.Array, carry: Carry) -> Carry:
            forward_pass = pipeline.own_pass(schedule.forward, number, microbatches)
            backward_pass = pipeline.own_pass(schedule.backward, number, microbatches)
            carry = carry._replace(rings=carry.rings or [None] * len(blocks))
            context = self._context(forward_pass.microbatch)
            if has_images is not None:
                carry = self._encode(forward_pass, has_images, context, carry)
            for index in blocks:
                carry = self._forward(index, forward_pass, context, carry)
            carry = self._loss_and_grad(forward_pass, context, carry)
            if self.backward:
                context = self._context(backward_pass.microbatch) if pipelined else context
                for index in reversed(blocks):
                    carry = self._backward(index, backward_pass, context, carry)
                if has_images is not None:
                    carry = self._encode_backward(backward_pass, has_images, context, carry)
            if not pipelined:
                return carry.with_nothing_in_flight()
            d_activations = self.stage.send(carry.d_activations, -1) if self.backward else None
            activations = self.stage.send(carry.activations, 1)
            return carry._replace(activations=activations, d_activations=d_activations, features=None)

        return lax.fori_loop(first, end, tick, carry)

    def _first_carry(self, gradients: Tensors, ring_size: int) -> Carry:
        """Zeros, in the shapes that a micro-batch gives."""

        def one_microbatch(first: jax.Array) -> tuple[Any, ...]:
            context = self._context(first)
            activations, of_encoder = (None, None) if context.patches is None else self._run_encoder(context)
            reports: Reports = {}
            saved: list[Saved | None] = []
            for block in self.stage.blocks:
                weights = self._chunk(self.weights, block, 0)
                activations, own_reports, own_saved = self._run_block(block, weights, activations, context, 0)
                reports |= own_reports
                saved.append(own_saved)
            loss, token_outputs, _, d_activations = self._score(self._of_head(gradients), activations, context, first)
            return activations, d_activations, reports, (saved, of_encoder), loss, token_outputs

        def stacked(tree: Any, rows: int) -> Any:
            return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), tree)

        activations, d_activations, reports, saved, loss, token_outputs = jax.eval_shape(one_microbatch, jnp.int32(0))
        rings, encoder_ring = stacked(saved, ring_size)
        return Carry(
            gradients,
            sums=neutral(Sums(loss, stacked(reports, len(self.head.layout.counts)))),
            token_outputs=stacked(token_outputs, len(self.batch.tokens.datum)),
            activations=neutral(activations),
            d_activations=neutral(d_activations),
            rings=rings,
            encoder_ring=encoder_ring,
        )

    def _run_encoder(self, context: Context) -> tuple[Features, Saved | None]:
        encoder = self.stage.encoder
        features, _, saved = self._run_block(encoder, self._chunk(self.weights, encoder, 0), None, context, 0)
        return features, saved

    def _encode(self, now: Pass, has_images: jax.Array, context: Context, carry: Carry) -> Carry:
        """A micro-batch without images gets zeros, which none of its tokens reads."""

        def run(ring: Any) -> tuple[Features, Saved | None]:
            features, saved = self._run_encoder(context)
            return features, saved if ring is None else ring.write(now.ring_index, saved)

        def skip(ring: Saved | None) -> tuple[Features, Saved | None]:
            features, saved = jax.eval_shape(self._run_encoder, context)
            return neutral(features), ring or jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), saved)

        features, ring = self._if_images(now, has_images, run, skip, carry.encoder_ring)
        return carry._replace(features=features, encoder_ring=ring)

    def _encode_backward(self, now: Pass, has_images: jax.Array, context: Context, carry: Carry) -> Carry:
        encoder, ring = self.stage.encoder, carry.encoder_ring

        def run(gradients: Tensors) -> Tensors:
            saved = ring if now.ring_index is None else ring.read(now.ring_index)
            weights, of_chunk = (self._chunk(view, encoder, 0) for view in (self.weights, gradients))
            of_chunk, _ = self.stage.backward(weights, of_chunk, saved, carry.features, context, {})
            return self._with_chunk(gradients, of_chunk, 0)

        gradients = {key: carry.gradients[key] for key in encoder.keys if key in carry.gradients}
        if gradients:
            gradients = self._if_images(now, has_images, run, lambda unchanged: unchanged, gradients)
        return carry._replace(gradients=carry.gradients | gradients)

    def _if_images(self, now: Pass, has_images: jax.Array, run: Any, skip: Any, operand: Any) -> Any:
        if self.stage.offload:  # Both branches would have to give host arrays. There is then no pipeline.
            return run(operand)
        return lax.cond(has_images[now.microbatch] & now.is_on(self.stage.encoder.runs_on), run, skip, operand)

    def _forward(self, index: int, now: Pass, context: Context, carry: Carry) -> Carry:
        block = self.stage.blocks[index]

        def add(reduction: str, total: jax.Array, new: jax.Array) -> jax.Array:
            return total.at[now.virtual_stage].set(PAIRWISE[reduction](total[now.virtual_stage], new))

        def run(operand: tuple[Any, Reports, Saved | None]) -> tuple[Any, Reports, Saved | None]:
            activations, totals, ring = operand
            weights = self._chunk(self.weights, block, now.chunk)
            block_input = activations if index else carry.features  # The first block is the embedding.
            activations, reports, saved = self._run_block(block, weights, block_input, context, now.virtual_stage)
            totals = totals | map_statistics(add, {slot: totals[slot] for slot in reports}, reports)
            if ring is not None and now.ring_index is not None:
                saved = ring.write(now.ring_index, saved)
            return activations, totals, saved

        operand = carry.activations, carry.sums.reports, carry.rings[index]
        activations, reports, ring = now.run_if(block.runs_on, run, operand)
        rings = [*carry.rings[:index], ring, *carry.rings[index + 1 :]]
        return carry._replace(activations=activations, sums=carry.sums._replace(reports=reports), rings=rings)

    def _loss_and_grad(self, now: Pass, context: Context, carry: Carry) -> Carry:
        """On the last virtual stage, compute the loss and its gradient for the hidden states and the head."""

        def run(operand: tuple[Any, ...]) -> tuple[Any, ...]:
            loss, token_outputs, gradients, _ = operand
            added, rows, gradients, d_activations = self._score(gradients, carry.activations, context, now.microbatch)
            token_outputs = jax.tree.map(lambda x, new: x.at[now.microbatch, : len(new)].set(new), token_outputs, rows)
            return fold(loss, added), token_outputs, gradients, d_activations

        virtual_stages = len(self.head.layout.counts)
        only_last = [number == virtual_stages - 1 for number in range(virtual_stages)]
        operand = carry.sums.loss, carry.token_outputs, self._of_head(carry.gradients), carry.d_activations
        loss, token_outputs, gradients, d_activations = now.run_if(only_last, run, operand)
        return carry._replace(
            gradients=carry.gradients | gradients,
            sums=carry.sums._replace(loss=loss),
            token_outputs=token_outputs,
            d_activations=d_activations,
        )

    def _backward(self, index: int, now: Pass, context: Context, carry: Carry) -> Carry:
        block = self.stage.blocks[index]
        ring = carry.rings[index]
        # A layer's auxiliary loss joins the total with a factor of 1, or of 0 if it is to get no gradient.
        d_losses = {
            slot: jax.tree.map(lambda x: jnp.full_like(x[0], self.auxiliary), report.losses)
            for slot, report in carry.sums.reports.items()
            if slot in block.parts
        }

        def run(operand: tuple[Tensors, Any]) -> tuple[Tensors, Any]:
            gradients, passed_on = operand
            saved = ring if now.ring_index is None else ring.read(now.ring_index)
            weights = self._chunk(self.weights, block, now.chunk)
            of_chunk = self._chunk(gradients, block, now.chunk)
            # Layers turn `d_activations` into their input's gradient.
            # The embedding turns it into the gradient of the images' features, or into None.
            d_output = passed_on if index else carry.d_activations
            of_chunk, d_input = self.stage.backward(weights, of_chunk, saved, d_output, context, d_losses)
            return self._with_chunk(gradients, of_chunk, now.chunk), jax.tree.map(_in_type_of, d_input, passed_on)

        gradients = {key: carry.gradients[key] for key in block.keys if key in carry.gradients}
        replaced = "d_activations" if index else "features"
        gradients, d_input = now.run_if(block.runs_on, run, (gradients, getattr(carry, replaced)))
        return carry._replace(gradients=carry.gradients | gradients, **{replaced: d_input})

    def _context(self, microbatch: jax.Array) -> Context:
        batch = self.batch
        tokens, arrays, spans = jax.tree.map(
            lambda x: x[microbatch, 0], (batch.tokens, batch.patches, batch.patch_spans)
        )
        tensor = None
        if self.split.tensor > 1:
            gathered = self.split.within_tensor.own_tokens(tokens)
            tensor = TensorSplit(gathered, self.model.architecture.positional(gathered))
        tokens = self.split.own_tokens(tokens)
        patches = None if spans is None else Patches(arrays, spans, self.split.in_runs)
        experts = ExpertSplit.over(self.head.layout.mesh)
        positional = self.model.architecture.positional(tokens)
        mixers = self.split, experts
        return Context(tokens, positional, self.model.dtype, *mixers, patches, tile=self.tile, tensor_mixer=tensor)

    def _of_head(self, gradients: Tensors) -> Tensors:
        return {key: x for key, x in gradients.items() if key in self.head.keys}

    def _by_chunk(self, key: str) -> bool:
        """Whether the tensor has a row for each of this stage's virtual stages."""
        return self.head.layout.chunks > 1 and self.head.layout.placements[key].staged

    def _chunk(self, view: Tensors, block: Block, chunk: Any) -> Tensors:
        return {key: view[key][chunk] if self._by_chunk(key) else view[key] for key in block.keys if key in view}

    def _with_chunk(self, view: Tensors, values: Tensors, chunk: Any) -> Tensors:
        return {
            key: lax.dynamic_update_index_in_dim(view[key], x, chunk, 0) if self._by_chunk(key) else x
            for key, x in values.items()
        }

    # These two are jitted so that learning their shapes and running them share one trace.
    @functools.cached_property
    def _run_block(self) -> Any:
        return jax.jit(functools.partial(self.stage.forward, save=self.backward), static_argnums=0)

    @functools.cached_property
    def _score(self) -> Any:
        # It closes over no `self`, which would make a cycle that keeps the trace alive.
        batch, head, split, weights = self.batch, self.head, self.split, self.weights
        settings: Any = {"loss_fn": self.loss_fn, "outputs": self.outputs, "backward": self.backward}
        lookahead, trains_ahead = self.model.architecture.traits.lookahead, self.backward and self.auxiliary

        def score_ahead(gradients: Tensors, activations: Activations, context: Context, inputs: LossInputs) -> Any:
            """The sums of the `lookahead` losses, `gradients` with theirs added, and the carried values' gradients."""
            sums, d_carried = {}, {}
            for name, coef in lookahead.items():
                added_to = gradients if trains_ahead else {}
                summed, rows = head.score_ahead(
                    weights, added_to, activations.carried[name], context, inputs, coef, backward=trains_ahead
                )
                sums[name] = summed.loss_sum
                if trains_ahead:
                    gradients, d_carried[name] = summed.d_weights, rows.d_hidden
            return sums, gradients, d_carried

        @jax.jit
        def score(gradients: Tensors, activations: Activations, context: Context, microbatch: jax.Array) -> Any:
            per_token = jax.tree.map(lambda x: split.own(x[microbatch, 0]), batch.token_inputs)
            inputs = LossInputs(per_token, batch.pad_values, batch.replicated_inputs)
            summed, rows = head.score(weights, gradients, activations.hidden, context.tokens, inputs, **settings)
            weight_sum = context.tokens.weights.sum()
            ahead, gradients, d_carried = score_ahead(summed.d_weights, activations, context, inputs)
            loss = LossSums(summed.loss_sum, weight_sum, summed.statistics, ahead)
            d_activations = None
            if rows.d_hidden is not None:
                zeros = jax.tree.map(jnp.zeros_like, activations)
                d_activations = zeros._replace(hidden=rows.d_hidden, carried=zeros.carried | d_carried)
            return loss, rows.outputs, gradients, d_activations

        return score


def _shortened(batch: Batch) -> Batch:
    """The part of each row that a short micro-batch fills. Such a batch has a slot for each token's segment."""
    count = batch.tokens.datum.shape[2] // SHORT_DIVISOR
    tokens, inputs = jax.tree.map(lambda x: x[:, :, :count], (batch.tokens, batch.token_inputs))
    tokens = dataclasses.replace(tokens, segments=batch.tokens.segments[..., :count])
    return dataclasses.replace(batch, tokens=tokens, token_inputs=inputs)


def _in_type_of(gradient: Any, like: jax.Array) -> jax.Array:
    """JAX gives an integer a gradient of type float0, which cannot travel between stages."""
    return jnp.zeros_like(like) if gradient.dtype == jax.dtypes.float0 else gradient
