"""Tensors that the model does not run: what a checkpoint keeps of them, and what an export's config says of them."""

import functools
import itertools
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from jengine.io.downloads import local_copy
from jengine.io.manifest import Checkpoint
from jengine.io.stored import TYPES, stored_tensors
from jengine.io.tensors import append_tensors, start_tensors
from jengine.model import Model
from jengine.model.loaded import LeftOut

FOLDER = "left_out"
_AS_STORED, _DECODED = "as_stored.safetensors", "decoded.safetensors"


def tensors_of(model: Model) -> Mapping[str, LeftOut]:
    """Less those of any layer that the export's config will not count."""
    tensors, checkpoint = {} if model.source is None else model.source.left_out, model.architecture.checkpoint
    lacking = [
        sign for key, held in true_counts(model, tensors).items() for sign in checkpoint.left_out_counts[key][held:]
    ]
    uncounted = tuple(prefix for prefix in checkpoint.left_out if any(sign.startswith(prefix) for sign in lacking))
    return {name: x for name, x in tensors.items() if not name.startswith(uncounted)}


def constants_of(model: Model) -> dict[str, LeftOut]:
    """Each takes the start of its name from a tensor of its module."""
    found = {}
    for end, values in model.architecture.checkpoint.constants.items():
        module = end.rpartition(".")[0]
        neighbour = next(name for name in model.architecture.tensors if module in name)
        start = next(iter(model.spelling(neighbour))).partition(module)[0]
        found[start + end] = LeftOut((len(values),), np.dtype("int64"), functools.partial(np.array, values, "int64"))
    return found


def save(folder: Path, model: Model) -> None:
    """Under LoRA they stay in the base's files, which an export needs anyway."""
    tensors = tensors_of(model) if model.lora is None else {}
    for file, decoded in ((_AS_STORED, False), (_DECODED, True)):
        if own := {name: x for name, x in tensors.items() if (x.dtype is None) == decoded}:
            types = {name: x.written_as(np.dtype("float32")) for name, x in own.items()}
            names = sorted(own, key=lambda name: -types[name].itemsize)  # So that each tensor is aligned.
            start_tensors(folder / file, {name: (own[name].shape, types[name]) for name in names})
            append_tensors(folder / file, (own[name].read().astype(types[name], copy=False) for name in names))


def saved_in(checkpoint: Checkpoint) -> dict[str, LeftOut]:
    return {
        name: LeftOut(x.shape, None if file == _DECODED else TYPES[x.dtype], functools.partial(x.read, ()))
        for file in (_AS_STORED, _DECODED)
        if f"{FOLDER}/{file}" in checkpoint.manifest["files"]
        for name, x in stored_tensors([local_copy(checkpoint.path(FOLDER), [file]) / file]).items()
    }


def true_counts(model: Model, names: Collection[str]) -> dict[str, int]:
    """The config's keys that count more left-out layers than these tensors make up, with what they should be."""
    counts = {}
    for key, prefixes in model.architecture.checkpoint.left_out_counts.items():
        held = list(itertools.takewhile(lambda prefix: any(name.startswith(prefix) for name in names), prefixes))
        if len(held) < len(prefixes):
            counts[key] = len(held)
    return counts
