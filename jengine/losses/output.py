"""The first argument of a loss function."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jengine.errors import DatumError
from jengine.kernels.logprobs import target_logprobs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ModelOutput:
    """The model's output for a flat chunk of n tokens. What a loss does not read is never computed."""

    hidden: jax.Array  # [n, width] in the compute type, after the final norm.
    logits: jax.Array  # [n, vocabulary] in float32.
    target_tokens: jax.Array | None

    @property
    def logprobs(self) -> jax.Array:
        """[n]: the log-probability of `target_tokens`; 0 where the target is negative."""
        if self.target_tokens is None or self.target_tokens.ndim != 1:
            raise DatumError("logprobs needs 'target_tokens' in loss_fn_inputs, with one id a token")
        return target_logprobs(self.logits, self.target_tokens)

    @property
    def entropy(self) -> jax.Array:
        """[n]: the entropy of the predicted distribution, in nats."""
        logprobs = jax.nn.log_softmax(self.logits)
        return -jnp.sum(jnp.exp(logprobs) * logprobs, axis=-1)


LossFn = Callable[[ModelOutput, Mapping[str, jax.Array]], Any]
