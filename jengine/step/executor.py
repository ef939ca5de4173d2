"""Run a schedule on one device. One stage is a pipeline of length 1, whose ticks are its micro-batches."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.batching.batch import Batch
from jengine.batching.statistics import PAIRWISE, Mean, Statistic, fold, map_statistics, neutral
from jengine.losses import LossFn
from jengine.model import Context, Model, Tensors
from jengine.model.activations import Activations, Patches
from jengine.parallel import pipeline
from jengine.parallel.context import ContextSplit
from jengine.parallel.expert import ExpertSplit
from jengine.parallel.pipeline import Pass
from jengine.parallel.schedule import Schedule
from jengine.step.head import Head, LossInputs
from jengine.step.saved import Saved
from jengine.step.stage import Block, Reports, Stage


class LossSums(NamedTuple):
    loss_sum: jax.Array
    weight_sum: jax.Array
    statistics: dict[str, Statistic | Mean]


class Sums(NamedTuple):
    loss: LossSums
    reports: Reports  # With a leading axis of positions.


class Carry(NamedTuple):
    gradients: Tensors
    sums: Sums
    token_outputs: dict[str, Any]  # [capacity, own tokens, ...]
    # What is in flight between ticks. One stage finishes a micro-batch within a tick, and carries none of it.
    flow: Any = None
    d_flow: Any = None
    rings: Any = None  # For each block, a Saved.


@dataclasses.dataclass(frozen=True, eq=False)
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

    def run(self, schedule: Schedule, gradients: Tensors) -> tuple[Tensors, Sums, dict[str, Any]]:
        microbatches, blocks = self.batch.microbatches, self.stage.blocks
        pipelined = schedule.forward.shape[1] > 1

        def tick(number: jax.Array, carry: Carry) -> Carry:
            ahead, behind = (pipeline.own_pass(x, number, microbatches) for x in (schedule.forward, schedule.backward))
            carry = carry._replace(rings=carry.rings or [None] * len(blocks))
            context = self._context(ahead.microbatch)
            for index in range(len(blocks)):
                carry = self._forward(index, ahead, context, carry)
            carry = self._turn(ahead, context, carry)
            if self.backward:
                context = self._context(behind.microbatch) if pipelined else context
                for index in reversed(range(len(blocks))):
                    carry = self._backward(index, behind, context, carry)
            if not pipelined:
                return Carry(*carry[:3])
            d_flow = self.stage.send(carry.d_flow, -1) if self.backward else None
            return carry._replace(flow=self.stage.send(carry.flow, 1), d_flow=d_flow)

        start = self._start(gradients, schedule.depth)
        ticks = pipeline.count_ticks(schedule, microbatches)
        return lax.fori_loop(jnp.zeros_like(ticks), ticks, tick, start if pipelined else Carry(*start[:3]))[:3]

    def _start(self, gradients: Tensors, depth: int) -> Carry:
        def one_microbatch(first: jax.Array) -> tuple[Any, ...]:
            context, flow = self._context(first), None
            reports: Reports = {}
            saved: list[Saved | None] = []
            for block in self.stage.blocks:
                flow, own, kept = self._run_block(block, self._chunk(self.weights, block, 0), flow, context, 0)
                reports |= own
                saved.append(kept)
            return flow, reports, saved, self._score(self._of_head(gradients), flow, context, first)

        def stacked(tree: Any, rows: int) -> Any:
            return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), tree)

        flow, reports, saved, (loss, token_outputs, _, d_flow) = jax.eval_shape(one_microbatch, jnp.int32(0))
        sums = neutral(Sums(loss, stacked(reports, len(self.stage.blocks[0].at))))
        token_outputs = stacked(token_outputs, len(self.batch.tokens.datum))
        return Carry(gradients, sums, token_outputs, *neutral((flow, d_flow)), stacked(saved, depth))

    def _forward(self, index: int, now: Pass, context: Context, carry: Carry) -> Carry:
        block = self.stage.blocks[index]

        def add(reduction: str, total: jax.Array, new: jax.Array) -> jax.Array:
            return total.at[now.position].set(PAIRWISE[reduction](total[now.position], new))

        def run(operand: tuple[Any, Reports, Saved | None]) -> tuple[Any, Reports, Saved | None]:
            flow, totals, ring = operand
            # The embedding, which is the first block, has no input.
            flow, reports, saved = self._run_block(
                block, self._chunk(self.weights, block, now.chunk), flow if index else None, context, now.position
            )
            totals = totals | map_statistics(add, {slot: totals[slot] for slot in reports}, reports)
            return flow, totals, saved if ring is None or now.place is None else ring.write(now.place, saved)

        flow, reports, ring = now.run(block.at, run, (carry.flow, carry.sums.reports, carry.rings[index]))
        rings = [*carry.rings[:index], ring, *carry.rings[index + 1 :]]
        return carry._replace(flow=flow, sums=carry.sums._replace(reports=reports), rings=rings)

    def _turn(self, now: Pass, context: Context, carry: Carry) -> Carry:
        """At the last position, score the micro-batch, whose backward pass then starts within this tick."""

        def run(operand: tuple[Any, ...]) -> tuple[Any, ...]:
            loss, token_outputs, gradients, _ = operand
            added, rows, gradients, d_flow = self._score(gradients, carry.flow, context, now.microbatch)
            token_outputs = jax.tree.map(lambda x, new: x.at[now.microbatch].set(new), token_outputs, rows)
            return fold(loss, added), token_outputs, gradients, d_flow

        operand = carry.sums.loss, carry.token_outputs, self._of_head(carry.gradients), carry.d_flow
        loss, token_outputs, own, d_flow = now.run(self.stage.blocks[0].at[::-1], run, operand)
        sums = carry.sums._replace(loss=loss)
        return carry._replace(gradients=carry.gradients | own, sums=sums, token_outputs=token_outputs, d_flow=d_flow)

    def _backward(self, index: int, now: Pass, context: Context, carry: Carry) -> Carry:
        block, ring = self.stage.blocks[index], carry.rings[index]
        seeds = {
            slot: jax.tree.map(lambda x: jnp.full_like(x[0], self.auxiliary), report.losses)
            for slot, report in carry.sums.reports.items()
            if slot in block.parts
        }

        def run(operand: tuple[Tensors, Activations]) -> tuple[Tensors, Activations]:
            gradients, d_flow = operand
            saved = ring if now.place is None else ring.read(now.place)
            weights, totals = (self._chunk(view, block, now.chunk) for view in (self.weights, gradients))
            totals, d_input = self.stage.backward(weights, totals, saved, d_flow, context, seeds)
            return self._with_chunk(gradients, totals, now.chunk), d_input if index else d_flow

        own = {key: carry.gradients[key] for key in block.keys if key in carry.gradients}
        own, d_flow = now.run(block.at, run, (own, carry.d_flow))
        return carry._replace(gradients=carry.gradients | own, d_flow=d_flow)

    def _context(self, microbatch: jax.Array) -> Context:
        batch, model = self.batch, self.model
        tokens, arrays, spans = jax.tree.map(
            lambda x: x[microbatch, 0], (batch.tokens, batch.patches, batch.patch_spans)
        )
        tokens, patches = self.split.own_tokens(tokens), spans and Patches(arrays, spans, self.split.in_runs)
        experts = ExpertSplit(self.head.layout.mesh.shape["expert"])
        return Context(tokens, model.architecture.positional(tokens), model.dtype, self.split, experts, patches)

    def _of_head(self, gradients: Tensors) -> Tensors:
        return {key: x for key, x in gradients.items() if key in self.head.keys}

    def _by_chunk(self, key: str) -> bool:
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
        batch, settings = self.batch, {"outputs": self.outputs, "backward": self.backward}
        head, split, weights, loss_fn = self.head, self.split, self.weights, self.loss_fn

        @jax.jit
        def score(gradients: Tensors, flow: Activations, context: Context, microbatch: jax.Array) -> tuple[Any, ...]:
            per_token = jax.tree.map(lambda x: split.own(x[microbatch, 0]), batch.token_inputs)
            inputs = LossInputs(per_token, batch.pad_values, batch.replicated_inputs)
            summed, rows = head.score(weights, gradients, flow.hidden, context.tokens, inputs, loss_fn, **settings)
            loss = LossSums(summed.loss_sum, context.tokens.weights.sum(), summed.statistics)
            d_flow = (
                None
                if rows.d_hidden is None
                else Activations(rows.d_hidden, tuple(map(jnp.zeros_like, flow.additions)))
            )
            return loss, rows.outputs, summed.d_weights, d_flow

        return score
