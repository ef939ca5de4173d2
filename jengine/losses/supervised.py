"""The loss of supervised fine-tuning."""

from collections.abc import Mapping

import jax

from jengine.losses.output import ModelOutput


def cross_entropy(output: ModelOutput, inputs: Mapping[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The negative log-probability of `target_tokens`. Outputs "logprobs"."""
    logprobs = output.logprobs
    return -logprobs, {"logprobs": logprobs}
