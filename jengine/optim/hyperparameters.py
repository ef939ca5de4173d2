"""Read and override the values that `optax.inject_hyperparams` exposes, wherever it sits in an optimizer."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jengine.errors import ConfigError, suggest


def check_overrides(opt_state: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides as float32 scalars, so that a new value or Python type compiles nothing."""
    if not overrides:
        return {}
    exposed = exposed_names(opt_state)
    for name in overrides:
        if name not in exposed:
            hint = suggest(name, exposed) if exposed else "build the optimizer with optax.inject_hyperparams"
            raise ConfigError(f"optim_step: the optimizer exposes no hyperparameter {name!r}; {hint}")
    return {name: _scalar(name, value) for name, value in overrides.items()}


def exposed_names(opt_state: Any) -> set[str]:
    return {name for node in injected(opt_state) for name in node.hyperparams}


def override(opt_state: Any, overrides: Mapping[str, jax.Array]) -> Any:
    def change(path: jax.tree_util.KeyPath, value: Any) -> Any:
        name = _hyperparameter_at(path)
        return jnp.full_like(value, overrides[name]) if name in overrides else value

    return jax.tree.map_with_path(change, opt_state)


def undo_override(opt_state: Any, before: Any, overrides: Mapping[str, jax.Array]) -> Any:
    return jax.tree.map_with_path(
        lambda path, new, old: old if _hyperparameter_at(path) in overrides else new, opt_state, before
    )


def learning_rate(opt_state: Any) -> jax.Array | None:
    """The rate of the update that gave this state; the first, if there are several."""
    rates = [node.hyperparams["learning_rate"] for node in injected(opt_state) if "learning_rate" in node.hyperparams]
    return rates[0] if rates else None


def injected(opt_state: Any) -> list[Any]:
    """Every state of `inject_hyperparams`, outermost first."""

    def is_injected(node: Any) -> bool:
        return isinstance(node, optax.InjectStatefulHyperparamsState)

    outermost = filter(is_injected, jax.tree.leaves(opt_state, is_leaf=is_injected))
    return [found for node in outermost for found in (node, *injected(node.inner_state))]


def _hyperparameter_at(path: jax.tree_util.KeyPath) -> Any:
    """The name of the hyperparameter that this leaf of the state holds, or None."""
    match path:
        case (*_, jax.tree_util.GetAttrKey(name="hyperparams"), jax.tree_util.DictKey(key=name)):
            return name
    return None


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array) and value.ndim == 0:
        return value.astype(jnp.float32)
    if isinstance(value, int | float | np.integer | np.floating | np.ndarray) and np.ndim(value) == 0:
        with np.errstate(over="ignore"):
            if np.isfinite(scalar := np.float32(value)):
                return scalar
    raise ConfigError(f"optim_step: {name}: expected one finite number, got {value!r}")
