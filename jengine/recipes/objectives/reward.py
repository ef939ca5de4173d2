"""A reward model: a head that scores a whole chat, trained on pairs."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jengine.batching.shared import changed
from jengine.datum import Datum
from jengine.engine.engine import Engine
from jengine.engine.results import ForwardBackwardResult
from jengine.engine.state import TrainState
from jengine.io import classifier
from jengine.losses import ModelOutput, over_sequences
from jengine.losses.preference import BradleyTerry
from jengine.losses.sequences import Scores
from jengine.model import Model
from jengine.recipes.objectives.base import Samples, Sums, datums_of, tokens_of
from jengine.recipes.objectives.preference import as_sums
from jengine.recipes.objectives.replies import Replies, Scored
from jengine.transforms.heads import with_heads

logger = logging.getLogger(__name__)


def with_score_head(model: Model, kernel: np.ndarray, pad_token: int | None) -> Model:
    head = nnx.Linear(len(kernel), 1, use_bias=False, rngs=nnx.Rngs(0))
    architecture, _ = with_heads(model.architecture, {classifier.HEAD: head})
    config = classifier.as_classifier(model.config, pad_token)
    if not classifier.is_classifier(config):
        logger.info("transformers has no classifier for %s, so exports hold the head apart", config["model_type"])
    preset = {**model.preset, classifier.KERNEL: kernel}
    return dataclasses.replace(model, config=config, architecture=architecture, preset=preset)


def random_kernel(width: int, seed: int) -> np.ndarray:
    """From RandomState, whose stream never changes: a resumed run checks the weights that it began with."""
    return np.random.RandomState(seed).normal(0, width**-0.5, (width, 1)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Reward:
    engine: Engine
    loss: BradleyTerry
    pad_token: int | None

    def prepare(self, samples: Samples) -> Replies:
        datums = datums_of(samples)
        lengths = None if isinstance(datums, list) else [length + 1 for length in datums.lengths]
        example = None if isinstance(datums, list) else self._whole(datums.example)
        datums = changed(datums, lambda _, datum: self._whole(datum), lengths=lengths, example=example)
        return Replies(datums, self.engine.collate(datums))

    def backward(self, state: TrainState, prepared: Replies) -> tuple[TrainState, ForwardBackwardResult]:
        loss = over_sequences(lambda scores, _: self.loss.compare(scores, 0.0), padded=False)
        return self.engine.forward_backward_custom(state, prepared.datums, loss, read=_score)

    def score(self, state: TrainState, prepared: Replies) -> Sums:
        scored = Scored(self.engine.forward(state, prepared.batch, _held_out_score).outputs)
        scores = Scores.of(scored.column("weights"), scored.column("values"), padded=False)
        return as_sums(*self.loss.compare(scores, 0.0))

    def _whole(self, datum: Datum) -> Datum:
        """All tokens are inputs. The one that transformers scores, the last that is no padding, has the weight."""
        tokens = tokens_of(datum)
        weights = np.zeros(len(tokens), np.float32)
        weights[np.flatnonzero(tokens != self.pad_token).max(initial=0)] = datum.loss_fn_inputs["weights"].any()
        return Datum({**datum.model_inputs, "input_ids": tokens}, {"weights": weights})


def _score(output: ModelOutput, _: Mapping[str, jax.Array]) -> jax.Array:
    return output.heads[classifier.HEAD][:, 0]


def _held_out_score(output: ModelOutput, inputs: Mapping[str, jax.Array]) -> tuple[jax.Array, dict[str, Any]]:
    values = _score(output, inputs)
    return values, {"values": values, "weights": inputs["weights"]}
