"""Everything that changes during training."""

import dataclasses
from typing import Any

import jax

from jengine.engine.lifecycle import Ledger
from jengine.errors import LifecycleError
from jengine.model import Tensors
from jengine.step.step import Totals


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """The calls since the last optimizer step: the float32 gradient of Σ w·loss in the compute view, and the totals."""

    gradients: Tensors
    totals: Totals
    maxima: Tensors = dataclasses.field(default_factory=dict)  # Of the observed tensors, in the compute view.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TrainState:
    """A pytree of arrays. Read it through `engine.weights` and `engine.gradients`."""

    step: jax.Array  # Updates applied; a skipped step does not count.
    params: Tensors  # Float32 masters in the logical view, of all but the fixed tensors.
    opt_state: Any
    compute: Tensors  # The copy of the weights that the step reads.
    window: Window
    ledger: Ledger
    # The auxiliary losses' gradient, where the window has another denominator. A large model makes it on demand.
    auxiliary: Tensors = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return f"TrainState({len(self.params)} tensors)"


def check_usable(state: Any, like: TrainState) -> None:
    """Refuse a state that was donated, or that belongs to another model, optimizer or mesh."""
    if not isinstance(state, TrainState):
        raise LifecycleError(
            f"expected a TrainState, got {type(state).__name__}; forward_backward and optim_step return (state, result)"
        )
    for found, expected in ((state.params, like.params), (state.compute, like.compute)):
        if found.keys() != expected.keys() or any(
            (found[name].shape, found[name].dtype) != (x.shape, x.dtype) for name, x in expected.items()
        ):
            raise LifecycleError("this state belongs to an engine with another model, compute type or pipeline")
    if state.window.gradients.keys() != like.window.gradients.keys():
        raise LifecycleError("this state belongs to an engine that trains other tensors")
    for leaf in (state.step, state.window.totals.weight_sum):
        if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
            continue
        if leaf.is_deleted():
            raise LifecycleError(
                "this state was donated to an earlier call; use the state that call returned, "
                "or build the Engine with donate=False"
            )
        if getattr(leaf.sharding, "mesh", like.step.sharding.mesh) != like.step.sharding.mesh:  # type: ignore[attr-defined]
            raise LifecycleError("this state lies on another mesh; move it with save_checkpoint and load_checkpoint")
