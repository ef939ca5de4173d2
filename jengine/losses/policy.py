"""Policy-gradient losses. The inputs `logprobs` are the sampler's, and `advantages` may be negative."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jengine.batching.statistics import Statistic
from jengine.errors import ConfigError
from jengine.losses.output import ModelOutput
from jengine.losses.settings import Settings, field, register_loss


@dataclasses.dataclass(frozen=True)
class PolicyLoss(Settings, abc.ABC):
    """Below, p is a target's log-probability, q the sampler's, r = exp(p - q), and A the advantage.

    Args:
        temperature: Divides the logits, as the sampler did.
        kl_coef: The weight of a KL penalty towards the input `reference_logprobs`. None leaves it uncomputed.
        entropy_coef: The weight of an entropy bonus. None leaves it uncomputed.
    """

    temperature: float = 1.0
    kl_coef: float | None = None
    entropy_coef: float | None = None

    @abc.abstractmethod
    def objective(self, logprobs: jax.Array, log_ratio: jax.Array, advantages: jax.Array) -> tuple[jax.Array, Any]:
        """What each token gains, and which tokens were clipped, or None."""

    def log_ratio(self, logprobs: jax.Array, inputs: Mapping[str, jax.Array]) -> jax.Array:
        return logprobs - field(inputs, "logprobs", logprobs.shape)

    def check(self) -> None:
        if self.temperature == 0:
            raise ConfigError(f"{self.__name__}: temperature: expected a positive number, got 0")

    def __call__(self, output: ModelOutput, inputs: Mapping[str, jax.Array]) -> tuple[jax.Array, dict[str, Any]]:
        output = output.at_temperature(self.temperature)
        shape = inputs["weights"].shape
        field(inputs, "target_tokens", shape)
        logprobs = output.logprobs
        log_ratio = self.log_ratio(logprobs, inputs)
        gain, clipped = self.objective(logprobs, log_ratio, field(inputs, "advantages", shape))
        ratio = jnp.exp(log_ratio)
        means = {} if clipped is None else {"clip_share": clipped}
        if self.kl_coef is not None:
            # An estimate of KL(policy ‖ reference) that is never negative.
            gap = field(inputs, "reference_logprobs", shape) - logprobs
            means["kl"] = jnp.expm1(gap) - gap
            gain -= self.kl_coef * means["kl"]
        if self.entropy_coef is not None:
            means["entropy"] = output.entropy
            gain += self.entropy_coef * means["entropy"]
        outputs = {name: Statistic(x, "mean") for name, x in (means | {"ratio_mean": ratio}).items()}
        tails = {"ratio_max": Statistic(ratio, "max"), "ratio_min": Statistic(ratio, "min")}
        return -gain, {"logprobs": logprobs, **outputs, **tails}


@register_loss
@dataclasses.dataclass(frozen=True)
class ImportanceSampling(PolicyLoss):
    """-r·A"""

    __name__ = "importance_sampling"

    def objective(self, logprobs: jax.Array, log_ratio: jax.Array, advantages: jax.Array) -> tuple[jax.Array, Any]:
        return jnp.exp(log_ratio) * advantages, None


@dataclasses.dataclass(frozen=True)
class ClippedLoss(PolicyLoss, abc.ABC):
    clip_low: float = 0.0
    clip_high: float = 4.0

    def check(self) -> None:
        super().check()
        if not self.clip_low <= 1 <= self.clip_high:
            raise ConfigError(
                f"{self.__name__}: the clip values bound the ratio, so expected clip_low <= 1 <= clip_high, "
                f"got {self.clip_low} and {self.clip_high}"
            )

    def clip(self, log_ratio: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The ratio and the clipped ratio, without gradients."""
        ratio = jnp.exp(jax.lax.stop_gradient(log_ratio))
        return ratio, jnp.clip(ratio, self.clip_low, self.clip_high)


@register_loss
@dataclasses.dataclass(frozen=True)
class Ppo(ClippedLoss):
    """-min(r·A, clip(r)·A), where `clip_low` and `clip_high` bound the ratio itself."""

    __name__ = "ppo"

    def objective(self, logprobs: jax.Array, log_ratio: jax.Array, advantages: jax.Array) -> tuple[jax.Array, Any]:
        ratio, bounded = self.clip(log_ratio)
        clipped = bounded * advantages < ratio * advantages
        # A ratio that has overflowed must not reach the branch that is not taken.
        free = jnp.exp(jnp.where(clipped | (advantages == 0), 0.0, log_ratio))
        return jnp.where(clipped, bounded, free) * advantages, clipped


@register_loss
@dataclasses.dataclass(frozen=True)
class Gspo(Ppo):
    """`Ppo` with one ratio for a whole completion (arXiv:2507.18071).

    The input `sequence_log_ratio` is the mean of p - q over the completion, at the present weights. Each token takes
    that value with its own p's gradient, so weights of 1 / length give exactly the gradient of the completion's loss.
    """

    __name__ = "gspo"

    def log_ratio(self, logprobs: jax.Array, inputs: Mapping[str, jax.Array]) -> jax.Array:
        return field(inputs, "sequence_log_ratio", logprobs.shape) + (logprobs - jax.lax.stop_gradient(logprobs))


@register_loss
@dataclasses.dataclass(frozen=True)
class Cispo(ClippedLoss):
    """-stop_gradient(clip(r))·p·A"""

    __name__ = "cispo"

    def objective(self, logprobs: jax.Array, log_ratio: jax.Array, advantages: jax.Array) -> tuple[jax.Array, Any]:
        ratio, bounded = self.clip(log_ratio)
        return bounded * logprobs * advantages, bounded != ratio


@register_loss
@dataclasses.dataclass(frozen=True)
class Dro(PolicyLoss):
    """-(p·A - ½β(p - q)²)"""

    __name__ = "dro"
    beta: float = 0.05

    def objective(self, logprobs: jax.Array, log_ratio: jax.Array, advantages: jax.Array) -> tuple[jax.Array, Any]:
        return logprobs * advantages - 0.5 * self.beta * jnp.square(log_ratio), None


importance_sampling = ImportanceSampling()
ppo = Ppo(clip_low=0.8, clip_high=1.2)
gspo = Gspo(clip_low=1 - 3e-4, clip_high=1 + 4e-4)
cispo = Cispo()
dro = Dro()
