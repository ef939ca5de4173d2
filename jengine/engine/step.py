"""One call: a loop over micro-batches inside one shard_map over the whole mesh."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jengine.batching.batch import Batch, Tokens
from jengine.engine.head import Head, LossInputs
from jengine.engine.stage import Stage
from jengine.engine.state import Totals
from jengine.kernels.attention import Attention
from jengine.losses import LossFn
from jengine.model import Context, Model, Tensors
from jengine.parallel import fsdp
from jengine.parallel.layout import WeightLayout
from jengine.parallel.mesh import BATCH_AXES
from jengine.parallel.reduce import fold_over_shards
from jengine.statistics import Statistic, fold, neutral

_BY_SHARD = P(None, BATCH_AXES)
BATCH_PARTITIONS = Batch(_BY_SHARD, _BY_SHARD, P(), P(), P(), P())  # type: ignore[arg-type]


class Sums(NamedTuple):
    loss_sum: jax.Array
    weight_sum: jax.Array
    auxiliary_sums: Tensors
    model_statistics: dict[str, Statistic]
    loss_statistics: dict[str, Statistic]


class Call(NamedTuple):
    gradients: Tensors
    totals: Totals
    loss_statistics: dict[str, Statistic]
    token_outputs: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Step:
    model: Model
    layout: WeightLayout
    attention: Attention
    stage: Stage
    head: Head

    def __call__(self, weights: Tensors, gradients: Tensors, batch: Batch, loss_fn: LossFn, *, outputs: bool) -> Call:
        """Run a batch and add its gradient to `gradients`. With no gradients to add to, run only the forward pass."""
        partitions = self.layout.partitions()
        of_gradients = {key: partitions[key] for key in gradients}
        # Autodiff sees only the local loss and every sum over the mesh is written out, so the check has no work to do.
        gradients, sums, token_outputs = jax.shard_map(
            functools.partial(self._on_device, outputs=outputs),
            mesh=self.layout.mesh,
            in_specs=(partitions, of_gradients, BATCH_PARTITIONS, P()),
            out_specs=(of_gradients, P(), _BY_SHARD),
            check_vma=False,
        )(weights, gradients, batch, loss_fn)
        data = self.model.pre_batch_info(batch)
        totals = Totals(sums.loss_sum, sums.weight_sum, sums.auxiliary_sums, sums.model_statistics, data)
        return Call(gradients, totals, sums.loss_statistics, token_outputs)

    def abstract_totals(self, batch: Batch) -> Totals:
        """The shapes of a call's totals. They are the same for every batch and loss."""

        def totals(masters: Tensors, batch: Batch) -> Totals:
            any_loss = jax.tree_util.Partial(lambda _, inputs: inputs["weights"])
            return self(self.layout.compute_copy(masters), {}, batch, any_loss, outputs=False).totals

        return jax.eval_shape(totals, self.layout.abstract_masters(), batch)

    def _on_device(
        self, weights: Tensors, gradients: Tensors, batch: Batch, loss_fn: LossFn, *, outputs: bool
    ) -> tuple[Tensors, Sums, dict[str, Any]]:
        mesh, placements = self.layout.mesh, self.layout.placements
        weights, gradients = self._own_stage(weights), self._own_stage(gradients)
        gradients = {key: fsdp.open_sum(x, placements[key], mesh) for key, x in gradients.items()}

        @jax.jit  # So that learning its shapes and running it share one trace.
        def microbatch(number: jax.Array, gradients: Tensors) -> tuple[Tensors, Sums, dict[str, Any]]:
            tokens, token_inputs = jax.tree.map(lambda x: x[number, 0], (batch.tokens, batch.token_inputs))
            inputs = LossInputs(token_inputs, batch.pad_values, batch.replicated_inputs)
            return self._microbatch(weights, gradients, tokens, inputs, loss_fn, outputs)

        def add_microbatch(number: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            gradients, sums, token_outputs = microbatch(number, carry[0])
            written = jax.tree.map(lambda x, new: x.at[number, 0].set(new), carry[2], token_outputs)
            return gradients, fold(carry[1], sums), written

        first = jnp.zeros((), jnp.int32)
        _, sums, token_outputs = jax.eval_shape(microbatch, first, gradients)
        lead = batch.tokens.datum.shape[:2]
        empty = jax.tree.map(lambda x: jnp.zeros((*lead, *x.shape), x.dtype), token_outputs)
        gradients, sums, token_outputs = lax.fori_loop(
            first, batch.microbatches, add_microbatch, (gradients, neutral(sums), empty)
        )
        gradients = {key: fsdp.close_sum(x, placements[key], mesh) for key, x in gradients.items()}
        gradients = {key: x[None] if placements[key].staged else x for key, x in gradients.items()}
        return gradients, fold_over_shards(sums, mesh), token_outputs

    def _own_stage(self, view: Tensors) -> Tensors:
        return {key: x[0] if self.layout.placements[key].staged else x for key, x in view.items()}

    def _microbatch(
        self, weights: Tensors, gradients: Tensors, tokens: Tokens, inputs: LossInputs, loss_fn: LossFn, outputs: bool
    ) -> tuple[Tensors, Sums, dict[str, Any]]:
        context = Context(tokens, self.model.architecture.positional(tokens), self.model.dtype, self.attention)
        score = functools.partial(self.head.score, tokens=tokens, inputs=inputs, loss_fn=loss_fn, outputs=outputs)

        def run_stage(sinks: Tensors) -> tuple[Any, Any]:
            output = self.stage.layers(weights, sinks, self.stage.embed(weights, sinks, context), context)
            return (output.hidden, output.losses), output

        if gradients:
            _, pull_back, output = jax.vjp(run_stage, gradients, has_aux=True)
            summed, per_token = score(weights, output.hidden, backward=True)
            (added,) = pull_back((per_token.d_hidden, jax.tree.map(jnp.ones_like, output.losses)))
            for terms in (summed.d_weights, added):
                gradients = gradients | {key: gradients[key] + term for key, term in terms.items()}
        else:
            _, output = run_stage({})
            summed, per_token = score(weights, output.hidden, backward=False)
        sums = Sums(summed.loss_sum, tokens.weights.sum(), output.losses, output.statistics, summed.statistics)
        return gradients, sums, per_token.outputs
