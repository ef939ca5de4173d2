"""The engine: three pure verbs over a TrainState."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, get_args

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jengine.batching.batch import Batch
from jengine.batching.shapes import Planner
from jengine.datum import Datum
from jengine.engine import custom, first_use, lifecycle
from jengine.engine.choices import log_choices
from jengine.engine.lifecycle import MAX_PLANNED_CALLS, Ledger
from jengine.engine.programs import Programs
from jengine.engine.results import ForwardBackwardResult, ForwardResult, OptimStepResult
from jengine.engine.state import TrainState, check_usable
from jengine.engine.weights import as_key, derived_tensors, fixed_view, host_tensor, initial_tensor
from jengine.errors import ConfigError, DatumError, LifecycleError, require_choice, require_positive
from jengine.kernels.attention import choose_attention
from jengine.losses import LossFn, cross_entropy
from jengine.model import Model, Tensors
from jengine.optim.chain import Chain
from jengine.optim.hyperparameters import check_overrides
from jengine.parallel.collator import Collator
from jengine.parallel.context import ContextSplit, Strategy, token_multiple
from jengine.parallel.group import Group, place, to_host
from jengine.parallel.layout import WeightLayout
from jengine.parallel.mesh import batch_shards, check_mesh, make_mesh
from jengine.planning.run import Run
from jengine.planning.search import with_fitting_tokens
from jengine.step import platform
from jengine.step.head import Head
from jengine.step.loss_call import as_pytree
from jengine.step.stage import POLICIES, Recompute, Stage
from jengine.step.step import Step


class Engine:
    """Configuration and compiled functions. It holds no training state, and every verb also works under jit.

    `microbatch_tokens` bounds one micro-batch of one data shard; unset, it fits the memory and the longest Datum.
    `pipeline_chunks` above 1 interleaves the pipeline, and `context_strategy` is how attention crosses context shards.
    `learning_rate_scales` gives patterns of tensor names a factor on the optimizer's rate.
    With `donate`, a verb reuses the memory of the state passed in, and only the returned state may be used again.
    On several processes, all make the same calls in the same order, each with its own Datums.
    """

    def __init__(
        self,
        model: Model,
        optimizer: optax.GradientTransformation | None = None,
        *,
        mesh: Mesh | None = None,
        max_grad_norm: float | None = 1.0,
        skip_grad_norm: float | None = None,
        microbatch_tokens: int | None = None,
        packing: bool = True,
        donate: bool = True,
        recompute: Recompute = "selective",
        pipeline_chunks: int = 1,
        context_strategy: Strategy = "auto",
        learning_rate_scales: Mapping[str, float] | None = None,
    ) -> None:
        mesh = make_mesh() if mesh is None else mesh
        check_mesh(mesh)
        group = Group.of(mesh)
        _check_settings(model, optimizer, max_grad_norm, skip_grad_norm, microbatch_tokens, recompute)
        require_positive("pipeline_chunks", pipeline_chunks, integer=True)
        require_choice("context_strategy", context_strategy, get_args(Strategy))
        budget = None if microbatch_tokens is None else int(microbatch_tokens)
        architecture, sizes = model.architecture, platform.default_sizes(mesh)
        layout = WeightLayout(architecture, mesh, model.dtype, int(pipeline_chunks))
        attention = choose_attention(
            mesh.devices.flat[0], model.dtype, architecture.attention_width, packing=packing, kernels=model.kernels
        )
        stage = Stage(layout, architecture, recompute)
        head = Head(layout, architecture.head, architecture.heads, sizes.head_chunks)
        split = ContextSplit.choose(attention, architecture.attention_heads, mesh, context_strategy)
        step = Step(model, layout, split, stage, head, group.alone)
        limits = max_grad_norm, skip_grad_norm
        chain = None if optimizer is None else Chain(optimizer, architecture, *limits, learning_rate_scales)

        self._model, self._mesh, self._options = model, mesh, platform.compiler_options(mesh)
        planner = Planner(
            batch_shards(mesh),
            packing,
            budget,
            sizes.microbatch_tokens * split.shards,
            attention.slot_counts,
            token_multiple(split.shards),
            layout.stages,
            architecture.media and architecture.media.in_type(model.dtype),
        )
        totals, verdicts = first_use.probe(step, planner, group)
        self._programs = Programs(step, chain, totals, self._options, verdicts, donate)
        if budget is None and (limit := platform.memory_limit(mesh)):
            run = Run(model, mesh.shape, 1, 1, None, recompute, layout.chunks, split.strategy, sizes.microbatch_tokens)
            run = with_fitting_tokens(run, min(group.gather(lambda: limit)), moments=self._programs.moments)
            planner = dataclasses.replace(planner, default_tokens=run.default_tokens * split.shards)
        self._collator, self._group = Collator(mesh, group, planner, architecture.accepted), group
        self._throttle = platform.Throttle(mesh)
        log_choices(model, layout, split, recompute, budget or planner.default_tokens, verdicts)

    @property
    def model(self) -> Model:
        return self._model

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    @property
    def compiler_options(self) -> dict[str, Any]:
        """The XLA options of eager calls. Pass them to a `jax.jit` of your own."""
        return dict(self._options)

    def init(self, key: jax.Array | int | None = None) -> TrainState:
        """The first state. `key` matters only for random weights, which a new adapter has too."""
        layout = self._programs.layout
        read = functools.partial(initial_tensor, self._model, layout, as_key(key))
        params = {name: read(name) for name in layout.masters if not layout.tensors[name].derived}
        fixed = fixed_view(layout, read)
        params |= derived_tensors(self._model, layout, params, fixed, self._programs.verdicts)
        opt_state, compute, window = self._programs.start(params)
        compute |= fixed
        # On the device, as a user's jit returns them, so that its second call compiles nothing.
        step, ledger = place((np.int32(0), Ledger.empty()), self._programs.shardings.step)
        return TrainState(step, params, opt_state, compute, window, ledger, self._programs.empty_auxiliary())

    def collate(self, datums: Sequence[Datum], like: Batch | None = None) -> Batch:
        """Check, pack and place Datums. `like` reuses another batch's shapes, so that the two can be stacked."""
        return self._collator.place(self._collator.on_host(datums, like))

    def forward(
        self,
        state: TrainState,
        data: Sequence[Datum] | Batch,
        loss_fn: LossFn = cross_entropy,
        *,
        outputs: bool = True,
        adapter: bool = True,
    ) -> ForwardResult:
        """Score the data, and change nothing. `adapter=False` scores with LoRA's base alone."""
        self._check(state)
        switch: Any = adapter if isinstance(adapter, jax.core.Tracer) else np.bool_(bool(adapter))
        if self._model.lora is None and switch is not np.True_:
            raise ConfigError("forward: adapter=False needs a model that was loaded with lora")
        batch = self._batch(data)[0]
        result = self._programs.forward(state.compute, batch, as_pytree(loss_fn), switch, outputs=bool(outputs))
        self._throttle.after(result.loss)
        return result

    def forward_backward(
        self,
        state: TrainState,
        data: Sequence[Datum] | Batch,
        loss_fn: LossFn = cross_entropy,
        *,
        outputs: bool = True,
        denominator: float | None = None,
    ) -> tuple[TrainState, ForwardBackwardResult]:
        """Add the data's gradient to the open window. `outputs=False` lets the head skip tokens of weight 0.

        The window's gradient is divided by its weight sum, or by a `denominator` that all its calls name.
        """
        self._check(state)
        batch, mark = self._batch(data)
        ledger = lifecycle.record_call(state.ledger, mark, lifecycle.as_denominator(denominator))
        return self._add(
            state, ledger, batch, as_pytree(loss_fn), {}, bool(outputs), own_divisor=denominator is not None
        )

    def forward_backward_custom(
        self, state: TrainState, datums: Sequence[Datum], fn: custom.CustomFn, *, read: LossFn = custom.logprobs
    ) -> tuple[TrainState, ForwardBackwardResult]:
        """Add the gradient of `fn(datums, logprobs) -> (loss_sum, weight_sum)`, which sees this process's Datums.

        `read(output, inputs)` gives other per-token values in place of the log-probabilities. It is eager only.
        """
        self._check(state)
        if lifecycle.tracing():
            raise LifecycleError("forward_backward_custom cannot run under jit")
        custom.check_function(fn)
        batch, reading = self.collate(datums), custom.Reading(as_pytree(read))
        ledger = lifecycle.record_call(state.ledger, batch.fingerprint, lifecycle.CUSTOM_WEIGHT_SUM)
        scored = self.forward(state, batch, reading)
        sums, means, loaded = custom.differentiate(fn, datums, [x[reading.output] for x in scored.outputs], self._group)
        state, result = self._add(state, ledger, self.collate(loaded), reading, sums, False, own_divisor=True)
        return state, dataclasses.replace(result, statistics=means, _token_outputs=scored._token_outputs)

    def _add(
        self,
        state: TrainState,
        ledger: Ledger,
        batch: Batch,
        loss_fn: LossFn,
        sums: Tensors,
        outputs: bool,
        *,
        own_divisor: bool,
    ) -> tuple[TrainState, ForwardBackwardResult]:
        # The window's divisor and its weight sum are known only at its end, so what each divides is summed apart.
        programs, auxiliary = self._programs, state.auxiliary
        apart = own_divisor and programs.has_auxiliary
        window, result = programs.forward_backward(
            state.compute, state.window, batch, loss_fn, sums, outputs=outputs, auxiliary=not apart
        )
        if apart:
            auxiliary = programs.auxiliary_backward(state.compute, auxiliary or programs.zero_gradients(), batch)
        self._throttle.after(result.loss)
        return dataclasses.replace(state, window=window, ledger=ledger, auxiliary=auxiliary), result

    def optim_step(self, state: TrainState, **hyperparameters: Any) -> tuple[TrainState, OptimStepResult]:
        """Update the weights from the window and clear it. Keywords override injected hyperparameters, once."""
        self._check(state)
        expected = self._programs.abstract_state.opt_state
        if expected is None:
            raise LifecycleError("optim_step: this Engine was built without an optimizer")
        if jax.tree.structure(state.opt_state) != jax.tree.structure(expected):  # type: ignore[operator]
            raise LifecycleError("optim_step: this state belongs to an engine with another optimizer")
        overrides = check_overrides(expected, hyperparameters)
        fault = lifecycle.step_fault(state.ledger)
        replaced = state.step, state.params, state.opt_state, self._programs.changing(state.compute), state.window
        (step, params, opt_state, compute, window), result = self._programs.optim_step(
            *replaced, state.auxiliary, _denominator(state), fault, overrides
        )
        compute, auxiliary = state.compute | compute, self._programs.empty_auxiliary()
        return TrainState(step, params, opt_state, compute, window, self._empty_ledger(state), auxiliary), result

    def begin_accumulation(self, state: TrainState, windows: Sequence[Sequence[Datum]]) -> TrainState:
        """Declare the Datums of each call of the next step. This only adds checks."""
        self._check(state)
        if not isinstance(windows, Sequence) or not 0 < len(windows) <= MAX_PLANNED_CALLS:
            found = len(windows) if isinstance(windows, Sequence) else type(windows).__name__
            raise LifecycleError(f"begin_accumulation: expected a list of 1 to {MAX_PLANNED_CALLS} calls, got {found}")
        marks = []
        for number, datums in enumerate(windows):
            try:
                marks.append(self._collator.fingerprint(datums))
            except DatumError as error:
                raise DatumError(f"begin_accumulation: call {number}: {error}") from None
        return dataclasses.replace(state, ledger=lifecycle.record_plan(state.ledger, marks))

    def discard_gradients(self, state: TrainState) -> TrainState:
        """Drop the open window, with its statistics and plan."""
        self._check(state)
        window, ledger = self._programs.clear(state.window), self._empty_ledger(state)
        return dataclasses.replace(state, window=window, ledger=ledger, auxiliary=self._programs.empty_auxiliary())

    def weights(self, state: TrainState) -> dict[str, np.ndarray]:
        """Float32 copies, under the checkpoint's tensor names."""
        self._check(state)
        layout = self._programs.layout
        names = (name for name, spec in layout.tensors.items() if not spec.derived)
        return self._as_stored(names, functools.partial(host_tensor, layout, state))

    def gradients(self, state: TrainState) -> dict[str, np.ndarray]:
        """The open window's gradient: normalised, unclipped, and of trainable tensors only."""
        self._check(state)
        tensors = self._programs.gradients(state.window, state.auxiliary, _denominator(state))
        # Emptied as it is read, so that a model's gradient is not held twice.
        return self._as_stored(list(tensors), lambda name: to_host(tensors.pop(name)))

    def _as_stored(self, names: Iterable[str], read: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
        return {stored: x for name in names for stored, x in self._model.as_stored(name, read(name)).items()}

    def _check(self, state: TrainState) -> None:
        check_usable(state, self._programs.abstract_state)

    def _empty_ledger(self, state: TrainState) -> Ledger:
        """On the device if a user's jit left the last one there, so that it need not compile again."""
        placed = isinstance(state.ledger.calls, jax.Array) and not lifecycle.tracing()
        return place(Ledger.empty(), self._programs.shardings.step) if placed else Ledger.empty()

    def _batch(self, data: Sequence[Datum] | Batch) -> tuple[Batch, Any]:
        """The batch on the mesh, and its fingerprint, from the host where possible."""
        if isinstance(data, Batch):
            self._collator.check(data)
            return data, data.fingerprint
        on_host = self._collator.on_host(data)
        return self._collator.place(on_host), on_host.fingerprint


def _denominator(state: TrainState) -> Any:
    """On the host wherever the ledger lies, so that an eager call has one signature."""
    return state.ledger.denominator if lifecycle.tracing() else np.float32(state.ledger.denominator)


def _check_settings(
    model: Any, optimizer: Any, max_grad_norm: Any, skip_grad_norm: Any, microbatch_tokens: Any, recompute: Any
) -> None:
    if not isinstance(model, Model):
        raise ConfigError(f"model: expected the result of jengine.load_model, got {model!r}")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ConfigError(f"optimizer: expected an Optax transformation such as optax.adamw(1e-5), got {optimizer!r}")
    for setting, limit in (("max_grad_norm", max_grad_norm), ("skip_grad_norm", skip_grad_norm)):
        if limit is not None:
            require_positive(setting, limit)
    if microbatch_tokens is not None:
        require_positive("microbatch_tokens", microbatch_tokens, integer=True)
    require_choice("recompute", recompute, POLICIES)
