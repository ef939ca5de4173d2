"""KTO: single replies that are labelled desirable or not."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jengine.batching.shared import changed
from jengine.data.samples import LABEL
from jengine.datum import Datum
from jengine.engine.engine import Engine
from jengine.engine.results import ForwardBackwardResult
from jengine.engine.state import TrainState
from jengine.losses import over_sequences
from jengine.losses.preference import Kto
from jengine.losses.sequences import Scores
from jengine.recipes.objectives.base import Samples, Sums, datums_of, tokens_of
from jengine.recipes.objectives.replies import Replies, ReplyScorer, Scored


@dataclasses.dataclass(frozen=True)
class Labelled:
    engine: Engine
    scorer: ReplyScorer
    loss: Kto
    most_tokens: int  # Of a Datum's inputs.

    def prepare(self, samples: Samples) -> Replies:
        return Replies(datums := datums_of(samples), self.engine.collate(datums))

    def backward(self, state: TrainState, prepared: Replies) -> tuple[TrainState, ForwardBackwardResult]:
        reference = self.scorer.reference(state, prepared.batch)
        desirable, undesirable = _labels(reference)
        kl, rows = self._kl(state, prepared, reference), int(np.sum(desirable | undesirable))
        reference_sums = reference.sums()

        def kto(scores: Scores, _: Any) -> tuple[jax.Array, int, dict[str, float]]:
            loss_sum = self.loss.loss_sum(scores.sums - reference_sums, desirable, undesirable, kl)
            return loss_sum, rows, {"kl": kl * rows}

        state, result = self.engine.forward_backward_custom(state, prepared.datums, over_sequences(kto, padded=False))
        # Each reward is a mean over its own rows, and a batch may have none.
        policy = Scored(x | {"values": y["logprobs"]} for x, y in zip(reference, result.outputs, strict=True))
        rewards = self._rewards(policy.sums() - reference_sums, desirable, undesirable)
        means: dict[str, Any] = {name: total / count for name, (total, count) in rewards.items() if count}
        return state, dataclasses.replace(result, statistics=result.statistics | means)

    def score(self, state: TrainState, prepared: Replies) -> Sums:
        policy, reference = self.scorer.policy(state, prepared.batch), self.scorer.reference(state, prepared.batch)
        desirable, undesirable = _labels(reference)
        kl, rows = self._kl(state, prepared, reference), float(np.sum(desirable | undesirable))
        totals = policy.sums() - reference.sums()
        return {
            "loss": (float(self.loss.loss_sum(totals, desirable, undesirable, kl)), rows),
            "token_accuracy": policy.token_accuracy(desirable),
            "kl": (kl * rows, rows),
            **self._rewards(totals, desirable, undesirable),
        }

    def _rewards(self, totals: np.ndarray, desirable: np.ndarray, undesirable: np.ndarray) -> Sums:
        sides = {"chosen_reward": desirable, "rejected_reward": undesirable}
        return {name: (self.loss.beta * float(totals[own].sum()), float(own.sum())) for name, own in sides.items()}

    def _kl(self, state: TrainState, prepared: Replies, scored: Scored) -> float:
        """KTO's estimate of KL(policy ‖ reference): each prompt of the batch, with the reply of the row before it."""
        if len(scored) == 1:
            return 0.0
        spans = [_last_reply(weights) for weights in scored.column("weights")]
        replies = []
        lengths = []
        for index, (outputs, span) in enumerate(zip(scored, spans, strict=True)):
            rest = len(outputs["weights"]) - (span.stop - span.start)
            other, taken = scored[index - 1], spans[index - 1]
            replies.append([other[name][taken][: self.most_tokens - rest] for name in ("target_tokens", "weights")])
            lengths.append(rest + len(replies[-1][0]))

        def mismatched(index: int, datum: Datum) -> Datum:
            # What follows the reply stays, since it may hold an image.
            tokens, (reply, weights), span = tokens_of(datum), replies[index], spans[index]
            tokens = np.concatenate([tokens[: span.start + 1], reply, tokens[span.stop + 1 :]])
            weights = np.pad(weights, (span.start, len(tokens) - 1 - span.start - len(reply)))
            inputs = {**datum.loss_fn_inputs, "target_tokens": tokens[1:], "weights": weights}
            return Datum({**datum.model_inputs, "input_ids": tokens[:-1]}, inputs)

        batch = self.engine.collate(changed(prepared.datums, mismatched, lengths=lengths))
        log_ratios = self.scorer.policy(state, batch).sums() - self.scorer.reference(state, batch).sums()
        return max(float(log_ratios.mean()), 0.0)


def _labels(scored: Scored) -> tuple[np.ndarray, np.ndarray]:
    """Which rows are desirable, and which undesirable. One without any weight is neither."""
    counted = np.array([weights.any() for weights in scored.column("weights")])
    labels = np.array([label[0] for label in scored.column(LABEL)], bool)
    return counted & labels, counted & ~labels


def _last_reply(weights: np.ndarray) -> slice:
    """The last run of targets that have a weight."""
    edges = np.flatnonzero(np.diff(weights > 0, prepend=False, append=False))
    return slice(*edges[-2:])
