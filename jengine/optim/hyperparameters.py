"""Read and override the values that `optax.inject_hyperparams` exposes, wherever it sits in an optimizer."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jengine.errors import ConfigError, suggest


def check_overrides(opt_state: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides as float32 scalars, so that a new value or Python type compiles nothing."""
    exposed = {name for node in injected(opt_state) for name in node.hyperparams} if overrides else set()
    for name in overrides:
        if name not in exposed:
            hint = suggest(name, exposed) if exposed else "build the optimizer with optax.inject_hyperparams"
            raise ConfigError(f"optim_step: the optimizer exposes no hyperparameter {name!r}; {hint}")
    return {name: _scalar(name, value) for name, value in overrides.items()}


def override(opt_state: Any, overrides: Mapping[str, jax.Array]) -> Any:
    def change(node: Any) -> Any:
        values = {
            name: jnp.full_like(value, overrides[name]) if name in overrides else value
            for name, value in node.hyperparams.items()
        }
        return node._replace(hyperparams=values, inner_state=override(node.inner_state, overrides))

    return jax.tree.map(lambda node: change(node) if _is_injected(node) else node, opt_state, is_leaf=_is_injected)


def undo_override(opt_state: Any, before: Any, overrides: Mapping[str, jax.Array]) -> Any:
    def change(node: Any, old: Any) -> Any:
        if not _is_injected(node):
            return node
        values = node.hyperparams | {name: value for name, value in old.hyperparams.items() if name in overrides}
        return node._replace(
            hyperparams=values, inner_state=undo_override(node.inner_state, old.inner_state, overrides)
        )

    return jax.tree.map(change, opt_state, before, is_leaf=_is_injected)


def learning_rate(opt_state: Any) -> jax.Array | None:
    """The rate of the update that gave this state; the first, if there are several."""
    rates = [node.hyperparams["learning_rate"] for node in injected(opt_state) if "learning_rate" in node.hyperparams]
    return rates[0] if rates else None


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array) and value.ndim == 0:
        return value.astype(jnp.float32)
    if isinstance(value, int | float | np.integer | np.floating | np.ndarray) and np.ndim(value) == 0:
        with np.errstate(over="ignore"):
            if np.isfinite(scalar := np.float32(value)):
                return scalar
    raise ConfigError(f"optim_step: {name}: expected one finite number, got {value!r}")


def _is_injected(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "hyperparams") and hasattr(node, "inner_state")


def injected(opt_state: Any) -> list[Any]:
    """Every state of `inject_hyperparams`, outermost first."""
    outermost = filter(_is_injected, jax.tree.leaves(opt_state, is_leaf=_is_injected))
    return [found for node in outermost for found in (node, *injected(node.inner_state))]
