"""When a step is skipped, and how."""

import enum
from typing import Any

import jax
import jax.numpy as jnp


class SkipReason(enum.IntEnum):
    NONE = 0
    NON_FINITE = 1
    GRAD_NORM = 2
    ZERO_WEIGHT = 3
    # Misuse under a user's jit, where nothing can raise.
    NO_CALLS = 4
    PLAN_MISMATCH = 5
    PLAN_EXCEEDED = 6
    PLAN_UNFINISHED = 7
    WINDOW_OPEN = 8
    MIXED_DENOMINATORS = 9


def skip_reason(
    fault: jax.Array, grad_norm: jax.Array, weight_sum: jax.Array, finite_update: jax.Array, limit: jax.Array
) -> jax.Array:
    cases = [
        (fault != 0, fault),
        (~jnp.isfinite(grad_norm) | ~jnp.isfinite(weight_sum), int(SkipReason.NON_FINITE)),
        (weight_sum <= 0, int(SkipReason.ZERO_WEIGHT)),
        (grad_norm > limit, int(SkipReason.GRAD_NORM)),
        (~finite_update, int(SkipReason.NON_FINITE)),
    ]
    return jnp.select([case for case, _ in cases], [jnp.int32(reason) for _, reason in cases], jnp.int32(0))


def keep_if(skipped: jax.Array, old: Any, new: Any) -> Any:
    """`old` if the step is skipped. XLA fuses a select into the update, where a `cond` would copy the state."""

    def choose(before: jax.Array, after: jax.Array) -> jax.Array:
        return jnp.where(skipped, before, after if after.dtype == before.dtype else after.astype(before.dtype))

    return jax.tree.map(choose, old, new)
