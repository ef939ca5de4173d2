"""Cheap element-wise work that the backward pass does again."""

from collections.abc import Callable
from typing import Any

import jax


def keeping_inputs(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`function`, with only its inputs kept for the backward pass. Autodiff would keep float32 values in between."""

    def forward(*inputs: Any) -> tuple[jax.Array, Any]:
        return function(*inputs), inputs

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(forward, lambda inputs, cotangent: jax.vjp(function, *inputs)[1](cotangent))
    return wrapped
