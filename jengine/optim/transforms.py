"""The Optax transforms that stand before and after the user's optimizer."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jengine.errors import ConfigError, require_positive
from jengine.model import Architecture, Tensors
from jengine.model.patterns import matching


def clip_by_known_norm() -> optax.GradientTransformationExtraArgs:
    """Clip by the norm that the step has already taken. `optax.clip_by_global_norm` would take it again."""

    def update(
        updates: Tensors, state: Any, params: Any, *, grad_norm: jax.Array, max_grad_norm: jax.Array | None, **_: Any
    ) -> Any:
        if max_grad_norm is None:
            return updates, state
        return optax.tree.scale(max_grad_norm / jnp.maximum(grad_norm, max_grad_norm), updates), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)


def on_trainable(
    optimizer: optax.GradientTransformation, names: Collection[str]
) -> optax.GradientTransformationExtraArgs:
    """Run `optimizer` on these tensors alone. The others get no moments, no weight decay and an update of zero."""
    optimizer = optax.with_extra_args_support(optimizer)

    def select(params: Tensors) -> Tensors:
        return {name: params[name] for name in names}

    def update(updates: Tensors, state: Any, params: Tensors, *, optimizer_args: Mapping[str, Any], **_: Any) -> Any:
        updates, state = optimizer.update(updates, state, select(params), **optimizer_args)
        return {name: updates[name] if name in updates else jnp.zeros_like(x) for name, x in params.items()}, state

    return optax.GradientTransformationExtraArgs(lambda params: optimizer.init(select(params)), update)


def scale_by_name(scales: Any, architecture: Architecture) -> optax.GradientTransformation:
    """Scale each tensor's update, and so its learning rate, by the factor of the first pattern that fits its name."""
    setting = "learning_rate_scales"
    if not isinstance(scales, Mapping):
        raise ConfigError(f"{setting}: expected a dict such as {{'visual': 0.1}}, got {scales!r}")
    factors: dict[str, float] = {}
    for pattern, factor in scales.items():
        require_positive(f"{setting}[{pattern!r}]", factor)
        names = matching(setting, pattern, architecture).intersection(architecture.trainable) - factors.keys()
        if not names:
            raise ConfigError(f"{setting}: {pattern!r} matches only tensors that are frozen or fit an earlier pattern")
        factors |= dict.fromkeys(sorted(names), float(factor))
    return optax.stateless(lambda updates, _: updates | {name: x * updates[name] for name, x in factors.items()})
