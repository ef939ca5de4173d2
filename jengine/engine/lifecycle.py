"""The order of calls within an accumulation. Misuse raises in an eager call, and skips the step under a user's jit."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from jengine.errors import LifecycleError, require_positive, unboxed
from jengine.optim.skip import SkipReason

MAX_PLANNED_CALLS = 1024
# What the accumulated gradient is divided by: one of these, or a fixed positive number.
WEIGHT_SUM, CUSTOM_WEIGHT_SUM = 0.0, -1.0

_MESSAGES = {
    SkipReason.NO_CALLS: "optim_step: no forward_backward came before it",
    SkipReason.PLAN_MISMATCH: (
        "forward_backward: the Datums differ from call {calls} of the plan (counted from 0); "
        "pass the planned Datums, unchanged and in order, or call discard_gradients"
    ),
    SkipReason.PLAN_EXCEEDED: "forward_backward: the plan's {planned} call(s) are all done; call optim_step",
    SkipReason.PLAN_UNFINISHED: (
        "optim_step: only {calls} of the plan's {planned} call(s) are done; finish them or call discard_gradients"
    ),
    SkipReason.WINDOW_OPEN: (
        "begin_accumulation: an accumulation is open, with {calls} call(s) done and {planned} planned; "
        "call optim_step or discard_gradients first"
    ),
    SkipReason.MIXED_DENOMINATORS: (
        "forward_backward: the accumulated gradient is divided by {denominator}, and this call asks for another "
        "denominator; call optim_step or discard_gradients first"
    ),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AccumulationStatus:
    """The calls since the last optimizer step. Checkpoints hold these fields by name.

    Eager calls keep them in NumPy, so that checking them never waits for the device.
    """

    calls: Any
    planned: Any  # 0 when there is no plan.
    fault: Any  # The SkipReason of the first misuse.
    fingerprints: Any
    denominator: Any

    @classmethod
    def empty(cls) -> "AccumulationStatus":
        return cls(
            np.int32(0), np.int32(0), np.int32(0), np.zeros(MAX_PLANNED_CALLS, np.uint32), np.float32(WEIGHT_SUM)
        )


def tracing() -> bool:
    """Whether the caller is inside jit, scan or another JAX transformation."""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return current != jax.extend.core.get_opaque_trace_state()


def record_plan(status: AccumulationStatus, fingerprints: Sequence[np.uint32]) -> AccumulationStatus:
    status = _check(status, SkipReason.WINDOW_OPEN, lambda now: (now.calls > 0) | (now.planned > 0))
    padded = np.pad(np.array(fingerprints, np.uint32), (0, MAX_PLANNED_CALLS - len(fingerprints)))
    return dataclasses.replace(status, planned=np.array(len(fingerprints), np.int32), fingerprints=padded)


def as_denominator(given: Any) -> Any:
    if given is None:
        return WEIGHT_SUM
    if isinstance(given, jax.core.Tracer):
        return jnp.where(given > 0, given, jnp.inf)  # Nothing can raise here, and an infinite one skips the step.
    require_positive("denominator", number := unboxed(given))
    return number


def record_call(status: AccumulationStatus, fingerprint: Any, denominator: Any) -> AccumulationStatus:
    def differs(now: AccumulationStatus) -> Any:
        if tracing():
            return (now.planned > 0) & (jnp.take(now.fingerprints, now.calls, mode="clip") != fingerprint)
        return now.planned > 0 and now.fingerprints[now.calls] != np.asarray(fingerprint)

    status = _check(status, SkipReason.PLAN_EXCEEDED, lambda now: (now.planned > 0) & (now.calls >= now.planned))
    status = _check(status, SkipReason.PLAN_MISMATCH, differs)
    denominator = jnp.asarray(denominator, jnp.float32) if tracing() else np.float32(denominator)
    status = _check(
        status, SkipReason.MIXED_DENOMINATORS, lambda now: (now.calls > 0) & (now.denominator != denominator)
    )
    return dataclasses.replace(status, calls=status.calls + np.int32(1), denominator=denominator)


def step_fault(status: AccumulationStatus) -> Any:
    """The reason, if any, for which the lifecycle skips this step."""
    status = _check(status, SkipReason.PLAN_UNFINISHED, lambda now: now.calls < now.planned)
    return _check(status, SkipReason.NO_CALLS, lambda now: now.calls == 0).fault


def _check(
    status: AccumulationStatus, reason: SkipReason, misused: Callable[[AccumulationStatus], Any]
) -> AccumulationStatus:
    if tracing():
        fault = jnp.where((status.fault == 0) & misused(status), np.int32(reason), status.fault)
        return dataclasses.replace(status, fault=fault)
    status = jax.tree.map(np.asarray, status)
    if misused(status):
        kinds = {WEIGHT_SUM: "the sum of its weights", CUSTOM_WEIGHT_SUM: "its custom losses' weight_sum"}
        denominator = kinds.get(float(status.denominator), f"the fixed {status.denominator:g}")
        raise LifecycleError(
            _MESSAGES[reason].format(calls=status.calls, planned=status.planned, denominator=denominator)
        )
    return status
