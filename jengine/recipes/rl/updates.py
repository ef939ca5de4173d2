"""Turn a step's rollouts into Datums, and update the weights on them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jengine import losses
from jengine.datum import Datum, Layout
from jengine.engine.engine import Engine
from jengine.engine.results import OptimStepResult
from jengine.engine.state import Snapshot, TrainState
from jengine.losses import ModelOutput, policy
from jengine.model.info import BatchInfo
from jengine.recipes.config.rl import RlConfig
from jengine.recipes.config.schema import Config
from jengine.recipes.rl.rollouts import Rollout
from jengine.recipes.rl.shapes import OneShape
from jengine.recipes.watchdog import Watchdog

Call = tuple[Any, Mapping[str, Any]]  # The weight sum of a `forward_backward`, and its statistics.


@dataclasses.dataclass(frozen=True)
class Updates:
    config: Config
    engine: Engine
    reference: Snapshot | None  # For the KL penalty.
    collate: OneShape
    watchdog: Watchdog

    def __call__(
        self, state: TrainState, rollouts: Sequence[Rollout], advantages: np.ndarray
    ) -> tuple[TrainState, OptimStepResult, dict[str, float]]:
        """The new state, the updates' results as one, and the loss's statistics. Both are on the host."""
        rl, loss = self.config.rl, policy_loss(self.config.rl)
        datums = list(map(self._datum, rollouts, advantages))
        parts = [part for part in np.array_split(np.arange(len(datums)), rl.minibatches) if len(part)]
        minibatches = [self._worth_computing([datums[n] for n in part]) for part in parts] or [[self._blank()]]
        if self.reference is not None:
            minibatches = [self._scored(state, x, "reference_logprobs", self.reference) for x in minibatches]
        # GSPO clips so narrowly that the sampler's rounding would count as a change, so the trainer scores them anew.
        rescores = rl.loss == "gspo" and rl.updates > 1
        if rescores:
            minibatches = [self._scored(state, x, "logprobs") for x in minibatches]

        results, calls = list[OptimStepResult](), list[Call]()
        for minibatch in minibatches * rl.passes:
            self.watchdog.move_on("an update")
            if rescores and results:
                minibatch = list(map(_with_sequence_ratio, minibatch, self._logprobs(state, minibatch)))
            for batch in self.collate(minibatch):
                state, call = self.engine.forward_backward(state, batch, loss, outputs=False)
                calls.append((call.weight_sum, call.statistics))
            state, result = self.engine.optim_step(state)
            results.append(result)
        results, calls = jax.device_get((results, calls))
        statistics = _statistics(calls)
        if rl.updates > 1:
            statistics["skipped_updates"] = sum(bool(result.skipped) for result in results)
        return state, _as_one(results), statistics

    def _datum(self, rollout: Rollout, advantage: float) -> Datum:
        prompt, masked = rollout.prompt.model_inputs["input_ids"], self.config.rl.mask_truncated and not rollout.stopped
        before = (len(prompt) - 1, 0)
        inputs = {
            "target_tokens": np.append(prompt[1:], rollout.tokens),
            "weights": np.pad(rollout.sampled & (not masked), before),
            "logprobs": np.pad(rollout.logprobs, before),
        }
        return self._completed(rollout.model_inputs, inputs, advantage)

    def _blank(self) -> Datum:
        """For a step whose rows were all skipped, since the engine needs a Datum."""
        zero = np.zeros(1, np.int32)
        return self._completed({"input_ids": zero}, {"target_tokens": zero, "weights": zero, "logprobs": zero}, 0.0)

    def _completed(self, model_inputs: Mapping[str, Any], inputs: dict[str, np.ndarray], advantage: float) -> Datum:
        """With a place for each input that is filled in later, so that all of a run's batches are alike."""
        zeros = np.zeros(len(inputs["weights"]), np.float32)
        inputs = inputs | {name: inputs[name].astype(np.float32) for name in ("weights", "logprobs")}
        inputs["advantages"] = zeros + np.float32(advantage)
        if self.reference is not None:
            inputs["reference_logprobs"] = zeros
        if is_gspo := self.config.rl.loss == "gspo":
            inputs["sequence_log_ratio"] = zeros
        datum = Datum(model_inputs, inputs, dict.fromkeys(inputs, Layout.PER_TOKEN))
        return datum.weighted("sample" if is_gspo else self.config.data.weighting)

    def _worth_computing(self, datums: list[Datum]) -> list[Datum]:
        """Leave out the Datums that add nothing to the gradient. One always stays, so that the update is made."""
        rl = self.config.rl
        weighted = [x for x in datums if x.loss_fn_inputs["weights"].any()]
        # These terms, and a router's losses and balancing, do not vanish with the advantage.
        if rl.kl_coef or rl.entropy_coef or rl.loss == "dro" or self.engine.model.architecture.sizes.experts_per_token:
            return weighted or datums[:1]
        kept = [x for x in weighted if x.loss_fn_inputs["advantages"].any()] or weighted[:1]
        if not kept:
            return datums[:1]
        # The engine divides by the weights that it sees. The loss is linear in the advantages, so they make up for it.
        share = np.float32(_weight_sum(kept) / _weight_sum(weighted))
        return [_with(x, advantages=share * x.loss_fn_inputs["advantages"]) for x in kept]

    def _scored(
        self, state: TrainState, datums: list[Datum], name: str, weights: Snapshot | None = None
    ) -> list[Datum]:
        return [_with(x, **{name: p}) for x, p in zip(datums, self._logprobs(state, datums, weights), strict=True)]

    def _logprobs(self, state: TrainState, datums: list[Datum], weights: Snapshot | None = None) -> list[np.ndarray]:
        self.watchdog.move_on("scoring the rollouts")
        read = _Logprobs(self.config.rl.temperature)
        results = [self.engine.forward(state, batch, read, weights=weights) for batch in self.collate(datums)]
        return [output["logprobs"] for result in results for output in result.outputs]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Logprobs:
    temperature: float

    def __call__(self, output: ModelOutput, inputs: Mapping[str, jax.Array]) -> Any:
        return losses.cross_entropy(output.at_temperature(self.temperature), inputs)


def policy_loss(config: RlConfig) -> policy.PolicyLoss:
    settings = {
        "temperature": config.temperature,
        "kl_coef": config.kl_coef or None,
        "entropy_coef": config.entropy_coef or None,
        "clip_low": config.clip_low,
        "clip_high": config.clip_high,
        "beta": config.dro_beta,
    }
    return getattr(policy, config.loss).replace(**{name: x for name, x in settings.items() if x is not None})


def _with(datum: Datum, **inputs: np.ndarray) -> Datum:
    return dataclasses.replace(datum, loss_fn_inputs={**datum.loss_fn_inputs, **inputs})


def _weight_sum(datums: list[Datum]) -> float:
    return sum(x.loss_fn_inputs["weights"].sum(dtype=np.float64) for x in datums)


def _with_sequence_ratio(datum: Datum, logprobs: np.ndarray) -> Datum:
    changes = (logprobs - datum.loss_fn_inputs["logprobs"])[datum.loss_fn_inputs["weights"] > 0]
    mean = changes.sum(dtype=np.float64) / max(len(changes), 1)
    return _with(datum, sequence_log_ratio=np.full(len(logprobs), mean, np.float32))


def _statistics(calls: list[Call]) -> dict[str, float]:
    """A mean counts as much as its call's weight."""
    calls = [call for call in calls if call[0] > 0]
    statistics = {}
    for name in calls[0][1] if calls else ():
        values = [float(found[name]) for _, found in calls]
        extreme = {"ratio_max": max, "ratio_min": min}.get(name)
        statistics[name] = extreme(values) if extreme else np.average(values, weights=[x for x, _ in calls])
    return statistics


def _as_one(results: list[OptimStepResult]) -> OptimStepResult:
    """Means, with the data's totals and the last rate. It counts as skipped only if no update was made."""
    made = [result for result in results if not result.skipped] or results

    def mean(*values: Any) -> Any:
        return np.mean(values, axis=0, dtype=np.float64)

    data = jax.tree.map(lambda *x: np.sum(x, axis=0), *(result.info.data for result in results))
    auxiliary = jax.tree.map(mean, *(result.info.auxiliary_losses for result in made))
    return dataclasses.replace(
        made[-1],
        loss=mean(*(result.loss for result in made)),
        grad_norm=mean(*(result.grad_norm for result in made)),
        info=BatchInfo(data, made[-1].info.forward, auxiliary),
    )
