"""What a checkpoint keeps of its model, so that it can be exported without the engine or the model's folder."""

import dataclasses
import functools
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jengine.errors import CheckpointError, ConfigError
from jengine.io import arrays, left_out, vocabulary
from jengine.io.companions import companions_of, write_companions
from jengine.io.folders import write_json
from jengine.io.hub import PROCESSOR_TEMPLATE, read_json
from jengine.io.load import load_model
from jengine.io.manifest import Checkpoint
from jengine.kernels.codes import Form
from jengine.kernels.quantise import dequantise
from jengine.model import Model
from jengine.model.architecture import TrainedRows
from jengine.model.checkpoint_map import Spelling, Transposed, whole
from jengine.model.loaded import LeftOut
from jengine.transforms.lora import Lora, with_adapters
from jengine.transforms.tables import tables_of, trained_ids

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
    added = {
        "commit": model.commit,
        "new_rows": list(model.new_rows.items()),
        "trained_rows": _trained_rows(model),
        "quantize": model.quantize,
        # A random base is saved as its words, and no files tell their form.
        "forms": {name: dataclasses.asdict(x) for name, x in _forms(model).items()} if model.source is None else None,
        "transposed": [name for name in stored if _is_transposed(model.spelling(name))],
    }
    return {"model": about | {key: value for key, value in added.items() if value}, "lora": relied_on(model)}


def _forms(model: Model) -> dict[str, Form]:
    return {name: spec.form for name, spec in model.architecture.tensors.items() if spec.form is not None}


def _is_transposed(spelling: Spelling) -> bool:
    return any(isinstance(index, Transposed) for index in spelling.values())


def relied_on(model: Model) -> dict[str, Any]:
    """What an adapter means nothing without: its scale, its base, and the tokens whose rows it trains."""
    if model.lora is None:
        return {}
    rows = _trained_rows(model)
    tokens = {"tokens": f"the checksum {zlib.crc32(json.dumps(rows, sort_keys=True).encode()):08x}"} if rows else {}
    return {"scale": model.lora.scale, "base": model.base_checksum, **tokens}


def _trained_rows(model: Model) -> dict[str, TrainedRows]:
    return dict(model.architecture.tuning.trained_rows)


def write_files(folder: Path, model: Model, chat_template: str | None) -> None:
    folder.mkdir()
    write_json(folder / "config.json", {**model.config, **model.architecture.checkpoint.export_config})
    write_companions(folder, companions_of(model))
    if chat_template is not None:
        (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
        drop_processor_template(folder)


def drop_processor_template(folder: Path) -> None:
    """A processor would read it in place of chat_template.jinja."""
    (folder / PROCESSOR_TEMPLATE).unlink(missing_ok=True)
    drop_key(folder / "processor_config.json", "chat_template")


def drop_key(file: Path, key: str) -> None:
    if file.exists() and (settings := read_json(file)).pop(key, None):
        write_json(file, settings)


def open_saved(checkpoint: Checkpoint, base: str | os.PathLike[str] | None = None) -> Model:
    """The model, with the checkpoint as the source of its weights. `base` is where LoRA's frozen weights now lie."""
    about = checkpoint.manifest["model"]
    model = load_model(str(checkpoint.path(FOLDER)), dtype=about["dtype"], pretrained=False)
    if about["adapter"]:
        rows = {name: TrainedRows(tensor, tuple(ids)) for name, (tensor, ids) in about.get("trained_rows", {}).items()}
        model = _with_adapter(model, checkpoint.contents["weights"], rows, **about["adapter"])
    elif base is not None:
        raise ConfigError(f"{checkpoint.folder} holds a whole model, which needs no base")
    name = about["name"] if base is None else str(base)
    model = dataclasses.replace(model, name=name, overrides=about["overrides"], local=False)
    model = dataclasses.replace(model, quantize=about.get("quantize"))
    commit = about.get("commit") if name == about["name"] else None
    model = dataclasses.replace(model, commit=commit, new_rows=dict(about.get("new_rows", ())))
    return dataclasses.replace(model, source=_Weights(checkpoint, model))


def _with_adapter(
    model: Model, saved: Mapping[str, str], rows: Mapping[str, TrainedRows], rank: int, alpha: float
) -> Model:
    tensors = model.architecture.tensors
    names = (*tensors, *tables_of(model.architecture))
    shapes = {name: saved.get(f"{name.removesuffix('.weight')}.lora_A.weight") for name in names}
    ranks = {name: json.loads(shape.removeprefix("float32"))[-2] for name, shape in shapes.items() if shape}
    targets = [name.removesuffix(".weight") for name in ranks if name not in tensors or not tensors[name].by_expert]
    lora = Lora(rank, alpha, targets, experts=len(targets) < len(ranks), tokens=trained_ids(rows))
    return dataclasses.replace(model, architecture=with_adapters(model.architecture, lora, ranks, rows), lora=lora)


class _Weights:
    def __init__(self, checkpoint: Checkpoint, model: Model) -> None:
        self._checkpoint, self._model = checkpoint, model
        self.spellings: Mapping[str, Spelling] = {name: self._spelling(name) for name in model.architecture.tensors}

    @property
    def left_out(self) -> Mapping[str, LeftOut]:
        if self._model.lora is None or "base" in self._checkpoint.contents:
            return left_out.saved_in(self._checkpoint)
        assert self._base.source is not None
        return self._base.source.left_out

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """A frozen weight has the values that the engine gave it: rounded to the compute type, or dequantised."""
        dtype = self._model.dtype
        for item in ("weights", "base"):
            if name in self._checkpoint.contents.get(item, ()):
                saved = arrays.read_on_host(self._checkpoint.path(item), name)
                if form := self._checkpoint.manifest["model"].get("forms", {}).get(name):
                    saved = dequantise(Form(**form), self._model.architecture.tensors[name].shape, saved, dtype)
                return saved[index]
        base = self._base
        if form := _forms(base).get(name):
            return dequantise(form, base.architecture.tensors[name].shape, base.read_words(name, ()), dtype)[index]
        assert base.source is not None
        return base.source.read(name, index).astype(dtype).astype(np.float32, copy=False)

    def _spelling(self, name: str) -> Spelling:
        if name in self._model.architecture.adapter_tensors:
            return whole(name)
        about = self._checkpoint.manifest["model"]
        first, transposed = about["stored_as"].get(name, name), name in about.get("transposed", ())
        choices = self._model.architecture.checkpoint.spellings(name, self._model.architecture.tensors[name].shape)
        return next((x for x in choices if first in x and _is_transposed(x) == transposed), whole(name))

    @functools.cached_property
    def _base(self) -> Model:
        model = self._model
        settings: dict[str, Any] = dict(model.overrides)
        if model.quantize is not None:
            assert isinstance(model.lora, Lora)
            # Without its tokens, which may be new ones that the base lacks.
            settings |= {"lora": dataclasses.replace(model.lora, tokens=None), "quantize": model.quantize}
        try:
            base = load_model(model.name, revision=model.commit, **settings)
        except ConfigError as error:
            raise CheckpointError(f"the adapter's base cannot be read; give its place with --base: {error}") from None
        source = base.source
        if source is not None and model.new_rows:
            tables, size = vocabulary.table_tensors(base.architecture), base.architecture.sizes.vocab_size
            source = vocabulary.WithNewRows(source, tables, model.new_rows, size)
        found, saved = relied_on(dataclasses.replace(model, source=source)), self._checkpoint.manifest["lora"]
        if found["base"] != saved["base"]:
            raise CheckpointError(
                f"{model.name} is not the adapter's base: expected the checksum {saved['base']}, got {found['base']}"
            )
        return dataclasses.replace(base, source=source)
