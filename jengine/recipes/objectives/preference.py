"""DPO, IPO, SimPO and ORPO: a loss on pairs, and any cross-entropy on their chosen side."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jengine.batching.shared import SharedDatums
from jengine.engine.engine import Engine
from jengine.engine.results import ForwardBackwardResult
from jengine.engine.state import TrainState
from jengine.losses import over_sequences
from jengine.losses.preference import Figures, PairLoss
from jengine.losses.sequences import Scores
from jengine.recipes.objectives.base import Datums, Samples, Sums, datums_of
from jengine.recipes.objectives.replies import Replies, ReplyScorer


@dataclasses.dataclass(frozen=True)
class Preference:
    engine: Engine
    scorer: ReplyScorer
    loss: PairLoss
    sft_coef: float = 0.0
    sft_on_prompts: bool = False  # As in ORPO, whose cross-entropy covers every token of the chosen side.

    def prepare(self, samples: Samples) -> Replies:
        return Replies(datums := datums_of(samples), self.engine.collate(datums))

    def backward(self, state: TrainState, prepared: Replies) -> tuple[TrainState, ForwardBackwardResult]:
        reference = self._reference(state, prepared)
        loss = over_sequences(lambda scores, datums: self._loss(scores, datums, reference), padded=self.sft_on_prompts)
        return self.engine.forward_backward_custom(state, prepared.datums, loss)

    def score(self, state: TrainState, prepared: Replies) -> Sums:
        policy = self.scorer.policy(state, prepared.batch)
        scores = Scores.of(policy.column("weights"), policy.column("values"), padded=self.sft_on_prompts)
        accuracy = policy.token_accuracy(np.arange(len(policy)) % 2 == 0)
        sums = as_sums(*self._loss(scores, prepared.datums, self._reference(state, prepared)))
        return {"loss": sums["loss"], "token_accuracy": accuracy} | sums

    def _reference(self, state: TrainState, prepared: Replies) -> np.ndarray | float:
        return self.scorer.reference(state, prepared.batch).sums() if self.loss.needs_reference else 0.0

    def _loss(
        self, scores: Scores, datums: Datums, reference: np.ndarray | float
    ) -> tuple[jax.Array, jax.Array, Figures]:
        loss_sum, pairs, figures = self.loss.compare(scores, reference)
        if not self.sft_coef:
            return loss_sum, pairs, figures
        if self.sft_on_prompts:
            assert scores.logprobs is not None
            logprob, targets = scores.logprobs[::2].sum(), jnp.float32(sum(_lengths(datums)[::2]))
        else:
            logprob, targets = scores.sums[::2].sum(), scores.weight_sums[::2].sum()
        # It is a mean over the batch's tokens, as in TRL, and the sums are divided by the number of pairs.
        sft_loss = -pairs * logprob / jnp.where(targets > 0, targets, 1)
        return loss_sum + self.sft_coef * sft_loss, pairs, figures | {"sft_loss": sft_loss}


def as_sums(loss_sum: jax.Array, pairs: jax.Array, figures: Figures) -> Sums:
    return {name: (float(x), float(pairs)) for name, x in {"loss": loss_sum, **figures}.items()}


def _lengths(datums: Datums) -> list[int]:
    if isinstance(datums, SharedDatums):
        return list(datums.lengths)
    return [len(datum.model_inputs["input_ids"]) for datum in datums]
