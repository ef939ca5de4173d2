"""What the loop asks of an objective, and the plainest one: cross-entropy."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, overload

import jax
import numpy as np

from jengine.batching.batch import Batch
from jengine.batching.shared import SharedDatums
from jengine.batching.statistics import Statistic
from jengine.data.samples import Sample
from jengine.datum import Datum
from jengine.engine.engine import Engine
from jengine.engine.results import ForwardBackwardResult
from jengine.engine.state import TrainState
from jengine.losses import ModelOutput, cross_entropy

# For each held-out figure, a sum and the count that divides it.
Sums = dict[str, tuple[float, float]]
# A batch: the samples of a single process, or the Datums that several share.
Samples = Sequence[Sample] | SharedDatums
Datums = list[Datum] | SharedDatums


class Objective(Protocol):
    def prepare(self, samples: Samples) -> Any:
        """The host's work on a batch. It does not communicate, so it may raise on one process alone."""

    def backward(self, state: TrainState, prepared: Any) -> tuple[TrainState, ForwardBackwardResult]: ...

    def score(self, state: TrainState, prepared: Any) -> Sums:
        """Over all processes."""


@overload
def datums_of(samples: Sequence[Sample]) -> list[Datum]: ...
@overload
def datums_of(samples: SharedDatums) -> SharedDatums: ...
def datums_of(samples: Samples) -> list[Datum] | SharedDatums:
    return samples if isinstance(samples, SharedDatums) else list(itertools.chain.from_iterable(samples))


def tokens_of(datum: Datum) -> np.ndarray:
    """What `Datum.from_tokens` was given."""
    return np.append(datum.model_inputs["input_ids"], datum.loss_fn_inputs["target_tokens"][-1])


def held_out_loss(output: ModelOutput, inputs: Mapping[str, jax.Array]) -> tuple[jax.Array, dict[str, Any]]:
    """Cross-entropy, with whether the likeliest token is the target. Only tokens with a weight are counted."""
    loss, outputs = cross_entropy(output, inputs)
    hits = output.logits.argmax(axis=-1) == inputs["target_tokens"]
    return loss, outputs | {"hits": hits, "correct": Statistic(hits), "targets": Statistic(inputs["weights"] > 0)}


@dataclasses.dataclass(frozen=True)
class Supervised:
    engine: Engine

    def prepare(self, samples: Samples) -> Batch:
        return self.engine.collate(datums_of(samples))

    def backward(self, state: TrainState, prepared: Batch) -> tuple[TrainState, ForwardBackwardResult]:
        return self.engine.forward_backward(state, prepared, outputs=False)

    def score(self, state: TrainState, prepared: Batch) -> Sums:
        result = jax.device_get(self.engine.forward(state, prepared, held_out_loss, outputs=False))
        weight_sum, ahead = float(result.weight_sum), self.engine.model.architecture.traits.lookahead
        return {
            "loss": (float(result.loss_sum), weight_sum),
            "token_accuracy": (float(result.statistics["correct"]), float(result.statistics["targets"])),
            **{name: (float(result.info[name]) * weight_sum, weight_sum) for name in ahead},
        }
