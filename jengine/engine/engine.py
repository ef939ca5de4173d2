"""The engine: three pure verbs over a TrainState, which are `forward`, `forward_backward` and `optim_step`."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, get_args

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jengine.batching.batch import Batch
from jengine.batching.shared import SharedDatums
from jengine.datum import Datum
from jengine.engine import custom, first_use, lifecycle
from jengine.engine.choices import log_choices
from jengine.engine.codec import StateCodec
from jengine.engine.lifecycle import MAX_PLANNED_CALLS, AccumulationStatus
from jengine.engine.programs import Programs, in_use
from jengine.engine.results import ForwardBackwardResult, ForwardResult, OptimStepResult
from jengine.engine.runtime import Kernels, Runtime
from jengine.engine.state import Base, Snapshot, TrainState, same_tensors
from jengine.errors import ConfigError, DatumError, LifecycleError, require_choice, require_optimizer, require_positive
from jengine.kernels import hopper
from jengine.losses import LossFn, cross_entropy
from jengine.model import Model, Tensors
from jengine.optim.chain import Chain, split_overrides
from jengine.parallel.collator import Collator
from jengine.parallel.context import Strategy
from jengine.parallel.group import Group, place, to_host
from jengine.parallel.layout import WeightLayout
from jengine.parallel.mesh import check_mesh, make_mesh
from jengine.planning.run import Run
from jengine.planning.search import with_fitting_tokens
from jengine.step import platform
from jengine.step.loss_call import as_pytree
from jengine.step.offload import Offload, as_offload
from jengine.step.stage import POLICIES, Recompute
from jengine.step.step import Step


class Engine:
    """Settings and compiled programs. It holds no training state, and its three verbs also work under `jax.jit`.

    On several processes, all make the same calls in the same order, each with its own Datums.

    Args:
        model: What `load_model` returned.
        optimizer: Any Optax transformation. Without one, `optim_step` is refused.
        mesh: From `make_mesh`. By default, FSDP over all devices.
        max_grad_norm: Clip the gradient to this global norm; None does not clip.
        skip_grad_norm: Skip a step whose norm, before clipping, is above this.
        microbatch_tokens: The most tokens in a micro-batch of one data shard. By default, what fits the memory and
            the longest Datum.
        packing: Whether Datums share a micro-batch end to end. False pads them, in buckets of length.
        donate: Whether a verb reuses the memory of the state passed in. Then only the returned state may be used.
        recompute: What the backward pass computes again: "none", "selective" (all but matrix products and attention)
            or "full".
        pipeline_chunks: Virtual stages on each pipeline stage. Above 1, the schedule is interleaved.
        context_strategy: How attention crosses context shards: "all_to_all", "all_gather" or "auto".
        learning_rate_scales: For patterns of tensor names, a factor on the optimizer's rate.
        offload: What waits in host memory between its uses: "optimizer" (its state, and the float32 master weights),
            "activations" (what the layers save for the backward pass), or a list of both.
        auxiliary_losses: False leaves the model's own losses, such as a router's balance loss, out of the gradient.
        reserved_bytes: Of each device's memory, what the default `microbatch_tokens` leaves to other uses.

    Raises:
        ConfigError: If a setting, or a combination of them, cannot work.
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
        offload: Offload | Collection[str] | None = (),
        auxiliary_losses: bool = True,
        reserved_bytes: int = 0,
    ) -> None:
        mesh = make_mesh() if mesh is None else mesh
        check_mesh(mesh)
        group = Group.of(mesh)
        _check_settings(model, optimizer, max_grad_norm, skip_grad_norm, microbatch_tokens, recompute)
        require_positive("pipeline_chunks", pipeline_chunks, integer=True)
        if reserved_bytes != 0:
            require_positive("reserved_bytes", reserved_bytes)
        require_choice("context_strategy", context_strategy, get_args(Strategy))
        on_host = as_offload(offload, mesh.shape["pipeline"])
        architecture = model.architecture
        layout = WeightLayout(architecture, mesh, model.dtype, int(pipeline_chunks))
        chain = None
        if optimizer is not None:
            chain = Chain(optimizer, architecture, max_grad_norm, skip_grad_norm, learning_rate_scales)

        use_hopper = hopper.read_switch()
        with hopper.switched(use_hopper):
            step = Step.build(
                model,
                layout,
                recompute,
                context_strategy,
                packing=packing,
                alone=group.alone,
                offload="activations" in on_host,
            )
            planner = step.planner(packing, None if microbatch_tokens is None else int(microbatch_tokens))
            totals, verdicts = first_use.probe(step, planner, group)

        options = platform.compiler_options(mesh, on_host - {"optimizer"}, layout)
        # jengine's own sampler and checkpoints work through these two. They are not part of the stable API.
        self.runtime = Runtime(model, layout, group, options, Kernels(use_hopper, verdicts), step.split.kernel)
        self._programs = Programs(
            self.runtime,
            step,
            chain,
            totals,
            donate,
            offload="optimizer" in on_host,
            auxiliary_losses=bool(auxiliary_losses),
        )
        self.codec = StateCodec(self.runtime, self._programs)

        if planner.budget is None and (limit := platform.memory_limit(mesh)):
            own_tokens = planner.default_tokens // step.split.shards
            settings = recompute, layout.chunks, step.split.strategy, own_tokens, step.split.kernel_for
            run = Run(model, mesh.shape, 1, 1, None, *settings, mesh.devices.flat[0].device_kind, on_host)
            room = min(group.gather(lambda: limit)) - int(reserved_bytes)
            run = with_fitting_tokens(run, room, moments=self._programs.moments)
            planner = dataclasses.replace(planner, default_tokens=run.default_tokens * step.split.shards)
        self._collator = Collator(mesh, group, planner, architecture.accepted)
        self._throttle = platform.Throttle(mesh)
        log_choices(self.runtime, step.split, recompute, planner.budget or planner.default_tokens)

    @property
    def model(self) -> Model:
        return self.runtime.model

    @property
    def mesh(self) -> Mesh:
        return self.runtime.layout.mesh

    @property
    def compiler_options(self) -> dict[str, Any]:
        """The XLA options of eager calls, and of `optim_step` where they differ. Pass them to your own `jax.jit`."""
        return dict(self._programs.options)

    def init(self, key: jax.Array | int | None = None, *, base: Base | None = None) -> TrainState:
        """Read the weights onto the mesh, and make the first state.

        Args:
            key: A JAX key or a seed for random weights, which a new adapter has too.
            base: Another state's `base`, to share in place of a second copy. Its adapter may be of another kind.
        """
        return self.codec.initial(key, base)

    def base(self, state: TrainState) -> Base:
        """The state's frozen weights under LoRA, for `init(base=)` and `load_checkpoint(base=)`. Nothing is copied."""
        self.codec.check(state)
        changing = self._programs.changing(state.compute)
        return Base({key: x for key, x in state.compute.items() if key not in changing}, self.runtime)

    def collate(self, datums: Sequence[Datum] | SharedDatums, like: Batch | None = None) -> Batch:
        """Check Datums, pack them into micro-batches and place those on the mesh.

        Args:
            datums: This process's samples, or those that all share.
            like: Another batch whose shapes to take, so that the two can be stacked.

        Raises:
            DatumError: If a Datum is malformed, or does not fit.
        """
        return self._collator.place(self._collator.on_host(datums, like))

    def forward(
        self,
        state: TrainState,
        data: Sequence[Datum] | SharedDatums | Batch,
        loss_fn: LossFn = cross_entropy,
        *,
        outputs: bool = True,
        adapter: bool = True,
        weights: Snapshot | None = None,
    ) -> ForwardResult:
        """Score the data, and change nothing.

        Args:
            state: Gives the weights.
            data: Datums, or under `jax.jit` the Batch that `collate` made of them.
            loss_fn: `(output, inputs)` to a loss for each token, as in `jengine.losses`.
            outputs: False drops the per-token outputs, so that the head skips tokens of weight 0.
            adapter: False scores with LoRA's base alone.
            weights: A `snapshot` to score with, in place of the state's own weights.
        """
        self.codec.check(state)
        switch: Any = adapter if isinstance(adapter, jax.core.Tracer) else np.bool_(bool(adapter))
        if self.model.lora is None and switch is not np.True_:
            raise ConfigError("forward: adapter=False needs a model that was loaded with lora")
        compute = state.compute
        if weights is not None:
            if not isinstance(weights, Snapshot) or not same_tensors(weights.compute, self._programs.changing(compute)):
                raise LifecycleError("forward: weights must be what this engine's snapshot(state) returned")
            compute = compute | weights.compute
        batch, _ = self._batch(data)
        result = self._programs.forward(compute, batch, as_pytree(loss_fn), switch, outputs=bool(outputs))
        self._throttle.after(result.loss)
        return result

    def forward_backward(
        self,
        state: TrainState,
        data: Sequence[Datum] | SharedDatums | Batch,
        loss_fn: LossFn = cross_entropy,
        *,
        outputs: bool = True,
        denominator: float | None = None,
    ) -> tuple[TrainState, ForwardBackwardResult]:
        """Add the gradient of Σ weight · loss over the data to the state's accumulator.

        Args:
            state: The state to add to.
            data: Datums, or under `jax.jit` the Batch that `collate` made of them.
            loss_fn: `(output, inputs)` to a loss for each token, as in `jengine.losses`.
            outputs: False drops the per-token outputs, so that the head skips tokens of weight 0.
            denominator: What `optim_step` divides the gradient by, in place of the sum of all the calls' weights.
                Every call of the step must give the same.

        Returns:
            The new state, and this call's loss and outputs.
        """
        self.codec.check(state)
        batch, fingerprint = self._batch(data)
        status = lifecycle.record_call(state.status, fingerprint, lifecycle.as_denominator(denominator))
        return self._accumulate(
            state, status, batch, as_pytree(loss_fn), outputs=bool(outputs), own_divisor=denominator is not None
        )

    def forward_backward_custom(
        self,
        state: TrainState,
        datums: Sequence[Datum] | SharedDatums,
        fn: custom.CustomFn,
        *,
        read: LossFn = custom.logprobs,
    ) -> tuple[TrainState, ForwardBackwardResult]:
        """Add the gradient of a loss that looks across Datums, such as DPO. It cannot run under `jax.jit`.

        Args:
            state: The state to add to.
            datums: This process's samples. With `SharedDatums`, `fn` gets the values of all, on every process.
            fn: `(datums, logprobs)` to `(loss_sum, weight_sum)`, and optionally a dict of sums to report.
                Make it with `losses.over_sequences`, or it compiles again for every new length.
            read: `(output, inputs)` to other per-token values, which `fn` gets in place of the log-probabilities.

        Returns:
            The new state, and this call's loss and outputs.
        """
        self.codec.check(state)
        if lifecycle.tracing():
            raise LifecycleError("forward_backward_custom cannot run under jit")
        custom.check_function(fn)
        batch = self.collate(datums)
        reading = custom.Reading(as_pytree(read))
        status = lifecycle.record_call(state.status, batch.fingerprint, lifecycle.CUSTOM_WEIGHT_SUM)
        scored = self.forward(state, batch, reading)
        weights, values = reading.split(scored.outputs)
        sums, means, with_cotangents = custom.differentiate(fn, datums, weights, values, self.runtime.group)
        batch = self.collate(with_cotangents)
        state, result = self._accumulate(state, status, batch, reading, outputs=False, own_divisor=True, sums=sums)
        token_outputs = reading.values_only(scored.token_outputs)
        return state, dataclasses.replace(result, statistics=means, token_outputs=token_outputs)

    def optim_step(self, state: TrainState, **hyperparameters: Any) -> tuple[TrainState, OptimStepResult]:
        """Divide the accumulated gradient, clip it, update the weights, and clear the accumulator.

        Args:
            state: A state that at least one `forward_backward` has added to.
            **hyperparameters: For this step only, values of what `optax.inject_hyperparams` exposes, such as
                `learning_rate`. Unless the optimizer exposes that name, `max_grad_norm` replaces the Engine's.

        Returns:
            The new state, and the step's loss and gradient norm. A step that is `skipped` changes no weight.
        """
        self.codec.check(state)
        programs = self._programs
        expected = programs.abstract_state.opt_state
        if expected is None:
            raise LifecycleError("optim_step: this Engine was built without an optimizer")
        if jax.tree.structure(state.opt_state) != jax.tree.structure(expected):  # type: ignore[operator]
            raise LifecycleError("optim_step: this state belongs to an engine with another optimizer")
        overrides, settings = split_overrides(expected, hyperparameters, programs.optimizer_settings)
        fault = lifecycle.step_fault(state.status)
        replaced = state.step, state.params, state.opt_state, programs.changing(state.compute), state.accumulator
        (step, params, opt_state, compute, accumulator), result = programs.optim_step(
            *replaced, state.auxiliary, _denominator(state), fault, overrides, settings
        )
        status = self._empty_status(state)
        auxiliary = programs.cleared(state.auxiliary)
        return TrainState(step, params, opt_state, state.compute | compute, accumulator, status, auxiliary), result

    def begin_accumulation(self, state: TrainState, windows: Sequence[Sequence[Datum] | SharedDatums]) -> TrainState:
        """Declare the calls of the next step, so that other calls are refused. It changes no result.

        Args:
            state: A state with nothing accumulated.
            windows: The Datums of each `forward_backward`, in order.
        """
        self.codec.check(state)
        if not isinstance(windows, Sequence) or not 0 < len(windows) <= MAX_PLANNED_CALLS:
            found = len(windows) if isinstance(windows, Sequence) else type(windows).__name__
            raise LifecycleError(f"begin_accumulation: expected a list of 1 to {MAX_PLANNED_CALLS} calls, got {found}")
        fingerprints = []
        for number, datums in enumerate(windows):
            try:
                fingerprints.append(self._collator.fingerprint(datums))
            except DatumError as error:
                raise DatumError(f"begin_accumulation: call {number}: {error}") from None
        return dataclasses.replace(state, status=lifecycle.record_plan(state.status, fingerprints))

    def discard_gradients(self, state: TrainState) -> TrainState:
        """The state without what it has accumulated: gradients, statistics and any declared calls."""
        self.codec.check(state)
        status = self._empty_status(state)
        accumulator = self._programs.clear(state.accumulator)
        auxiliary = self._programs.cleared(state.auxiliary)
        return dataclasses.replace(state, accumulator=accumulator, status=status, auxiliary=auxiliary)

    def snapshot(self, state: TrainState) -> Snapshot:
        """A copy of the state's weights for `forward(weights=)` and `Request(weights=)`. Later steps leave it as it is.

        It is in the compute type. Under LoRA it leaves out the base, and so costs little more than the adapter.
        """
        self.codec.check(state)
        return Snapshot(self._programs.copy(self._programs.changing(state.compute)), self.runtime)

    def weights(self, state: TrainState) -> dict[str, np.ndarray]:
        """Float32 copies of the state's weights on the host, under the checkpoint's tensor names."""
        architecture = self.model.architecture
        names = (name for name in architecture.tensors if name not in architecture.derived)
        return self._as_stored(names, self.codec.reader(state))

    def gradients(self, state: TrainState) -> dict[str, np.ndarray]:
        """The accumulated gradient of each trained tensor, named as in `weights`: divided, and not yet clipped."""
        self.codec.check(state)
        tensors = self.codec.gradients(state)
        # Emptied as it is read, so that a model's gradient is not held twice.
        return self._as_stored(list(tensors), lambda name: to_host(tensors.pop(name)))

    def compile_step(self, batch: Batch, *, outputs: bool = True) -> jax.stages.Compiled:
        """The program of an eager `forward_backward` with cross-entropy, to inspect. Not part of the stable API."""
        return self._programs.compile_forward_backward(batch, outputs=outputs)

    def compile_optim_step(self) -> jax.stages.Compiled:
        """The program of an eager `optim_step` without overrides. Not part of the stable API."""
        return self._programs.compile_optim_step()

    def _accumulate(
        self,
        state: TrainState,
        status: AccumulationStatus,
        batch: Batch,
        loss_fn: LossFn,
        *,
        outputs: bool,
        own_divisor: bool,
        sums: Tensors | None = None,
    ) -> tuple[TrainState, ForwardBackwardResult]:
        programs = self._programs
        # Auxiliary losses are divided by the weight sum, which is known only at the step. Where the loss has its own
        # divisor, they therefore get a second pass and a second accumulator.
        second_pass = own_divisor and programs.has_auxiliary
        in_first_pass = programs.auxiliary_losses and not second_pass
        accumulator, result = programs.forward_backward(
            state.compute, state.accumulator, batch, loss_fn, sums or {}, outputs=outputs, auxiliary=in_first_pass
        )
        auxiliary = state.auxiliary
        if second_pass:
            auxiliary = auxiliary if in_use(auxiliary) else programs.zero_gradients()
            auxiliary = programs.auxiliary_backward(state.compute, auxiliary, batch)
        self._throttle.after(result.loss)
        return dataclasses.replace(state, accumulator=accumulator, status=status, auxiliary=auxiliary), result

    def _as_stored(self, names: Iterable[str], read: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
        return {stored: x for name in names for stored, x in self.model.as_stored(name, read(name)).items()}

    def _empty_status(self, state: TrainState) -> AccumulationStatus:
        """On the device if a user's jit left the last one there, so that it need not compile again."""
        empty = AccumulationStatus.empty()
        on_device = isinstance(state.status.calls, jax.Array) and not lifecycle.tracing()
        return place(empty, self._programs.shardings.step) if on_device else empty

    def _batch(self, data: Sequence[Datum] | SharedDatums | Batch) -> tuple[Batch, Any]:
        """The batch on the mesh, and its fingerprint, from the host where possible."""
        if isinstance(data, Batch):
            self._collator.check(data)
            return data, data.fingerprint
        on_host = self._collator.on_host(data)
        return self._collator.place(on_host), on_host.fingerprint


def _denominator(state: TrainState) -> Any:
    """On the host wherever the status lies, so that an eager call has one signature."""
    return state.status.denominator if lifecycle.tracing() else np.float32(state.status.denominator)


def _check_settings(
    model: Any, optimizer: Any, max_grad_norm: Any, skip_grad_norm: Any, microbatch_tokens: Any, recompute: Any
) -> None:
    if not isinstance(model, Model):
        raise ConfigError(f"model: expected the result of jengine.load_model, got {model!r}")
    if optimizer is not None:
        require_optimizer(optimizer)
    for setting, limit in (("max_grad_norm", max_grad_norm), ("skip_grad_norm", skip_grad_norm)):
        if limit is not None:
            require_positive(setting, limit)
    if microbatch_tokens is not None:
        require_positive("microbatch_tokens", microbatch_tokens, integer=True)
    require_choice("recompute", recompute, POLICIES)
