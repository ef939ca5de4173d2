"""Distillation from a teacher's K likeliest tokens and the probability of all the rest."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jengine.batching.statistics import Statistic
from jengine.losses.output import ModelOutput
from jengine.losses.settings import Settings
from jengine.losses.supervised import cross_entropy

_IMPOSSIBLE = -1e30  # Finite, so that an outcome that neither model has adds 0 and not NaN.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TopTokens:
    """As a teacher's loss, it outputs the inputs of `Divergence`. Only the first `vocab_size` ids take part."""

    temperature: float
    count: int = dataclasses.field(metadata={"static": True})
    vocab_size: int = dataclasses.field(metadata={"static": True})

    def __call__(self, output: ModelOutput, _: Mapping[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
        logits = output.logits[:, : self.vocab_size] / self.temperature
        tokens = jax.lax.top_k(logits, self.count)[1]
        return jnp.zeros(len(logits)), {"teacher_tokens": tokens, "teacher_logprobs": _outcomes(logits, tokens)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Divergence(Settings):
    """The generalised Jensen-Shannon divergence of GKD, over K + 1 outcomes. https://arxiv.org/abs/2306.13649

    It is 0 where the student is the teacher, and never more than the divergence over the whole vocabulary.

    Args:
        beta: 0 is KL(teacher ‖ student), and 1 is KL(student ‖ teacher). In between, the teacher's share.
        temperature: Divides the logits, as `TopTokens` did the teacher's.
        sft_coef: The weight of the cross-entropy of `target_tokens`.
        vocab_size: That of `TopTokens`. A reverse KL would be infinite over ids that the teacher lacks.
    """

    __name__ = "distillation"
    beta: float = 0.0
    temperature: float = 1.0
    sft_coef: float = 0.0
    vocab_size: int | None = dataclasses.field(default=None, metadata={"static": True})

    def __call__(self, output: ModelOutput, inputs: Mapping[str, jax.Array]) -> tuple[jax.Array, dict[str, Any]]:
        teacher = inputs["teacher_logprobs"]
        student = _outcomes(output.logits[:, : self.vocab_size] / self.temperature, inputs["teacher_tokens"])
        between = (self.beta > 0) & (self.beta < 1)
        share = jnp.where(between, self.beta, 0.5)  # The branch that is not taken must stay finite.
        mixture = jnp.logaddexp(teacher + jnp.log(share), student + jnp.log1p(-share))
        mixed = share * _kl(teacher, mixture) + (1 - share) * _kl(student, mixture)
        divergence = jnp.select([between, self.beta == 0], [mixed, _kl(teacher, student)], _kl(student, teacher))
        sft_loss, _ = cross_entropy(output, inputs)
        figures = {"divergence": divergence, "sft_loss": sft_loss}
        return divergence + self.sft_coef * sft_loss, {name: Statistic(x, "mean") for name, x in figures.items()}


def _outcomes(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """[n, K + 1]: the log-probabilities of `tokens`, and of all others together."""
    rows = jnp.arange(len(logits))[:, None]
    # 1 minus the sum of the K would round to 0 where the model is sure.
    rest = jax.nn.logsumexp(logits.at[rows, tokens].set(_IMPOSSIBLE), axis=1, keepdims=True)
    return jax.nn.log_softmax(jnp.concatenate([logits[rows, tokens], rest], axis=1))


def _kl(p: jax.Array, q: jax.Array) -> jax.Array:
    return jnp.sum(jnp.exp(p) * (p - q), axis=1)
