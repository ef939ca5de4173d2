"""What a hook is told about a training step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jengine.engine.results import OptimStepResult
from jengine.model.info import BatchForwardInfo, BatchInfo, DataBatchInfo
from jengine.optim.skip import SkipReason


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainStepInfo:
    """One optimizer step, on the host. Every name of `as_dict` also reads as a key or an attribute."""

    step: int  # Counted from 1.
    loss: float
    auxiliary_losses: dict[str, float]
    total_loss: float
    grad_norm: float
    learning_rate: float
    skipped: bool
    skip_reason: SkipReason
    tokens_per_second: float
    data_info: DataBatchInfo
    forward_info: BatchForwardInfo
    statistics: dict[str, float]  # The loss's own, such as DPO's, and RL's rewards.
    data_wait_share: float
    tflops_per_device: float
    mfu: float | None  # None where the device's peak is not known.
    device_memory_gib: float | None  # None on a CPU.
    host_memory_gib: float
    eval_loss: float | None = None  # After this step.
    initial_eval_loss: float | None = None  # Before step 1, and given with it.
    # Every held-out figure, by its metric's name.
    evaluation: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, step: int, result: OptimStepResult, statistics: dict[str, Any], seconds: float, **usage: Any
    ) -> "TrainStepInfo":
        auxiliary = {name: float(value) for name, value in result.info.auxiliary_losses.items()}
        return cls(
            step=step,
            loss=float(result.loss),
            auxiliary_losses=auxiliary,
            total_loss=float(result.loss) + sum(auxiliary.values()),
            grad_norm=float(result.grad_norm),
            learning_rate=float(result.learning_rate),  # type: ignore[arg-type]
            skipped=bool(result.skipped),
            skip_reason=SkipReason(int(result.skip_reason)),
            tokens_per_second=int(result.info.data.step_consumed_tokens) / seconds,
            data_info=result.info.data,
            forward_info=result.info.forward,
            statistics={name: float(value) for name, value in statistics.items()},
            **usage,
        )

    def evaluated(self, figures: dict[str, float]) -> "TrainStepInfo":
        """With these held-out figures too."""
        figures = self.evaluation | figures
        losses = {name: figures.get(name) for name in ("eval_loss", "initial_eval_loss")}
        return dataclasses.replace(self, evaluation=figures, **losses)  # type: ignore[arg-type]

    def as_dict(self) -> dict[str, Any]:
        """Every figure under its own name, as plain Python values."""
        nested = ("auxiliary_losses", "data_info", "forward_info", "statistics", "evaluation")
        own = {name: value for name, value in vars(self).items() if name not in nested and value is not None}
        infos = BatchInfo(self.data_info, self.forward_info, {})
        own |= self.auxiliary_losses | self.statistics | self.evaluation
        return own | {name: np.asarray(value).tolist() for name, value in infos.items()}

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name] if name in vars(self) else self.as_dict()[name]

    def __getattr__(self, name: str) -> Any:
        if "data_info" not in vars(self) or name not in self.as_dict():
            raise AttributeError(name)
        return self.as_dict()[name]


def held_out_cost(metrics: Mapping[str, Any]) -> float | None:
    """What `checkpoint.keep_best` wants low: the held-out loss, or the held-out reward with its sign turned."""
    reward = metrics.get("eval_reward")
    return metrics.get("eval_loss") if reward is None else -reward
