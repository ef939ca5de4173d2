"""One optimizer step. It runs under plain jit, where a norm spans every shard."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jengine.batching.statistics import Statistic
from jengine.errors import require_positive, unboxed
from jengine.model import Architecture, Role, Tensors
from jengine.optim import hyperparameters
from jengine.optim.normalize import divide, divide_by_weight_sum
from jengine.optim.scheduled import with_scheduled_overrides
from jengine.optim.skip import keep_if, skip_reason
from jengine.optim.transforms import clip_by_known_norm, on_trainable, scale_by_name

# Above any norm that float32 can compute. It is a number, so that an override of None runs the same program.
_NO_CLIP = 2.0**100


class TunableOptimizer(NamedTuple):
    """An Optax optimizer whose `update` takes the numbers in `extra_args` as keywords, so that they can be traced."""

    init: optax.TransformInitFn
    update: optax.TransformUpdateExtraArgsFn
    extra_args: dict[str, Any]


class Settings(NamedTuple):
    """The numbers that the compiled step takes as arguments, so that other values compile nothing."""

    max_grad_norm: Any
    skip_grad_norm: Any
    extra_args: dict[str, Any]


def split_overrides(opt_state: Any, given: Mapping[str, Any], settings: Any) -> tuple[dict[str, Any], Settings]:
    """What `optim_step` was given, as the optimizer's own hyperparameters and the step's `Settings`."""
    own = dict(given)
    if "max_grad_norm" in own and "max_grad_norm" not in hyperparameters.exposed_names(opt_state):
        settings = settings._replace(max_grad_norm=_clip_norm(own.pop("max_grad_norm")))
    return hyperparameters.check_overrides(opt_state, own), settings


def _clip_norm(given: Any) -> Any:
    if isinstance(given, jax.core.Tracer):
        return jnp.minimum(given.astype(jnp.float32), _NO_CLIP)
    norm = _NO_CLIP if given is None else unboxed(given)
    require_positive("optim_step: max_grad_norm", norm)
    return np.float32(min(norm, _NO_CLIP))


class Update(NamedTuple):
    params: Tensors
    opt_state: Any
    grad_norm: jax.Array
    learning_rate: jax.Array | None
    skip_reason: jax.Array


class Chain:
    """Normalise the gradient, clip it, run the optimizer, and then the model's own transforms."""

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        architecture: Architecture,
        max_grad_norm: float | None,
        skip_grad_norm: float | None,
        rate_scales: Mapping[str, float] | None = None,
    ) -> None:
        extra_args = {}
        if isinstance(optimizer, TunableOptimizer):
            extra_args = optimizer.extra_args
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        self.settings = Settings(
            max_grad_norm=None if max_grad_norm is None else np.float32(max_grad_norm),
            skip_grad_norm=np.float32(np.inf if skip_grad_norm is None else skip_grad_norm),
            extra_args=extra_args,
        )
        self._trainable = frozenset(architecture.trainable)
        self._derived = architecture.derived
        self._frozen = architecture.with_role(Role.FROZEN)
        # Checkpoints store the state under these names, so they must not change.
        self._chain = optax.named_chain(
            ("normalize", divide_by_weight_sum()),
            ("clip", clip_by_known_norm()),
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
        settings: Settings,
        streamed: bool = False,
    ) -> Update:
        """`gradients` are sums, which `weight_sum` divides. A skipped step changes nothing.

        Where the calls gave a `denominator`, `weight_sum` holds it.
        A state that is `streamed` from the host is too large to be on the device at once.
        """
        grad_norm = optax.tree.norm(divide(gradients, weight_sum))
        update = functools.partial(
            with_scheduled_overrides(self._chain, overrides),
            gradients,
            value=loss,
            weight_sum=weight_sum,
            grad_norm=grad_norm,
            max_grad_norm=settings.max_grad_norm,
            optimizer_args={"value": loss, **settings.extra_args},
            statistics=statistics,
            maxima=maxima,
            trainable=self._trainable,
        )
        overridden = hyperparameters.override(opt_state, overrides)
        updates, new_state = update(overridden, params)
        learning_rate = hyperparameters.learning_rate(new_state)
        new_state = hyperparameters.undo_override(new_state, opt_state, overrides)

        new_params = optax.apply_updates(params, updates)
        # A derived tensor's update is its new value. Adding a difference would round a small value after a large one.
        new_params |= {name: updates[name] for name in self._derived}
        new_params |= {name: params[name] for name in self._frozen}  # Adding 0 would turn -0.0 into 0.0.

        # A rate that is not finite spoils every entry of an update, so it is enough to check the first.
        # Every tensor's step waits for this answer, so it must not wait for a streamed one.
        checked = update(*self._stand_ins(overridden, params))[0] if streamed else updates
        first_entries = jnp.stack([checked[name][(0,) * checked[name].ndim] for name in gradients])
        reason = skip_reason(fault, grad_norm, weight_sum, jnp.isfinite(first_entries).all(), settings.skip_grad_norm)
        params, opt_state = keep_if(reason != 0, (params, opt_state), (new_params, new_state))
        return Update(params, opt_state, grad_norm, learning_rate, reason)

    def _stand_ins(self, opt_state: Any, params: Tensors) -> tuple[Any, Tensors]:
        """The state and the weights, with constants for their matrices: weights of one, and their first state."""

        def choose(real: jax.Array, constant: jax.Array) -> jax.Array:
            return constant if real.ndim > 1 else real

        ones = {name: jnp.ones(x.shape, x.dtype) for name, x in params.items()}
        return jax.tree.map(choose, (opt_state, params), (self.init(ones), ones))
