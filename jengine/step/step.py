"""One call: a schedule run inside one shard_map over the whole mesh."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec as P

from jengine.batching.batch import Batch, TokenOutputs
from jengine.batching.shapes import Planner
from jengine.batching.statistics import Mean, Statistic
from jengine.kernels.attention import choose_attention
from jengine.losses import LossFn
from jengine.model import Model, Tensors
from jengine.model.info import DataBatchInfo
from jengine.parallel import fsdp, pipeline
from jengine.parallel.collator import BY_SHARD, batch_partitions
from jengine.parallel.context import ContextSplit, Strategy, token_multiple
from jengine.parallel.layout import WeightLayout
from jengine.parallel.mesh import batch_shards
from jengine.parallel.reduce import fold_over_mesh, gather_shards
from jengine.parallel.schedule import forward_only, one_forward_one_backward
from jengine.step import platform
from jengine.step.executor import Executor, Sums
from jengine.step.head import Head
from jengine.step.stage import Recompute, Stage

NO_LOSS = jax.tree_util.Partial(lambda _, inputs: 0 * inputs["weights"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Totals:
    """What folds over micro-batches, shards and calls. Nothing here is normalised yet."""

    loss_sum: jax.Array
    weight_sum: jax.Array
    datum_weight_sum: jax.Array  # What auxiliary losses are divided by. Only a custom loss has another `weight_sum`.
    auxiliary_sums: Tensors
    statistics: dict[str, Statistic]
    data: DataBatchInfo


class Call(NamedTuple):
    gradients: Tensors
    totals: Totals
    loss_statistics: dict[str, Statistic | Mean]
    token_outputs: TokenOutputs


@dataclasses.dataclass(frozen=True)
class Step:
    """The device's part of one `forward` or `forward_backward`. The optimizer's step is `optim/chain.py`."""

    model: Model
    layout: WeightLayout
    split: ContextSplit
    stage: Stage
    head: Head
    alone: bool  # Whether one process holds the whole mesh.
    tile: int | None  # See `Context.by_tiles`.

    @classmethod
    def build(
        cls,
        model: Model,
        layout: WeightLayout,
        recompute: Recompute,
        strategy: Strategy,
        *,
        packing: bool,
        alone: bool,
        offload: bool = False,
    ) -> "Step":
        architecture, mesh = model.architecture, layout.mesh
        kernel_for = functools.partial(
            choose_attention, mesh.devices.flat[0], model.dtype, packing=packing, kernels=model.kernels
        )
        split = ContextSplit.choose(kernel_for, architecture.sizes.attention, mesh, strategy)
        sizes = platform.default_sizes(mesh)
        head = Head(layout, architecture.head, architecture.tuning.heads, sizes.head_chunks)
        stage = Stage(layout, architecture, recompute, offload=offload)
        # Tiles keep nothing for the backward pass, so they cost no extra work only where nothing is kept anyway.
        return cls(model, layout, split, stage, head, alone, sizes.tile if recompute == "full" else None)

    def planner(self, packing: bool, microbatch_tokens: int | None) -> Planner:
        """What packs Datums into shapes that this step can run."""
        mesh, media = self.layout.mesh, self.model.architecture.vision.media
        sizes = platform.default_sizes(mesh)
        return Planner(
            batch_shards(mesh),
            packing,
            microbatch_tokens,
            sizes.microbatch_tokens * self.split.shards,
            self.split.slot_counts,
            token_multiple(self.split.shards),
            self.layout.stages,
            None if media is None else media.in_type(self.model.dtype),
            # Among several devices, a short micro-batch would wait for its weights or for a neighbour.
            sizes.tail_from if mesh.size == 1 else None,
        )

    def __call__(
        self,
        weights: Tensors,
        gradients: Tensors,
        batch: Batch,
        loss_fn: LossFn,
        *,
        outputs: bool,
        auxiliary: bool = True,
    ) -> Call:
        """Run a batch and add its gradient to `gradients`. With no gradients to add to, run only the forward pass."""
        partitions = self.layout.partitions()
        of_gradients = {key: partitions[key] for key in gradients}
        # Autodiff sees only the local loss and every sum over the mesh is written out, so the check has no work to do.
        gradients, sums, (values, datum) = jax.shard_map(
            functools.partial(self._on_device, outputs=outputs, auxiliary=auxiliary),
            mesh=self.layout.mesh,
            in_specs=(partitions, of_gradients, batch_partitions(self.layout.mesh), P()),
            out_specs=(of_gradients, P(), BY_SHARD if self.alone else P()),
            check_vma=False,
        )(weights, gradients, batch, loss_fn)
        data = self.model.pre_batch_info(batch)
        loss_sum, weight_sum, statistics, lookahead = sums.loss
        of_layers = self.stage.by_layer(sums.reports)
        totals = Totals(loss_sum, weight_sum, weight_sum, of_layers.losses | lookahead, of_layers.statistics, data)
        return Call(gradients, totals, statistics, TokenOutputs(values, datum, batch.datum_counts))

    def abstract_totals(self, batch: Batch) -> Totals:
        """The shapes of a call's totals. They are the same for every batch and loss."""

        def totals(masters: Tensors, batch: Batch) -> Totals:
            return self(self.layout.compute_copy(masters), {}, batch, NO_LOSS, outputs=False).totals

        return jax.eval_shape(totals, self.layout.abstract_tensors(), batch)

    def _on_device(
        self, weights: Tensors, gradients: Tensors, batch: Batch, loss_fn: LossFn, *, outputs: bool, auxiliary: bool
    ) -> tuple[Tensors, Sums, Any]:
        layout = self.layout
        placements = layout.placements
        # A lone chunk loses its axis here, outside the loop, so that a matrix product can add to its gradient in place.
        lone = {key for key, at in placements.items() if at.staged and layout.chunks == 1}
        weights = {key: x[0] if key in lone else x for key, x in weights.items()}
        gradients = {key: x[0] if key in lone else x for key, x in gradients.items()}
        gradients = {key: fsdp.open_sum(x, placements[key], layout.mesh) for key, x in gradients.items()}

        make_schedule = one_forward_one_backward if gradients else forward_only
        schedule = make_schedule(len(batch.tokens.datum), layout.stages, layout.chunks)
        executor = Executor(
            model=self.model,
            stage=self.stage,
            head=self.head,
            split=self.split,
            weights=weights,
            batch=batch,
            loss_fn=loss_fn,
            outputs=outputs,
            backward=bool(gradients),
            auxiliary=auxiliary,
            tile=self.tile,
        )
        gradients, sums, token_outputs = executor.run(schedule, gradients)

        gradients = {key: fsdp.close_sum(x, placements[key], layout.mesh) for key, x in gradients.items()}
        gradients = {key: x[None] if key in lone else x for key, x in gradients.items()}
        per_token = jax.tree.map(self._deliver, token_outputs), batch.tokens.datum
        # Every process gets every output now, so that reading its own is not a collective.
        per_token = per_token if self.alone else jax.tree.map(gather_shards, per_token)
        return gradients, fold_over_mesh(sums, layout.mesh), per_token

    def _deliver(self, x: jax.Array) -> jax.Array:
        """From [capacity, own tokens, ...] on the last stage to the batch's layout."""
        return jax.vmap(self.split.whole)(pipeline.from_stage(x, -1))[:, None]
