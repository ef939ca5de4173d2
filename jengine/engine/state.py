"""Everything that changes during training."""

import dataclasses
from typing import Any

import jax

from jengine.engine.lifecycle import AccumulationStatus
from jengine.engine.runtime import Runtime
from jengine.errors import ConfigError, LifecycleError
from jengine.model import Role, Tensors
from jengine.step.step import Totals


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GradAccumulator:
    """Sums over the calls since the last optimizer step. Nothing here is divided yet."""

    gradients: Tensors  # Of Σ weight · loss: float32, in the compute view.
    totals: Totals
    maxima: Tensors = dataclasses.field(default_factory=dict)  # Of the observed tensors, in the compute view.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TrainState:
    """A pytree of arrays. Read it through `engine.weights` and `engine.gradients`."""

    step: jax.Array  # Updates applied; a skipped step does not count.
    params: Tensors  # Float32 masters in the logical view, of every role but BASE.
    opt_state: Any
    compute: Tensors  # The copy of the weights that a call reads.
    accumulator: GradAccumulator
    status: AccumulationStatus
    # The auxiliary losses' gradient, while the loss has another divisor than theirs. See `programs.RESERVED_WEIGHTS`.
    auxiliary: Tensors = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return f"TrainState({len(self.params)} tensors)"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """What `engine.snapshot` gives: a copy of the weights that training can change, in the compute view."""

    compute: Tensors = dataclasses.field(repr=False)
    runtime: Runtime = dataclasses.field(repr=False, metadata={"static": True})


@dataclasses.dataclass(frozen=True, eq=False)
class Base:
    """What `engine.base` gives: a state's own arrays of the weights under LoRA, in the compute view."""

    compute: Tensors = dataclasses.field(repr=False)
    runtime: Runtime = dataclasses.field(repr=False)


def check_same_base(setting: str, lender: Runtime, borrower: Runtime) -> None:
    """Refuse unless the lender's frozen weights can stand for all of the borrower's."""
    one, other = lender.model, borrower.model
    held, needed = (x.architecture.with_role(Role.BASE) for x in (one, other))

    def same_values() -> bool:
        if held == needed:  # This checksum is kept, so the files are read once.
            return one.base_checksum == other.base_checksum
        return set(needed) <= set(held) and one.checksum(needed) == other.checksum(needed)

    if lender.layout.mesh != borrower.layout.mesh:
        raise ConfigError(f"{setting}: it lies on another mesh")
    for name in ("dtype", "quantize", "config"):
        if getattr(one, name) != getattr(other, name):
            raise ConfigError(f"{setting}: it belongs to a model that was loaded with another {name}")
    if not same_values():
        raise ConfigError(f"{setting}: it belongs to a model with other frozen weights")


def same_tensors(found: Tensors, expected: Tensors) -> bool:
    return found.keys() == expected.keys() and all(
        (found[name].shape, found[name].dtype) == (x.shape, x.dtype) for name, x in expected.items()
    )


def check_usable(state: Any, like: TrainState) -> None:
    """Refuse a state that was donated, or that belongs to another model, optimizer or mesh."""
    if not isinstance(state, TrainState):
        raise LifecycleError(
            f"expected a TrainState, got {type(state).__name__}; forward_backward and optim_step return (state, result)"
        )
    if not (same_tensors(state.params, like.params) and same_tensors(state.compute, like.compute)):
        raise LifecycleError("this state belongs to an engine with another model, compute type or pipeline")
    if state.accumulator.gradients.keys() != like.accumulator.gradients.keys():
        raise LifecycleError("this state belongs to an engine that trains other tensors")
    for leaf in (state.step, state.accumulator.totals.weight_sum):
        if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
            continue
        if leaf.is_deleted():
            raise LifecycleError(
                "this state was donated to an earlier call; use the state that call returned, "
                "or build the Engine with donate=False"
            )
        if getattr(leaf.sharding, "mesh", like.step.sharding.mesh) != like.step.sharding.mesh:  # type: ignore[attr-defined]
            raise LifecycleError("this state lies on another mesh; move it with save_checkpoint and load_checkpoint")
