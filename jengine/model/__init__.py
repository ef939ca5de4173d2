"""What the engine asks of a model. Start reading at `apply.py`."""

from jengine.model.activations import Features
from jengine.model.architecture import Architecture
from jengine.model.checkpoint_map import Encoded
from jengine.model.context import AttentionSpec, Context, LayerOutput, Patches, Recurrence, RecurrenceSpec, Scope
from jengine.model.family import Family
from jengine.model.linear import apply_linear, look_up
from jengine.model.loaded import Model
from jengine.model.parts import Blueprint, Part
from jengine.model.tensors import Role, Tensors, TensorSpec, buffer, derived, parameter

__all__ = [
    "Architecture",
    "AttentionSpec",
    "Blueprint",
    "Context",
    "Encoded",
    "Family",
    "Features",
    "LayerOutput",
    "Model",
    "Part",
    "Patches",
    "Recurrence",
    "RecurrenceSpec",
    "Role",
    "Scope",
    "TensorSpec",
    "Tensors",
    "apply_linear",
    "buffer",
    "derived",
    "look_up",
    "parameter",
]
