"""What a run minimises: cross-entropy on single samples, or DPO on pairs."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

from jengine.batching.batch import Batch
from jengine.data.samples import Sample
from jengine.datum import Datum
from jengine.engine.engine import Engine
from jengine.engine.results import ForwardBackwardResult
from jengine.engine.state import TrainState
from jengine.losses import dpo
from jengine.parallel.group import Group


class Objective(Protocol):
    def prepare(self, samples: Sequence[Sample]) -> Any:
        """The host's work on this process's samples."""

    def backward(self, state: TrainState, prepared: Any) -> tuple[TrainState, ForwardBackwardResult]: ...

    def score(self, state: TrainState, prepared: Any) -> tuple[Any, Any]:
        """The loss sum and the weight sum, over all processes."""


def datums_of(samples: Sequence[Sample]) -> list[Datum]:
    return list(itertools.chain.from_iterable(samples))


@dataclasses.dataclass(frozen=True)
class Supervised:
    engine: Engine

    def prepare(self, samples: Sequence[Sample]) -> Batch:
        return self.engine.collate(datums_of(samples))

    def backward(self, state: TrainState, prepared: Batch) -> tuple[TrainState, ForwardBackwardResult]:
        return self.engine.forward_backward(state, prepared, outputs=False)

    def score(self, state: TrainState, prepared: Batch) -> tuple[Any, Any]:
        result = self.engine.forward(state, prepared, outputs=False)
        return result.loss_sum, result.weight_sum


class Preference:
    """The reference is the model as the run began. Under LoRA it shares the base, and costs only the adapter."""

    def __init__(self, engine: Engine, start: TrainState, beta: float, group: Group) -> None:
        self._engine, self._loss, self._group = engine, dpo.replace(beta=beta), group
        self._reference = engine.snapshot(start)

    def prepare(self, samples: Sequence[Sample]) -> list[Datum]:
        return datums_of(samples)

    def backward(self, state: TrainState, prepared: list[Datum]) -> tuple[TrainState, ForwardBackwardResult]:
        return self._engine.forward_backward_custom(state, self._with_reference(state, prepared), self._loss)

    def score(self, state: TrainState, prepared: list[Datum]) -> tuple[Any, Any]:
        datums, logprobs = self._with_reference(state, prepared), self._logprobs(state, prepared)
        sums = self._group.gather(lambda: [float(x) for x in self._loss(datums, logprobs)[:2]])
        return sum(loss for loss, _ in sums), sum(pairs for _, pairs in sums)

    def _logprobs(self, state: TrainState, datums: list[Datum], weights: Any = None) -> list[Any]:
        return [output["logprobs"] for output in self._engine.forward(state, datums, weights=weights).outputs]

    def _with_reference(self, state: TrainState, datums: list[Datum]) -> list[Datum]:
        reference = self._logprobs(state, datums, self._reference)
        return [
            dataclasses.replace(datum, loss_fn_inputs={**datum.loss_fn_inputs, "reference_logprobs": logprobs})
            for datum, logprobs in zip(datums, reference, strict=True)
        ]
