"""What the engine asks of a model."""

from jengine.model.architecture import Architecture, Family
from jengine.model.context import Context, LayerOutput, Scope
from jengine.model.loaded import Model
from jengine.model.tensors import Blueprint, Part, Tensors, TensorSpec, buffer, derived, parameter

__all__ = [
    "Architecture",
    "Blueprint",
    "Context",
    "Family",
    "LayerOutput",
    "Model",
    "Part",
    "Scope",
    "TensorSpec",
    "Tensors",
    "buffer",
    "derived",
    "parameter",
]
