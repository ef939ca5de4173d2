"""Keep arrays in host memory between their uses."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jengine.errors import ConfigError, require_choice
from jengine.step.saved import Saved

Offload = Literal["optimizer", "activations"]
HOST = "pinned_host"  # The kind of memory in a sharding.


def as_offload(given: Any, stages: int) -> frozenset[str]:
    """The Engine's `offload`, checked."""
    kinds = () if given is None else (given,) if isinstance(given, str) else given
    if not isinstance(kinds, Iterable):
        raise ConfigError(f"offload: expected 'optimizer', 'activations' or a list of both, got {given!r}")
    kinds = list(kinds)
    for kind in kinds:
        require_choice("offload", kind, get_args(Offload))
    if "activations" in kinds and stages > 1:
        raise ConfigError(
            "offload: a pipeline keeps its activations on the device, in a ring buffer; "
            "use the context or data axis in its place, or offload only the optimizer"
        )
    return frozenset(kinds)


def worth_moving(x: Any) -> bool:
    """Vectors and scalars take little room, and each copy has a fixed cost."""
    return x.ndim > 1


def to_host(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.device_put(x, jax.memory.Space.Host) if worth_moving(x) else x, tree)


def to_device(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.device_put(x, jax.memory.Space.Device) if worth_moving(x) else x, tree)


def fetch(x: jax.Array) -> jax.Array:
    """An array on its devices. It takes a program, since on JAX 0.12's CPUs `device_put` refuses a host's layout."""
    if x.sharding.memory_kind != HOST:
        return x
    return jax.jit(to_device, out_shardings=x.sharding.with_memory_kind("device"))(x)


def saving_on_host(function: Callable[[Any, Any], Any], hidden: Any, shared: Any) -> Any:
    """`function(hidden, shared)`. What it saves for its backward pass waits on the host, but for `shared` itself."""

    def forward(*primals: Any) -> tuple[Any, Any]:
        hidden, shared = custom_vjp_primal_tree_values(primals)

        def differentiable(shared: Any, hidden: Any) -> tuple[Any, Any]:
            def of_varying(varying: Any) -> Any:
                return function(*jax.tree.map(lambda x, new: x if new is None else new, inputs, varying))

            # Only inputs that need a gradient get one. The others, such as the weights, stay constants.
            inputs = hidden, shared
            output, pull_back = jax.vjp(
                of_varying, jax.tree.map(lambda x, p: x if p.perturbed else None, inputs, primals)
            )
            return pull_back, output

        saved, output = Saved.record(differentiable, shared, hidden)
        # The copies run beside this part and end with it. XLA would otherwise put them off until the backward pass.
        output, saved = lax.optimization_barrier((output, to_host(saved)))
        return output, (saved, shared)

    def backward(residuals: Any, d_output: Any) -> Any:
        saved, shared = residuals
        return to_device(saved).pull_back(shared)(jax.tree.map(_instantiated, d_output))[0]

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(forward, backward, symbolic_zeros=True)
    return wrapped(hidden, shared)


def _instantiated(gradient: Any) -> Any:
    if not isinstance(gradient, SymbolicZero):
        return gradient
    if gradient.dtype == jax.dtypes.float0:
        return np.zeros(gradient.shape, gradient.dtype)
    return jnp.zeros(gradient.shape, gradient.dtype)
