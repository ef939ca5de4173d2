"""Distillation: a teacher scores each batch on the student's mesh, just before the student trains on it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jengine.batching.batch import Batch
from jengine.batching.shared import changed
from jengine.datum import Datum, Layout
from jengine.engine.engine import Engine
from jengine.engine.results import ForwardBackwardResult
from jengine.engine.state import TrainState
from jengine.losses import ModelOutput
from jengine.losses.teacher import Divergence, TopTokens
from jengine.recipes.objectives.base import Datums, Samples, Sums, datums_of, held_out_loss


class Prepared(NamedTuple):
    datums: Datums
    teacher_batch: Batch  # The student's needs the teacher's outputs, so it comes later.


@dataclasses.dataclass(frozen=True)
class Distillation:
    engine: Engine
    teacher: Engine
    teacher_state: TrainState
    top_tokens: TopTokens
    loss: Divergence

    def prepare(self, samples: Samples) -> Prepared:
        return Prepared(datums := datums_of(samples), self.teacher.collate(datums))

    def backward(self, state: TrainState, prepared: Prepared) -> tuple[TrainState, ForwardBackwardResult]:
        return self.engine.forward_backward(state, self._taught(prepared), self.loss, outputs=False)

    def score(self, state: TrainState, prepared: Prepared) -> Sums:
        loss = jax.tree_util.Partial(_held_out_loss, self.loss)
        result = jax.device_get(self.engine.forward(state, self._taught(prepared), loss, outputs=False))
        statistics = {name: float(x) for name, x in result.statistics.items()}
        targets = statistics["targets"]
        return {
            "loss": (float(result.loss_sum), float(result.weight_sum)),
            "token_accuracy": (statistics["correct"], targets),
            **{name: (statistics[name] * targets, targets) for name in ("divergence", "sft_loss")},
        }

    def _taught(self, prepared: Prepared) -> Datums:
        outputs = self.teacher.forward(self.teacher_state, prepared.teacher_batch, self.top_tokens).outputs
        datums, example = prepared.datums, None
        if not isinstance(datums, list):
            length = len(datums.example.model_inputs["input_ids"])
            blank = {name: np.zeros((length, *x.shape[1:]), x.dtype) for name, x in outputs[0].items()}
            example = _with_inputs(datums.example, blank)
        return changed(datums, lambda index, datum: _with_inputs(datum, outputs[index]), example=example)


def _with_inputs(datum: Datum, added: Mapping[str, np.ndarray]) -> Datum:
    # Declared, since an array for a Datum of one token would pass for a value of the whole Datum.
    layouts = dict.fromkeys(added, Layout.PER_TOKEN)
    return Datum(datum.model_inputs, {**datum.loss_fn_inputs, **added}, layouts)


def _held_out_loss(
    loss: Divergence, output: ModelOutput, inputs: Mapping[str, jax.Array]
) -> tuple[jax.Array, dict[str, Any]]:
    losses, figures = loss(output, inputs)
    return losses, figures | held_out_loss(output, inputs)[1]
