"""What a run minimises: cross-entropy on single samples, or DPO on pairs."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, overload

import jax
import numpy as np

from jengine.batching.batch import Batch
from jengine.batching.shared import SharedDatums
from jengine.batching.statistics import Statistic
from jengine.data.samples import Sample
from jengine.datum import Datum
from jengine.engine.custom import Differentiated
from jengine.engine.engine import Engine
from jengine.engine.results import ForwardBackwardResult
from jengine.engine.state import Snapshot, TrainState
from jengine.losses import ModelOutput, cross_entropy, dpo
from jengine.losses.preference import differentiate_dpo

# For each held-out figure, a sum and the count that divides it.
Sums = dict[str, tuple[float, float]]
# A batch: the samples of a single process, or the Datums that several share.
Samples = Sequence[Sample] | SharedDatums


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


class Pairs(NamedTuple):
    datums: list[Datum] | SharedDatums
    batch: Batch


class Preference:
    """A pair's two sides may lie on different processes. So the weights come back with the outputs, which all get."""

    def __init__(self, engine: Engine, reference: Snapshot | None, beta: float) -> None:
        """Without a `reference`, it is LoRA's base. Under LoRA a snapshot costs only the adapter."""
        self._engine, self._loss = engine, dpo.replace(beta=beta)
        self._as_reference: dict[str, Any] = {"adapter": False} if reference is None else {"weights": reference}

    def prepare(self, samples: Samples) -> Pairs:
        return Pairs(datums := datums_of(samples), self._engine.collate(datums))

    def backward(self, state: TrainState, prepared: Pairs) -> tuple[TrainState, ForwardBackwardResult]:
        reference = self._engine.forward(state, prepared.batch, _reference_loss, **self._as_reference).outputs
        weights, logprobs = ([x[name] for x in reference] for name in ("weights", "logprobs"))
        loss = Differentiated(functools.partial(differentiate_dpo, self._loss.beta, weights, logprobs))
        return self._engine.forward_backward_custom(state, prepared.datums, loss)

    def score(self, state: TrainState, prepared: Pairs) -> Sums:
        """A reward is β · Σ weight · (log-probability - the reference's). Token accuracy is the chosen replies'."""
        # One program scores both, so that equal weights give a margin of exactly 0.
        reference = self._engine.forward(state, prepared.batch, _held_out_pair_loss, **self._as_reference).outputs
        policy = self._engine.forward(state, prepared.batch, _held_out_pair_loss).outputs
        weights = [x["weights"] for x in policy]
        gains = [
            np.sum(w * np.where(w > 0, now["logprobs"] - before["logprobs"], 0), dtype=np.float64)
            for w, now, before in zip(weights, policy, reference, strict=True)
        ]
        counted = np.array([w.any() for w in weights], bool).reshape(-1, 2).any(axis=1)
        chosen, rejected = self._loss.beta * np.reshape(gains, (-1, 2))[counted].T
        hits = [now["hits"][w > 0] for w, now in zip(weights[::2], policy[::2], strict=True)]
        values = {
            "loss": np.logaddexp(0, rejected - chosen),
            "token_accuracy": np.concatenate([np.zeros(0), *hits]),
            "reward_accuracy": chosen > rejected,
            "reward_margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        return {name: (float(x.sum()), float(len(x))) for name, x in values.items()}


def _reference_loss(output: ModelOutput, inputs: Mapping[str, jax.Array]) -> tuple[jax.Array, dict[str, Any]]:
    loss, outputs = cross_entropy(output, inputs)
    return loss, outputs | {"weights": inputs["weights"]}


def _held_out_pair_loss(output: ModelOutput, inputs: Mapping[str, jax.Array]) -> tuple[jax.Array, dict[str, Any]]:
    loss, outputs = held_out_loss(output, inputs)
    return loss, outputs | {"weights": inputs["weights"]}
