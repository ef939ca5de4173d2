"""One optimizer step. It runs under plain jit, where a norm spans every shard."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jengine.batching.statistics import Statistic
from jengine.model import Architecture, Role, Tensors
from jengine.optim import hyperparameters
from jengine.optim.clip import clip_by_known_norm
from jengine.optim.normalize import divide, divide_by_weight_sum
from jengine.optim.rates import scale_by_name
from jengine.optim.scheduled import with_scheduled_overrides
from jengine.optim.skip import keep_if, skip_reason
from jengine.optim.trainable import on_trainable


class Update(NamedTuple):
    params: Tensors
    opt_state: Any
    grad_norm: jax.Array
    learning_rate: jax.Array | None
    skip_reason: jax.Array


class Chain:
    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        architecture: Architecture,
        max_grad_norm: float | None,
        skip_grad_norm: float | None,
        rate_scales: Mapping[str, float] | None = None,
    ) -> None:
        self._skip_grad_norm, self._trainable = skip_grad_norm, frozenset(architecture.trainable)
        self._derived = architecture.derived
        self._frozen = architecture.with_role(Role.FROZEN)
        # Named links keep their place in a checkpoint when others come or go.
        self._chain = optax.named_chain(
            ("normalize", divide_by_weight_sum()),
            ("clip", clip_by_known_norm(max_grad_norm)),
            ("optimizer", on_trainable(optimizer, architecture.trainable)),
            ("rates", scale_by_name({} if rate_scales is None else rate_scales, architecture)),
            *architecture.upkeep.links.items(),
        )

    def init(self, params: Tensors) -> Any:
        # Strongly typed copies: the state keeps its types from step to step, and shares no buffer with the weights.
        return jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype, copy=True), self._chain.init(params))

    def update(
        self,
        params: Tensors,
        opt_state: Any,
        gradients: Tensors,
        *,
        loss: jax.Array,
        weight_sum: jax.Array,
        statistics: dict[str, Statistic],
        maxima: Tensors,
        fault: jax.Array,
        overrides: Mapping[str, jax.Array],
    ) -> Update:
        grad_norm = optax.tree.norm(divide(gradients, weight_sum))
        known = {"value": loss, "weight_sum": weight_sum, "grad_norm": grad_norm, "statistics": statistics}
        known |= {"maxima": maxima, "trainable": self._trainable}
        overridden = hyperparameters.override(opt_state, overrides)
        updates, new_state = with_scheduled_overrides(
            lambda: self._chain.update(gradients, overridden, params, **known), overrides
        )
        learning_rate = hyperparameters.learning_rate(new_state)
        # A derived tensor's link gives its value: adding a difference would lose a small one after a large one.
        moved = optax.apply_updates(params, updates) | {name: updates[name] for name in self._derived}
        moved |= {name: params[name] for name in self._frozen}  # Adding 0 would turn -0.0 into 0.0.
        new = moved, hyperparameters.undo_override(new_state, opt_state, overrides)
        # A rate that is not finite spoils all of a tensor, so one entry of each shows it without another pass.
        finite = jnp.isfinite(jnp.stack([updates[name][(0,) * updates[name].ndim] for name in gradients])).all()
        reason = skip_reason(fault, grad_norm, weight_sum, finite, self._skip_grad_norm)
        params, opt_state = keep_if(reason != 0, (params, opt_state), new)
        return Update(params, opt_state, grad_norm, learning_rate, reason)
