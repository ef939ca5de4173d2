"""A reward model in the form of transformers' classes `...ForSequenceClassification`, with one label."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jengine.errors import ConfigError
from jengine.io.hub import HEADS, locate
from jengine.io.stored import TensorFile
from jengine.model import Architecture, Model

HEAD = "score"
KERNEL = f"heads.{HEAD}.kernel"  # [width, 1]
STORED = "score.weight"  # [1, width], in transformers' files.


def is_classifier(config: Mapping[str, Any]) -> bool:
    classes = config.get("architectures")
    return isinstance(classes, list) and any(str(name).endswith("ForSequenceClassification") for name in classes)


def with_stored_head(architecture: Architecture) -> Architecture:
    """So that a classifier's files open."""
    return architecture.replace(
        left_out={**architecture.checkpoint.left_out, STORED: "the classifier's head as stored"}
    )


def pad_token(config: Mapping[str, Any], tokenizer: Any) -> int | None:
    """The tokenizer's comes first, since that is what a batch is padded with."""
    own = tokenizer.pad_token_id
    return config.get("text_config", config).get("pad_token_id") if own is None else own


def as_classifier(config: Mapping[str, Any], pad_token: int | None) -> Mapping[str, Any]:
    """The config stays as it is if transformers has no such class for the family."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSES

    if config["model_type"] not in CLASSES:
        return config
    padding = {"pad_token_id": pad_token}
    nested = {"text_config": {**config["text_config"], **padding}} if "text_config" in config else {}
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return {**config, "architectures": [CLASSES[config["model_type"]]], **labels, **padding, **nested}


def read_kernel(model: Model, adapter: str | None) -> np.ndarray | None:
    """The head that the adapter or the model was exported with, if any."""
    if adapter is not None and (kernel := _among_heads(locate(adapter, (HEADS,)), model)) is not None:
        return kernel
    if model.source is None:
        return None
    if STORED in model.source.left_out:
        return _checked(model.source.left_out[STORED].read().T, model)
    return _among_heads(locate(model.name, (HEADS,), model.commit), model)


def _among_heads(folder: Path, model: Model) -> np.ndarray | None:
    stored = TensorFile(folder / HEADS).tensors().get(KERNEL) if (folder / HEADS).exists() else None
    return None if stored is None else _checked(stored.read(()), model)


def _checked(kernel: np.ndarray, model: Model) -> np.ndarray:
    if kernel.shape != (width := model.architecture.sizes.width, 1):
        raise ConfigError(f"expected a head from {width} features to one score, got one of shape {kernel.shape}")
    return np.ascontiguousarray(kernel, np.float32)
