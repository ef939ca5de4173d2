"""What the three verbs return. Each is a pytree, and nothing waits for the device until a value is read."""

import dataclasses
import functools

import jax
import numpy as np

from jengine.batching.batch import TokenOutputs, by_datum
from jengine.model.info import BatchInfo


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ForwardResult:
    """One call. `loss` is `loss_sum / weight_sum`, or 0 at weight 0; auxiliary losses are in `info`."""

    loss: jax.Array
    loss_sum: jax.Array
    weight_sum: jax.Array
    info: BatchInfo
    statistics: dict[str, jax.Array]  # The loss function's statistics of the whole call.
    token_outputs: TokenOutputs | None = dataclasses.field(repr=False)  # In the batch's layout. Read `outputs`.

    @functools.cached_property
    def outputs(self) -> list[dict[str, np.ndarray]]:
        """One dict for each of this process's Datums, in order and without padding. Empty with outputs=False."""
        return [] if self.token_outputs is None else by_datum(self.token_outputs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ForwardBackwardResult(ForwardResult):
    """As ForwardResult: it describes this call, not all that were accumulated."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OptimStepResult:
    """The calls whose gradient the step took, together."""

    loss: jax.Array
    weight_sum: jax.Array
    grad_norm: jax.Array  # Before clipping.
    learning_rate: jax.Array | None  # None unless the optimizer exposes it through optax.inject_hyperparams.
    skipped: jax.Array
    skip_reason: jax.Array  # A SkipReason.
    info: BatchInfo
