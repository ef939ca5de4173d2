"""The device programs behind the engine's verbs, and the shapes and shardings of the state that they carry."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jengine.batching.batch import Batch
from jengine.batching.statistics import fold, neutral, ratio
from jengine.engine.lifecycle import AccumulationStatus
from jengine.engine.results import ForwardBackwardResult, ForwardResult, OptimStepResult
from jengine.engine.runtime import Program, Runtime
from jengine.engine.state import GradAccumulator, TrainState
from jengine.losses import LossFn, cross_entropy
from jengine.model import Role, Tensors
from jengine.model.info import BatchInfo
from jengine.optim.chain import Chain, Settings
from jengine.optim.normalize import divide
from jengine.step import offload as host
from jengine.step import platform
from jengine.step.loss_call import as_pytree
from jengine.step.step import NO_LOSS, Call, Step, Totals

# Auxiliary losses are a mean over tokens. Where the loss has another divisor, their gradient is summed apart, in
# `state.auxiliary`. Up to this many trained weights that always has its room, 1 GiB at most. In a larger model its
# leaves are empty, except from the first such call to the next optimizer step.
RESERVED_WEIGHTS = 2**28


def in_use(auxiliary: Tensors) -> bool:
    return any(x.size for x in auxiliary.values())


class Programs:
    """Each program takes only the parts of the state that it needs, and donates only those that it replaces."""

    def __init__(
        self,
        runtime: Runtime,
        step: Step,
        chain: Chain | None,
        totals: Totals,
        donate: bool,
        *,
        offload: bool = False,
        auxiliary_losses: bool = True,
    ) -> None:
        """With `offload`, the masters and the optimizer's state lie in host memory, and visit a device for its step."""
        self.offload, self.auxiliary_losses = offload, auxiliary_losses
        self.layout = layout = runtime.layout
        self._step = step
        self._chain = chain
        self.optimizer_settings = None if chain is None else chain.settings
        self._totals = totals
        architecture = step.model.architecture
        self._adapter_keys = {copy.key for name in architecture.adapter_tensors for copy in layout.copies[name]}
        self._replicated = NamedSharding(layout.mesh, P())
        self._trained = sum(math.prod(layout.tensors[name].shape) for name in layout.trainable)
        self.has_auxiliary = auxiliary_losses and bool(totals.auxiliary_sums) and architecture.traits.auxiliary_gradient
        self.abstract_state = self._abstract_state()
        self.shardings = to = jax.tree.map(lambda x: x.sharding, self.abstract_state)
        program = functools.partial(Program, runtime)
        # Of the programs that read or write the masters and the optimizer's state.
        self.options = platform.compiler_options(layout.mesh, ["optimizer"]) if offload else runtime.options
        on_state = functools.partial(Program, dataclasses.replace(runtime, options=self.options))
        donated = (lambda *positions: positions) if donate else (lambda *_: ())
        to_copies = self.changing(to.compute)
        to_sums = to.accumulator.gradients
        to_gradients = {name: x.sharding for name, x in self.abstract_sums(layout.trainable).items()}

        self.forward = program(self._forward, static_argnames="outputs")
        self.forward_backward = program(
            self._forward_backward,
            static_argnames=("outputs", "auxiliary"),
            donate_argnums=donated(1),
            out_shardings=(to.accumulator, None),
        )
        self.auxiliary_backward = program(self._auxiliary_backward, donate_argnums=donated(1), out_shardings=to_sums)
        # The old compute copy and accumulator are only overwritten. jit would drop them, and not reuse their memory.
        self.optim_step = on_state(
            self._optim_step,
            donate_argnums=donated(0, 1, 2, 3, 4),
            out_shardings=((to.step, to.params, to.opt_state, to_copies, to.accumulator), self._replicated),
            keep_unused=True,
        )
        self.clear = program(
            lambda _: self._empty_accumulator(),
            donate_argnums=donated(0),
            out_shardings=to.accumulator,
            keep_unused=True,
        )
        self.zero_gradients = program(lambda: self._empty_accumulator().gradients, out_shardings=to_sums)
        self._zero_auxiliary = program(lambda: neutral(self.abstract_state.auxiliary), out_shardings=to.auxiliary)
        self.copy = program(lambda compute: jax.tree.map(jnp.copy, compute), out_shardings=to_copies)

        # These move a state between the two views of the weights.
        self.start = on_state(self._start, out_shardings=(to.opt_state, to_copies, to.accumulator))
        self.resume = on_state(self._resume, out_shardings=(to_copies, to.accumulator))
        self.compute_copy = on_state(lambda params: layout.compute_copy(self._fetched(params)), out_shardings=to_copies)
        self.gradients = program(self._gradients, out_shardings=to_gradients)
        self.gradient_sums = program(layout.sums_to_logical, out_shardings=to_gradients)
        to_maxima = {name: x.sharding for name, x in self.abstract_sums(layout.observed).items()}
        self.maxima = program(layout.sums_to_logical, out_shardings=to_maxima)
        self.to_accumulator = program(layout.sums_to_compute, out_shardings=to_sums)

    def abstract_sums(self, names: Iterable[str]) -> dict[str, Any]:
        """Gradients or maxima in the logical view. They lie on the devices, wherever the masters do."""
        shapes = {name: self.layout.tensors[name].shape for name in names}
        sharding = self.layout.logical_sharding
        return {name: jax.ShapeDtypeStruct(x, jnp.float32, sharding=sharding(x, name)) for name, x in shapes.items()}

    def changing(self, compute: Mapping[str, Any]) -> dict[str, Any]:
        """The part of the compute view that is rebuilt from the masters."""
        return {key: x for key, x in compute.items() if self.layout.placements[key].spec.role is not Role.BASE}

    def empty_auxiliary(self) -> Tensors:
        return self._zero_auxiliary() if self.has_auxiliary else {}

    def cleared(self, auxiliary: Tensors) -> Tensors:
        return self.empty_auxiliary() if in_use(auxiliary) else auxiliary

    @property
    def moments(self) -> float:
        """The size of the optimizer's state, in float32 copies of the trained weights."""
        held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.abstract_state.opt_state))
        return held / (4 * max(self._trained, 1))  # A model that is only scored trains nothing.

    def compile_forward_backward(self, batch: Batch, *, outputs: bool) -> jax.stages.Compiled:
        """The program that an eager call with cross-entropy runs. It needs no state, and so little memory."""
        state, loss_fn = self.abstract_state, as_pytree(cross_entropy)
        arguments = state.compute, state.accumulator, batch, loss_fn
        return self.forward_backward.compile(*arguments, {}, outputs=outputs, auxiliary=self.auxiliary_losses)

    def compile_optim_step(self) -> jax.stages.Compiled:
        """The program that an eager call without overrides runs. It needs no state either."""
        state = self.abstract_state
        replaced = state.step, state.params, state.opt_state, self.changing(state.compute), state.accumulator
        return self.optim_step.compile(
            *replaced, state.auxiliary, np.float32(0), np.int32(0), {}, self.optimizer_settings
        )

    def _abstract_state(self) -> TrainState:
        def placed(x: Any, sharding: NamedSharding) -> Any:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        def in_compute_view(view: Tensors) -> Tensors:
            return {
                key: placed(x, NamedSharding(layout.mesh, layout.placements[key].partition)) for key, x in view.items()
            }

        layout = self.layout
        tensors = layout.abstract_tensors()
        params = {name: tensors[name] for name in layout.masters}
        compute = jax.eval_shape(layout.compute_copy, tensors)
        opt_state, _, accumulator = jax.eval_shape(self._start, params)
        params, opt_state = jax.tree.map_with_path(lambda at, x: placed(x, self._home(at, x)), (params, opt_state))
        small = np.int32(0), accumulator.totals, AccumulationStatus.empty()
        step, totals, status = jax.tree.map(lambda x: placed(x, self._replicated), small)
        accumulator = GradAccumulator(
            in_compute_view(accumulator.gradients), totals, in_compute_view(accumulator.maxima)
        )
        auxiliary = accumulator.gradients if self.has_auxiliary else {}
        if self._trained > RESERVED_WEIGHTS:
            auxiliary = dict.fromkeys(auxiliary, placed(np.zeros(0, np.float32), self._replicated))
        return TrainState(step, params, opt_state, in_compute_view(compute), accumulator, status, auxiliary)

    def _home(self, path: jax.tree_util.KeyPath, x: Any) -> NamedSharding:
        """Of a master, or of a leaf of the optimizer's state, which has its master's name in its path."""
        keys = (entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey))
        sharding = self.layout.logical_sharding(
            x.shape, next((key for key in keys if key in self.layout.tensors), None)
        )
        return sharding.with_memory_kind(host.HOST) if self.offload and host.worth_moving(x) else sharding

    def _fetched(self, tree: Any) -> Any:
        return host.to_device(tree) if self.offload else tree

    def _stored(self, tree: Any) -> Any:
        """A user's jit learns from this, and not from the program's shardings, where the results belong."""
        return host.to_host(tree) if self.offload else tree

    def _start(self, params: Tensors) -> tuple[Any, Tensors, GradAccumulator]:
        params = self._fetched(params)
        opt_state = None if self._chain is None else self._chain.init(params)
        return self._stored(opt_state), self.layout.compute_copy(params), self._empty_accumulator()

    def _resume(self, params: Tensors, accumulator: GradAccumulator | None) -> tuple[Tensors, GradAccumulator]:
        """The compute views of restored weights, and of a restored accumulator, whose maxima may be missing."""
        layout, params = self.layout, self._fetched(params)
        empty = self._empty_accumulator()
        if accumulator is None:
            return layout.compute_copy(params), empty
        maxima = layout.sums_to_compute(accumulator.maxima) or empty.maxima
        return layout.compute_copy(params), GradAccumulator(
            layout.sums_to_compute(accumulator.gradients), accumulator.totals, maxima
        )

    def _empty_accumulator(self) -> GradAccumulator:
        def zeros(names: list[str]) -> Tensors:
            return layout.sums_to_compute({name: jnp.zeros(layout.tensors[name].shape, jnp.float32) for name in names})

        layout = self.layout
        return GradAccumulator(zeros(layout.trainable), neutral(self._totals), zeros(layout.observed))

    def _forward(
        self, compute: Tensors, batch: Batch, loss_fn: LossFn, adapter: jax.Array, *, outputs: bool
    ) -> ForwardResult:
        # An adapter of zeros, so that the policy and its reference run the same program.
        compute = compute | {key: jnp.where(adapter, compute[key], 0) for key in sorted(self._adapter_keys)}
        return self._result(ForwardResult, self._step(compute, {}, batch, loss_fn, outputs=outputs), outputs)

    def _forward_backward(
        self,
        compute: Tensors,
        accumulator: GradAccumulator,
        batch: Batch,
        loss_fn: LossFn,
        sums: Tensors,
        *,
        outputs: bool,
        auxiliary: bool,
    ) -> tuple[GradAccumulator, ForwardResult]:
        """A custom loss's `sums` take the place of the call's own."""
        call = self._step(
            compute, accumulator.gradients | accumulator.maxima, batch, loss_fn, outputs=outputs, auxiliary=auxiliary
        )
        call = call._replace(totals=dataclasses.replace(call.totals, **sums))  # type: ignore[arg-type]
        gradients = {key: call.gradients[key] for key in accumulator.gradients}
        maxima = {key: call.gradients[key] for key in accumulator.maxima}
        accumulator = GradAccumulator(gradients, fold(accumulator.totals, call.totals), maxima)
        return accumulator, self._result(ForwardBackwardResult, call, outputs)

    def _auxiliary_backward(self, compute: Tensors, gradients: Tensors, batch: Batch) -> Tensors:
        return self._step(compute, gradients, batch, NO_LOSS, outputs=False).gradients

    def _optim_step(
        self,
        step: jax.Array,
        params: Tensors,
        opt_state: Any,
        compute: Tensors,
        accumulator: GradAccumulator,
        auxiliary: Tensors,
        denominator: jax.Array,
        fault: jax.Array,
        overrides: Mapping[str, jax.Array],
        settings: Settings,
    ) -> tuple[tuple[Any, ...], OptimStepResult]:
        assert self._chain is not None
        totals = accumulator.totals
        loss = ratio(totals.loss_sum, totals.weight_sum)
        gradients, divisor = self._sums_and_divisor(accumulator, auxiliary, denominator)
        update = self._chain.update(
            self._fetched(params),
            self._fetched(opt_state),
            gradients,
            loss=loss,
            weight_sum=divisor,
            statistics=totals.statistics,
            maxima=self.layout.sums_to_logical(accumulator.maxima),
            fault=fault,
            overrides=overrides,
            settings=settings,
            streamed=self.offload,
        )
        skipped = update.skip_reason != 0
        result = OptimStepResult(
            loss,
            totals.weight_sum,
            update.grad_norm,
            update.learning_rate,
            skipped,
            update.skip_reason,
            self._info(totals),
        )
        compute = self.layout.compute_copy(update.params)
        params, opt_state = self._stored((update.params, update.opt_state))
        return (step + ~skipped, params, opt_state, compute, self._cleared(accumulator, step)), result

    def _cleared(self, accumulator: GradAccumulator, step: jax.Array) -> GradAccumulator:
        """An empty accumulator. XLA would make plain zeros once for each shape, and then copy them."""
        empty = self._empty_accumulator()
        if self.offload or self.layout.stages > 1:
            # Tensors then move to other stages or to the host, and XLA holds them in the spent accumulator's memory.
            # Zeros that were written early would take that room away, and raise the peak.
            return empty
        # Never true, but XLA cannot tell, so it zeroes each sum in the pass that reads it.
        gradients = {key: jnp.where(step < 0, x, 0) for key, x in accumulator.gradients.items()}
        return dataclasses.replace(empty, gradients=gradients)

    def _gradients(self, accumulator: GradAccumulator, auxiliary: Tensors, denominator: jax.Array) -> Tensors:
        return divide(*self._sums_and_divisor(accumulator, auxiliary, denominator))

    def _sums_and_divisor(
        self, accumulator: GradAccumulator, auxiliary: Tensors, denominator: jax.Array
    ) -> tuple[Tensors, jax.Array]:
        """The gradient as sums and their divisor. Auxiliary losses stay a mean, whatever the `denominator`."""
        totals = accumulator.totals
        divisor = jnp.where((denominator > 0) & (totals.weight_sum > 0), denominator, totals.weight_sum)
        sums = accumulator.gradients
        if in_use(auxiliary):
            share = ratio(divisor, totals.datum_weight_sum)
            sums = {key: x + share * auxiliary[key] for key, x in sums.items()}
        return self.layout.sums_to_logical(sums), divisor

    def _result(self, kind: type[ForwardResult], call: Call, outputs: bool) -> ForwardResult:
        totals = call.totals
        return kind(
            loss=ratio(totals.loss_sum, totals.weight_sum),
            loss_sum=totals.loss_sum,
            weight_sum=totals.weight_sum,
            info=self._info(totals),
            statistics={name: statistic.value for name, statistic in call.loss_statistics.items()},
            token_outputs=call.token_outputs if outputs else None,
        )

    def _info(self, totals: Totals) -> BatchInfo:
        auxiliary = {name: ratio(value, totals.datum_weight_sum) for name, value in totals.auxiliary_sums.items()}
        return BatchInfo(totals.data, self._step.model.post_batch_info(totals.statistics), auxiliary)
