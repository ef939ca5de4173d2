"""What the objectives over whole replies share: a batch, and its scores under the policy or the reference."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jengine.batching.batch import Batch
from jengine.engine.engine import Engine
from jengine.engine.state import Snapshot, TrainState
from jengine.losses import ModelOutput
from jengine.losses.sequences import weighted_sums
from jengine.recipes.objectives.base import Datums


class Replies(NamedTuple):
    datums: Datums
    batch: Batch


class Scored(list[dict[str, np.ndarray]]):
    """For each Datum, its "values", "hits" and loss inputs. Every process gets all, wherever the Datums lie."""

    def column(self, name: str) -> list[np.ndarray]:
        return [outputs[name] for outputs in self]

    def sums(self) -> np.ndarray:
        return weighted_sums(self.column("weights"), self.column("values"))

    def token_accuracy(self, wanted: np.ndarray) -> tuple[float, float]:
        """The hits and the targets of the `wanted` Datums."""
        hits = [self[index]["hits"][self[index]["weights"] > 0] for index in np.flatnonzero(wanted)]
        return float(sum(x.sum() for x in hits)), float(sum(map(len, hits)))


class ReplyScorer:
    """One program scores the policy and the reference, so that equal weights give rewards of exactly 0."""

    def __init__(self, engine: Engine, reference: Snapshot | None) -> None:
        """Without a `reference`, it is LoRA's base. Under LoRA a snapshot costs only the adapter."""
        self._engine = engine
        self._as_reference: dict[str, Any] = {"adapter": False} if reference is None else {"weights": reference}

    def policy(self, state: TrainState, batch: Batch) -> Scored:
        return Scored(self._engine.forward(state, batch, _score_tokens).outputs)

    def reference(self, state: TrainState, batch: Batch) -> Scored:
        return Scored(self._engine.forward(state, batch, _score_tokens, **self._as_reference).outputs)


def _score_tokens(output: ModelOutput, inputs: Mapping[str, jax.Array]) -> tuple[jax.Array, dict[str, Any]]:
    logprobs, hits = output.logprobs, output.logits.argmax(axis=-1) == inputs["target_tokens"]
    return -logprobs, {**inputs, "values": logprobs, "hits": hits}
