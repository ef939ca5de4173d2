"""A TrainState to and from named arrays in the logical view, which are the same on every mesh."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jengine.engine.lifecycle import AccumulationStatus
from jengine.engine.programs import Programs, in_use
from jengine.engine.runtime import Runtime
from jengine.engine.state import Base, GradAccumulator, Snapshot, TrainState, check_same_base, check_usable
from jengine.engine.weights import as_key, base_view, initial_tensor
from jengine.errors import ConfigError, LifecycleError
from jengine.kernels.quantise import dequantise
from jengine.model import Role, Tensors
from jengine.parallel.group import place, to_host
from jengine.step import offload


class StateCodec:
    """The only maker of a new TrainState. Every process takes part in each method.

    The items' names, and the paths within them, are those of checkpoint format 1:

    - `step`, `optimizer`, and the masters as `weights` and `derived`;
    - `base`, the tensors that have no master, unless they are the base of an adapter and its files can give them again;
      a quantised one is saved as its words;
    - in the middle of an accumulation, `window`, `auxiliary` and `maxima`.
    """

    def __init__(self, runtime: Runtime, programs: Programs) -> None:
        self._runtime = runtime
        self._programs = programs
        self._model = runtime.model
        self._layout = runtime.layout
        self._base = self._model.architecture.with_role(Role.BASE)
        self._saves_base = self._model.source is None or self._model.lora is None

    def check(self, state: Any) -> None:
        """Refuse a state that was donated, or that belongs to another model or mesh."""
        check_usable(state, self._programs.abstract_state)

    def initial(self, key: Any, base: Base | None = None) -> TrainState:
        shared = self._shared(base)
        with self._reading(key) as read:
            derived = self._model.architecture.derived
            # Each goes to its place as it is read, since offloaded masters may not fit the devices all at once.
            homes = self._programs.shardings.params
            weights = {name: jax.device_put(read(name), homes[name]) for name in homes if name not in derived}
            return self._assemble({"weights": weights}, shared or base_view(self._layout, read))

    def from_items(self, items: Mapping[str, Any], base: Base | None = None) -> TrainState:
        """Any item but `weights` may be missing, and then starts afresh. A saved base wins over a shared one."""
        shared = self._shared(base)
        with self._reading(None) as reread:
            if "base" in items:
                return self._assemble(items, base_view(self._layout, items["base"].__getitem__))
            return self._assemble(items, shared or base_view(self._layout, reread))

    def snapshot_from(self, items: Mapping[str, Any]) -> Snapshot:
        return Snapshot(self._programs.compute_copy(items["weights"] | items["derived"]), self._runtime)

    def to_items(self, state: TrainState) -> dict[str, Any]:
        programs = self._programs
        items: dict[str, Any] = {"step": state.step, "optimizer": state.opt_state, **self._masters(state)}
        if self._saves_base:
            like = self._layout.abstract_tensors()
            items["base"] = {name: self._held({}, state.compute, name).astype(like[name].dtype) for name in self._base}
        if state.status.calls or state.status.planned:
            accumulator = state.accumulator
            items["window"] = {
                "gradients": programs.gradient_sums(accumulator.gradients),
                "totals": accumulator.totals,
                "ledger": place(state.status, programs.shardings.status),
            }
            if in_use(state.auxiliary):
                items["auxiliary"] = programs.gradient_sums(state.auxiliary)
            if accumulator.maxima:
                items["maxima"] = programs.maxima(accumulator.maxima)
        return items

    def abstract_items(self) -> dict[str, Any]:
        """The shapes and shardings of every item that `to_items` may give."""
        like, layout = self._programs.abstract_state, self._layout
        gradients = self._programs.abstract_sums(layout.trainable)
        items = {
            **self._masters(like),
            "step": like.step,
            "optimizer": like.opt_state,
            "window": {"gradients": gradients, "totals": like.accumulator.totals, "ledger": like.status},
            "auxiliary": gradients,
            "maxima": self._programs.abstract_sums(layout.observed),
        }
        if self._saves_base:
            tensors = layout.abstract_tensors()
            base = {name: tensors[name] for name in self._base}
            items["base"] = {
                name: x.update(sharding=layout.logical_sharding(x.shape, name)) for name, x in base.items()
            }
        return items

    def reader(self, state: TrainState) -> Callable[[str], np.ndarray]:
        """Gives a float32 copy of the weight of a name, on the host."""
        self.check(state)

        def read(name: str) -> np.ndarray:
            spec, held = self._layout.tensors[name], to_host(self._held(state.params, state.compute, name))
            if spec.form is None:
                return held.astype(np.float32, copy=False)
            return dequantise(spec.form, spec.shape, held, self._layout.dtype)

        return read

    def gradients(self, state: TrainState) -> Tensors:
        """The normalised gradients, on the mesh. It reads none of the state's weights."""
        return self._programs.gradients(state.accumulator, state.auxiliary, np.float32(state.status.denominator))

    @contextlib.contextmanager
    def _reading(self, key: Any) -> Iterator[Callable[[str], jax.Array]]:
        """Gives a reader of the model's first weights. Then every process raises, if one read a damaged tensor."""
        faults: list[ConfigError] = []
        yield functools.partial(initial_tensor, self._model, self._layout, as_key(key), faults)

        def check() -> None:
            if faults:
                raise faults[0]

        if self._model.source is not None:
            self._runtime.group.together(check)

    def _shared(self, base: Base | None) -> Tensors:
        """This engine's part of another state's base."""
        if base is None:
            return {}
        if not isinstance(base, Base):
            raise ConfigError(f"base: expected what engine.base(state) returned, got {type(base).__name__}")
        check_same_base("base", base.runtime, self._runtime)
        own = {key: at for key, at in self._layout.placements.items() if at.spec.role is Role.BASE}
        if any(base.runtime.layout.placements.get(key) != at for key, at in own.items()):
            raise ConfigError("base: its layers lie in other places; give both the same pipeline_chunks and freeze")
        if any(x.is_deleted() for x in base.compute.values()):
            raise LifecycleError("base: its state was donated to a jit of your own")
        return {key: base.compute[key] for key in own}

    def _assemble(self, items: Mapping[str, Any], base: Tensors) -> TrainState:
        programs = self._programs
        params = items["weights"] | (items.get("derived") or self._first_derived(items["weights"], base))
        # On the device, as a user's jit returns them, so that its second call compiles nothing.
        step, status = place((np.int32(0), AccumulationStatus.empty()), programs.shardings.step)
        if "step" in items:
            step, opt_state = items["step"], items["optimizer"]
            saved = None
            if window := items.get("window"):
                saved = GradAccumulator(window["gradients"], window["totals"], items.get("maxima", {}))
                status = window["ledger"]
            compute, accumulator = programs.resume(params, saved)
        else:
            opt_state, compute, accumulator = programs.start(params)
        auxiliary = programs.to_accumulator(items["auxiliary"]) if "auxiliary" in items else programs.empty_auxiliary()
        return TrainState(step, params, opt_state, compute | base, accumulator, status, auxiliary)

    def _first_derived(self, weights: Tensors, base: Tensors) -> Tensors:
        layout = self._layout

        def read(name: str) -> jax.Array:
            spec, held = layout.tensors[name], self._held(weights, base, name)
            return held if spec.form is None else spec.form.decode(held, *spec.shape[-2:]).astype(layout.dtype)

        with self._runtime.kernels.in_force():
            values = self._model.architecture.upkeep.derive(layout.mesh, layout.dtype, read)
        return {name: place(x, self._programs.shardings.params[name]) for name, x in values.items()}

    def _masters(self, state: TrainState) -> dict[str, Tensors]:
        derived = self._model.architecture.derived
        weights = {name: x for name, x in state.params.items() if name not in derived}
        return {"weights": weights, "derived": {name: state.params[name] for name in derived}}

    def _held(self, params: Tensors, compute: Tensors, name: str) -> jax.Array:
        """On the devices, wherever the masters lie."""
        if name in params:
            return offload.fetch(params[name])
        return self._layout.copies[name][0].read(compute)
