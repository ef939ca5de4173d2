"""The device programs behind the engine's verbs, and the shapes and shardings of the state that they carry."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jengine.batching.batch import Batch
from jengine.batching.statistics import fold, neutral, ratio
from jengine.engine.lifecycle import Ledger, tracing
from jengine.engine.results import ForwardBackwardResult, ForwardResult, OptimStepResult
from jengine.engine.state import TrainState, Window
from jengine.errors import memory_advice
from jengine.kernels.gate import Verdicts, judged_by
from jengine.kernels.hopper import numbering
from jengine.losses import LossFn, cross_entropy
from jengine.model import Tensors
from jengine.model.info import BatchInfo
from jengine.optim.chain import Chain
from jengine.optim.normalize import divide
from jengine.step.loss_call import as_pytree
from jengine.step.step import NO_LOSS, Call, Step, Totals

# Up to this many trained weights, the state always has room for the auxiliary losses' own gradient, 1 GiB at most.
RESERVED_WEIGHTS = 2**28


class Programs:
    """Each program takes only the parts of the state that it needs, and donates only those that it replaces."""

    def __init__(
        self,
        step: Step,
        chain: Chain | None,
        totals: Totals,
        options: Mapping[str, Any],
        verdicts: Verdicts | None,
        donate: bool,
    ) -> None:
        self._step, self._chain, self._totals, self.layout = step, chain, totals, step.layout
        self.verdicts = verdicts
        adapters = step.model.architecture.adapter_tensors
        self._adapter_keys = {self.layout.homes[name][0] for name in adapters}
        self._replicated = NamedSharding(self.layout.mesh, P())
        self.has_auxiliary = bool(totals.auxiliary_sums) and step.model.architecture.auxiliary_gradient
        self._trained = sum(math.prod(self.layout.tensors[name].shape) for name in self.layout.trainable)
        self._reserves = self.has_auxiliary and self._trained <= RESERVED_WEIGHTS
        self.abstract_state = self._abstract_state()
        self.shardings = to = jax.tree.map(lambda x: x.sharding, self.abstract_state)
        compile_ = functools.partial(Program, options=options, verdicts=verdicts)
        donated = (lambda *positions: positions) if donate else (lambda *_: ())
        copies, gradients = self.changing(to.compute), to.window.gradients

        self.start = compile_(self._start, out_shardings=(to.opt_state, copies, to.window))
        self.resume = compile_(self._resume, out_shardings=(copies, to.window))
        self.forward = compile_(self._forward, static_argnames="outputs")
        self.forward_backward = compile_(
            self._forward_backward,
            static_argnames=("outputs", "auxiliary"),
            donate_argnums=donated(1),
            out_shardings=(to.window, None),
        )
        self.zero_gradients = compile_(lambda: self._empty_window().gradients, out_shardings=gradients)
        self.auxiliary_backward = compile_(self._auxiliary_backward, donate_argnums=donated(1), out_shardings=gradients)
        # The old compute copy and window are only overwritten, and jit drops an unread argument instead of reusing it.
        self.optim_step = compile_(
            self._optim_step,
            donate_argnums=donated(0, 1, 2, 3, 4),
            out_shardings=((to.step, to.params, to.opt_state, copies, to.window), self._replicated),
            keep_unused=True,
        )
        self.clear = compile_(
            lambda _: self._empty_window(), donate_argnums=donated(0), out_shardings=to.window, keep_unused=True
        )
        of_gradients = {name: to.params[name] for name in self.layout.trainable}
        self.gradient_sums = compile_(self.layout.to_logical, out_shardings=of_gradients)
        self.maxima = compile_(
            self.layout.to_logical, out_shardings={name: to.params[name] for name in self.layout.observed}
        )
        self.to_window = compile_(self.layout.to_compute, out_shardings=gradients)
        self.gradients = compile_(self._gradients, out_shardings=of_gradients)

    def changing(self, compute: Mapping[str, Any]) -> dict[str, Any]:
        """The part of the compute view that is rebuilt from the masters."""
        return {key: x for key, x in compute.items() if not self.layout.placements[key].spec.fixed}

    def empty_auxiliary(self) -> Tensors:
        return self.zero_gradients() if self._reserves else {}

    @property
    def moments(self) -> float:
        """The size of the optimizer's state, in float32 copies of the trained weights."""
        held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.abstract_state.opt_state))
        return held / (4 * self._trained)

    def compile_forward_backward(self, batch: Batch, *, outputs: bool) -> jax.stages.Compiled:
        """The program that an eager call with cross-entropy runs. It needs no state, and so little memory."""
        state, loss_fn = self.abstract_state, as_pytree(cross_entropy)
        arguments = state.compute, state.window, batch, loss_fn
        return self.forward_backward.compile(*arguments, {}, outputs=outputs, auxiliary=True)

    def _abstract_state(self) -> TrainState:
        def placed(x: Any, sharding: NamedSharding) -> Any:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        def in_compute_view(view: Tensors) -> Tensors:
            return {
                key: placed(x, NamedSharding(layout.mesh, layout.placements[key].partition)) for key, x in view.items()
            }

        layout = self.layout
        tensors = layout.abstract_tensors()
        params, compute = {name: tensors[name] for name in layout.masters}, jax.eval_shape(layout.compute_copy, tensors)
        opt_state, _, window = jax.eval_shape(self._start, params)
        params, opt_state = jax.tree.map(lambda x: placed(x, layout.logical_sharding(x.shape)), (params, opt_state))
        small = np.int32(0), window.totals, Ledger.empty()
        step, totals, ledger = jax.tree.map(lambda x: placed(x, self._replicated), small)
        window = Window(in_compute_view(window.gradients), totals, in_compute_view(window.maxima))
        auxiliary = window.gradients if self._reserves else {}
        return TrainState(step, params, opt_state, in_compute_view(compute), window, ledger, auxiliary)

    def _start(self, params: Tensors) -> tuple[Any, Tensors, Window]:
        opt_state = None if self._chain is None else self._chain.init(params)
        return opt_state, self.layout.compute_copy(params), self._empty_window()

    def _resume(self, params: Tensors, window: Window | None) -> tuple[Tensors, Window]:
        """The compute views of restored weights, and of a restored window in the logical view, maxima or none."""
        layout, empty = self.layout, self._empty_window()
        if window is None:
            return layout.compute_copy(params), empty
        maxima = layout.to_compute(window.maxima) or empty.maxima
        return layout.compute_copy(params), Window(layout.to_compute(window.gradients), window.totals, maxima)

    def _empty_window(self) -> Window:
        def zeros(names: list[str]) -> Tensors:
            return layout.to_compute({name: jnp.zeros(layout.tensors[name].shape, jnp.float32) for name in names})

        layout = self.layout
        return Window(zeros(layout.trainable), neutral(self._totals), zeros(layout.observed))

    def _forward(
        self, compute: Tensors, batch: Batch, loss_fn: LossFn, adapter: jax.Array, *, outputs: bool
    ) -> ForwardResult:
        # An adapter of zeros, so that the policy and its reference run the same program.
        compute = compute | {key: jnp.where(adapter, compute[key], 0) for key in sorted(self._adapter_keys)}
        return self._result(ForwardResult, self._step(compute, {}, batch, loss_fn, outputs=outputs), outputs)

    def _forward_backward(
        self,
        compute: Tensors,
        window: Window,
        batch: Batch,
        loss_fn: LossFn,
        sums: Tensors,
        *,
        outputs: bool,
        auxiliary: bool,
    ) -> tuple[Window, ForwardResult]:
        """A custom loss's `sums` take the place of the call's own."""
        call = self._step(
            compute, window.gradients | window.maxima, batch, loss_fn, outputs=outputs, auxiliary=auxiliary
        )
        call = call._replace(totals=dataclasses.replace(call.totals, **sums))  # type: ignore[arg-type]
        gradients, maxima = ({key: call.gradients[key] for key in x} for x in (window.gradients, window.maxima))
        window = Window(gradients, fold(window.totals, call.totals), maxima)
        return window, self._result(ForwardBackwardResult, call, outputs)

    def _auxiliary_backward(self, compute: Tensors, gradients: Tensors, batch: Batch) -> Tensors:
        return self._step(compute, gradients, batch, NO_LOSS, outputs=False).gradients

    def _optim_step(
        self,
        step: jax.Array,
        params: Tensors,
        opt_state: Any,
        compute: Tensors,
        window: Window,
        auxiliary: Tensors,
        denominator: jax.Array,
        fault: jax.Array,
        overrides: Mapping[str, jax.Array],
    ) -> tuple[tuple[Any, ...], OptimStepResult]:
        assert self._chain is not None
        totals = window.totals
        loss = ratio(totals.loss_sum, totals.weight_sum)
        gradients, divisor = self._quotient(window, auxiliary, denominator)
        update = self._chain.update(
            params,
            opt_state,
            gradients,
            loss=loss,
            weight_sum=divisor,
            statistics=totals.statistics,
            maxima=self.layout.to_logical(window.maxima),
            fault=fault,
            overrides=overrides,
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
        return (step + ~skipped, update.params, update.opt_state, compute, self._empty_window()), result

    def _gradients(self, window: Window, auxiliary: Tensors, denominator: jax.Array) -> Tensors:
        return divide(*self._quotient(window, auxiliary, denominator))

    def _quotient(self, window: Window, auxiliary: Tensors, denominator: jax.Array) -> tuple[Tensors, jax.Array]:
        """The window's gradient as sums and their divisor. Auxiliary losses stay a mean, whatever the `denominator`."""
        totals = window.totals
        divisor = jnp.where((denominator > 0) & (totals.weight_sum > 0), denominator, totals.weight_sum)
        share = ratio(divisor, totals.datum_weight_sum)
        sums = window.gradients | {key: window.gradients[key] + share * x for key, x in auxiliary.items()}
        return self.layout.to_logical(sums), divisor

    def _result(self, kind: type[ForwardResult], call: Call, outputs: bool) -> ForwardResult:
        totals = call.totals
        return kind(
            loss=ratio(totals.loss_sum, totals.weight_sum),
            loss_sum=totals.loss_sum,
            weight_sum=totals.weight_sum,
            info=self._info(totals),
            statistics={name: statistic.value for name, statistic in call.loss_statistics.items()},
            _token_outputs=call.token_outputs if outputs else None,
        )

    def _info(self, totals: Totals) -> BatchInfo:
        auxiliary = {name: ratio(value, totals.datum_weight_sum) for name, value in totals.auxiliary_sums.items()}
        return BatchInfo(totals.data, self._step.model.post_batch_info(totals.statistics), auxiliary)


class Program:
    """A jitted function that runs on the kernels that `verdicts` allow.

    It takes the engine's XLA options only at the top level, since a nested jit cannot.
    """

    def __init__(
        self, function: Callable[..., Any], *, options: Mapping[str, Any], verdicts: Verdicts | None, **settings: Any
    ) -> None:
        self._verdicts = verdicts
        self._eager = jax.jit(function, compiler_options=dict(options), **settings)
        settings.pop("donate_argnums", None)
        self._nested = jax.jit(function, **settings)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        numbering.restart()
        try:
            with judged_by(self._verdicts):
                return (self._nested if tracing() else self._eager)(*args, **kwargs)
        except jax.errors.JaxRuntimeError as error:
            if advice := memory_advice(error):
                error.add_note(advice)
            raise

    def compile(self, *args: Any, **kwargs: Any) -> jax.stages.Compiled:
        """Compile what an eager call would run, without running it. The arguments may be abstract."""
        numbering.restart()
        with judged_by(self._verdicts):
            return self._eager.lower(*args, **kwargs).compile()
