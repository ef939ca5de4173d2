"""Built-in losses, and the model output that any loss reads."""

from jengine.losses.output import LossFn, ModelOutput
from jengine.losses.policy import cispo, dro, importance_sampling, ppo
from jengine.losses.preference import dpo, ipo, simpo
from jengine.losses.sequences import over_sequences
from jengine.losses.supervised import cross_entropy, distillation

__all__ = [
    "LossFn",
    "ModelOutput",
    "cispo",
    "cross_entropy",
    "distillation",
    "dpo",
    "dro",
    "importance_sampling",
    "ipo",
    "over_sequences",
    "ppo",
    "simpo",
]
