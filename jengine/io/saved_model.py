"""What a checkpoint keeps of its model, so that it can be exported without the engine or the model's folder."""

import dataclasses
import functools
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jengine.errors import CheckpointError, ConfigError
from jengine.io import arrays
from jengine.io.folders import write_json
from jengine.io.hub import COMPANION_FILES, PROCESSOR_TEMPLATE, read_json
from jengine.io.load import load_model
from jengine.io.manifest import Checkpoint
from jengine.model import Model
from jengine.model.checkpoint_map import Spelling, whole
from jengine.transforms.lora import Lora, with_adapters

FOLDER = "model"


def notes(model: Model) -> dict[str, Any]:
    """The manifest's entries."""
    stored = {name: next(iter(model.spelling(name))) for name, x in model.architecture.tensors.items() if not x.derived}
    about = {
        "name": model.origin,
        "dtype": model.dtype.name,
        "overrides": dict(model.overrides),
        "stored_as": {name: first for name, first in stored.items() if first != name},
        "adapter": model.lora and {"rank": int(model.lora.rank), "alpha": float(model.lora.alpha)},
    }
    return {"model": about, "lora": relied_on(model)}


def relied_on(model: Model) -> dict[str, Any]:
    """What an adapter means nothing without: its scale and its base."""
    return {} if model.lora is None else {"scale": model.lora.scale, "base": model.base_checksum}


def write_files(folder: Path, model: Model, chat_template: str | None) -> None:
    folder.mkdir()
    write_json(folder / "config.json", dict(model.config))
    copy_companions(model.folder, folder)
    if chat_template is not None:
        (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
        drop_processor_template(folder)


def drop_processor_template(folder: Path) -> None:
    """A processor would read it in place of chat_template.jinja."""
    (folder / PROCESSOR_TEMPLATE).unlink(missing_ok=True)
    drop_template_key(folder / "processor_config.json")


def drop_template_key(file: Path) -> None:
    if file.exists() and (settings := read_json(file)).pop("chat_template", None):
        write_json(file, settings)


def copy_companions(source: Path, folder: Path, patterns: Sequence[str] = COMPANION_FILES) -> None:
    for file in (file for pattern in patterns for file in source.glob(pattern)):
        target = folder / file.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target)


def open_saved(checkpoint: Checkpoint, base: str | os.PathLike[str] | None = None) -> Model:
    """The model, with the checkpoint as the source of its weights. `base` is where LoRA's frozen weights now lie."""
    about = checkpoint.manifest["model"]
    model = load_model(checkpoint.path(FOLDER), dtype=about["dtype"], pretrained=False)
    if about["adapter"]:
        model = _with_adapter(model, checkpoint.contents["weights"], **about["adapter"])
    elif base is not None:
        raise ConfigError(f"{checkpoint.folder} holds a whole model, which needs no base")
    name = about["name"] if base is None else str(base)
    model = dataclasses.replace(model, name=name, overrides=about["overrides"])
    return dataclasses.replace(model, source=_Weights(checkpoint, model))


def _with_adapter(model: Model, saved: Mapping[str, str], rank: int, alpha: float) -> Model:
    tensors = model.architecture.tensors
    shapes = {name: saved.get(f"{name.removesuffix('.weight')}.lora_A.weight") for name in tensors}
    ranks = {name: json.loads(shape.removeprefix("float32"))[-2] for name, shape in shapes.items() if shape}
    targets = [name.removesuffix(".weight") for name in ranks if not tensors[name].by_expert]
    lora = Lora(rank, alpha, targets, experts=len(targets) < len(ranks))
    return dataclasses.replace(model, architecture=with_adapters(model.architecture, lora, ranks), lora=lora)


class _Weights:
    def __init__(self, checkpoint: Checkpoint, model: Model) -> None:
        self._checkpoint, self._model = checkpoint, model
        self.spellings: Mapping[str, Spelling] = {name: self._spelling(name) for name in model.architecture.tensors}

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        for item in ("weights", "base"):
            if name in self._checkpoint.contents.get(item, ()):
                return arrays.read_on_host(self._checkpoint.path(item), name)[index]
        # Rounded, as the engine holds it.
        return self._base.read(name, index).astype(self._model.dtype).astype(np.float32, copy=False)

    def _spelling(self, name: str) -> Spelling:
        first = self._checkpoint.manifest["model"]["stored_as"].get(name)
        choices = self._model.architecture.checkpoint.spellings(name, self._model.architecture.tensors[name].shape)
        return whole(name) if first is None else next(choice for choice in choices if first in choice)

    @functools.cached_property
    def _base(self) -> Any:
        model = self._model
        try:
            source = load_model(model.name, **model.overrides).source
        except ConfigError as error:
            raise CheckpointError(f"the adapter's base cannot be read; give its place with --base: {error}") from None
        found, saved = relied_on(dataclasses.replace(model, source=source)), self._checkpoint.manifest["lora"]
        if found["base"] != saved["base"]:
            raise CheckpointError(
                f"{model.name} is not the adapter's base: expected the checksum {saved['base']}, got {found['base']}"
            )
        return source
