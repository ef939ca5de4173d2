"""A training engine for language and vision-language models: Datums in, and three pure verbs."""

import importlib
from typing import TYPE_CHECKING, Any

from jengine.datum import Datum, Layout
from jengine.errors import CheckpointError, ConfigError, DatumError, JengineError, LifecycleError

if TYPE_CHECKING:
    from jengine import losses
    from jengine.batching.batch import Batch
    from jengine.batching.statistics import Statistic
    from jengine.engine.engine import Engine
    from jengine.engine.results import ForwardBackwardResult, ForwardResult, OptimStepResult
    from jengine.engine.state import TrainState
    from jengine.io.checkpoint import load_checkpoint, load_user_state, save_checkpoint
    from jengine.io.export import export_adapter, export_model
    from jengine.io.load import load_model
    from jengine.losses import ModelOutput, cross_entropy
    from jengine.model import Model
    from jengine.model.info import BatchForwardInfo, ComposeDataBatchInfo, DataBatchInfo
    from jengine.optim.skip import SkipReason
    from jengine.parallel.launch import initialize_distributed
    from jengine.parallel.mesh import make_mesh
    from jengine.recipes.step_info import TrainStepInfo
    from jengine.recipes.train import train
    from jengine.sampling.sample import Completion, sample
    from jengine.transforms.lora import Lora

# Imported on first use, so that the command line starts at once and data workers never load JAX.
_HOMES = {
    "batching.batch": ("Batch",),
    "engine.engine": ("Engine",),
    "engine.results": ("ForwardBackwardResult", "ForwardResult", "OptimStepResult"),
    "engine.state": ("TrainState",),
    "model.info": ("BatchForwardInfo", "ComposeDataBatchInfo", "DataBatchInfo"),
    "io.checkpoint": ("load_checkpoint", "load_user_state", "save_checkpoint"),
    "io.export": ("export_adapter", "export_model"),
    "io.load": ("load_model",),
    "transforms.lora": ("Lora",),
    "losses": ("ModelOutput", "cross_entropy"),
    "model": ("Model",),
    "optim.skip": ("SkipReason",),
    "parallel.launch": ("initialize_distributed",),
    "parallel.mesh": ("make_mesh",),
    "recipes.step_info": ("TrainStepInfo",),
    "recipes.train": ("train",),
    "sampling.sample": ("Completion", "sample"),
    "batching.statistics": ("Statistic",),
}

__all__ = [
    "Batch",
    "BatchForwardInfo",
    "CheckpointError",
    "Completion",
    "ComposeDataBatchInfo",
    "ConfigError",
    "DataBatchInfo",
    "Datum",
    "DatumError",
    "Engine",
    "ForwardBackwardResult",
    "ForwardResult",
    "JengineError",
    "Layout",
    "LifecycleError",
    "Lora",
    "Model",
    "ModelOutput",
    "OptimStepResult",
    "SkipReason",
    "Statistic",
    "TrainState",
    "TrainStepInfo",
    "cross_entropy",
    "export_adapter",
    "export_model",
    "initialize_distributed",
    "load_checkpoint",
    "load_model",
    "load_user_state",
    "losses",
    "make_mesh",
    "sample",
    "save_checkpoint",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "losses":
        return importlib.import_module("jengine.losses")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"jengine.{module}"), name)
    raise AttributeError(f"module 'jengine' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
