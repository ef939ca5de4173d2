"""Built-in losses, and the model output that any loss reads."""

from jengine.losses.output import LossFn, ModelOutput
from jengine.losses.supervised import cross_entropy

__all__ = ["LossFn", "ModelOutput", "cross_entropy"]
