"""Losses that prefer one reply to another, for `forward_backward_custom`. Each has TRL's formula and defaults."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jengine.datum import Datum
from jengine.errors import ConfigError, DatumError
from jengine.losses.sequences import Scores, SequenceLoss, every_datum, weighted_sums
from jengine.losses.settings import Settings, register_loss

Figures = dict[str, jax.Array]  # Each is a sum over the pairs or the rows that count.


class Side(NamedTuple):
    """The chosen replies, or the rejected. `total` is Σ weight · (log-probability - any reference's)."""

    total: jax.Array
    mean: jax.Array  # That, divided by Σ weight.


@dataclasses.dataclass(frozen=True)
class PairLoss(Settings, SequenceLoss):
    """Datums alternate between chosen and rejected. A pair without any weight does not count.

    With `needs_reference`, each Datum has the input `reference_logprobs`.
    """

    needs_reference: ClassVar[bool] = False

    @abc.abstractmethod
    def reward(self, side: Side) -> jax.Array: ...

    @abc.abstractmethod
    def pair_loss(self, chosen: Side, rejected: Side) -> jax.Array: ...

    def of_scores(self, scores: Scores, datums: Any) -> tuple[jax.Array, int, Figures]:
        if len(datums) % 2:
            raise DatumError(f"expected pairs of a chosen and a rejected Datum, got {len(datums)} Datum(s)")
        if scores.sums.ndim != 1:
            raise DatumError(f"expected one log-probability a token, got shape {list(scores.sums.shape[1:])}")
        reference = _reference_sums(every_datum(datums)) if self.needs_reference else 0.0
        loss, pairs, figures = self.compare(scores, reference)
        return loss, int(pairs), {name: figures[name] for name in ("reward_margin", "reward_accuracy")}

    def compare(self, scores: Scores, reference: jax.typing.ArrayLike) -> tuple[jax.Array, jax.Array, Figures]:
        """The sum of the losses, the number of pairs and the rewards, given the reference's `sums`."""
        return _compare(self, scores.sums, reference, scores.weight_sums)


@jax.jit
def _compare(
    loss: PairLoss, sums: jax.Array, reference: jax.Array, weight_sums: jax.Array
) -> tuple[jax.Array, jax.Array, Figures]:
    totals = sums - reference
    means = totals / jnp.where(weight_sums > 0, weight_sums, 1)
    chosen, rejected = Side(totals[::2], means[::2]), Side(totals[1::2], means[1::2])
    counted = (weight_sums[::2] > 0) | (weight_sums[1::2] > 0)
    better, worse = loss.reward(chosen), loss.reward(rejected)
    figures = {
        "reward_accuracy": better > worse,
        "reward_margin": better - worse,
        "chosen_reward": better,
        "rejected_reward": worse,
    }
    loss_sum = loss.pair_loss(chosen, rejected).sum(where=counted)
    return loss_sum, counted.sum(), {name: x.sum(where=counted) for name, x in figures.items()}


def _reference_sums(datums: Sequence[Datum]) -> np.ndarray:
    weights, references = (
        [np.asarray(datum.loss_fn_inputs[name], np.float32) for datum in datums]
        for name in ("weights", "reference_logprobs")
    )
    for index, (own, given) in enumerate(zip(weights, references, strict=True)):
        if given.shape != own.shape:
            raise DatumError(f"Datum {index}: reference_logprobs: expected shape {own.shape}, got {given.shape}")
    return weighted_sums(weights, references)


@register_loss
@dataclasses.dataclass(frozen=True)
class Dpo(PairLoss):
    """-log sigmoid(β · (chosen's total - rejected's)). https://arxiv.org/abs/2305.18290"""

    __name__ = "dpo"
    needs_reference = True
    beta: float = 0.1

    def reward(self, side: Side) -> jax.Array:
        return self.beta * side.total

    def pair_loss(self, chosen: Side, rejected: Side) -> jax.Array:
        return -jax.nn.log_sigmoid(self.beta * (chosen.total - rejected.total))


@register_loss
@dataclasses.dataclass(frozen=True)
class Ipo(Dpo):
    """(chosen's mean - rejected's - 1 / 2β)². https://arxiv.org/abs/2310.12036"""

    __name__ = "ipo"

    def check(self) -> None:
        if self.beta == 0:
            raise ConfigError("ipo: beta: expected a positive number, got 0")

    def pair_loss(self, chosen: Side, rejected: Side) -> jax.Array:
        return jnp.square(chosen.mean - rejected.mean - 1 / (2 * self.beta))


@register_loss
@dataclasses.dataclass(frozen=True)
class Simpo(PairLoss):
    """-log sigmoid(β · (chosen's mean - rejected's) - gamma). https://arxiv.org/abs/2405.14734"""

    __name__ = "simpo"
    beta: float = 0.1
    gamma: float = 0.5

    def reward(self, side: Side) -> jax.Array:
        return self.beta * side.mean

    def pair_loss(self, chosen: Side, rejected: Side) -> jax.Array:
        return -jax.nn.log_sigmoid(self.beta * (chosen.mean - rejected.mean) - self.gamma)


@register_loss
@dataclasses.dataclass(frozen=True)
class OddsRatio(PairLoss):
    """-β · log sigmoid(chosen's log-odds - rejected's). ORPO adds cross-entropy. https://arxiv.org/abs/2403.07691"""

    __name__ = "orpo"
    beta: float = 0.1

    def reward(self, side: Side) -> jax.Array:
        return self.beta * side.mean

    def pair_loss(self, chosen: Side, rejected: Side) -> jax.Array:
        return -self.beta * jax.nn.log_sigmoid(_log_odds(chosen.mean) - _log_odds(rejected.mean))


def _log_odds(logprob: jax.Array) -> jax.Array:
    # A reply that is certain in float32 would have infinite odds.
    return logprob - jnp.log(-jnp.expm1(jnp.minimum(logprob, -1e-9)))


@register_loss
@dataclasses.dataclass(frozen=True)
class BradleyTerry(PairLoss):
    """A reward model's loss, of the two scores. `center_coef` pulls their sum towards 0."""

    __name__ = "reward"
    center_coef: float = 0.0

    def reward(self, side: Side) -> jax.Array:
        return side.total

    def pair_loss(self, chosen: Side, rejected: Side) -> jax.Array:
        off_center = jnp.square(chosen.total + rejected.total)
        return -jax.nn.log_sigmoid(chosen.total - rejected.total) + self.center_coef * off_center


@register_loss
@dataclasses.dataclass(frozen=True)
class Kto(Settings):
    """1 - sigmoid(±β · (total - KL)), with + for a desirable reply. https://arxiv.org/abs/2402.01306"""

    __name__ = "kto"
    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    @jax.jit
    def loss_sum(self, totals: jax.Array, desirable: np.ndarray, undesirable: np.ndarray, kl: float) -> jax.Array:
        gain = self.beta * (totals - kl)
        good, bad = jax.nn.sigmoid(-gain).sum(where=desirable), jax.nn.sigmoid(gain).sum(where=undesirable)
        return self.desirable_weight * good + self.undesirable_weight * bad


dpo = Dpo()
ipo = Ipo()
simpo = Simpo()
