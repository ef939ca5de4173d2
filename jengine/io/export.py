"""Write a Hugging Face folder, or a PEFT adapter, with one tensor in host memory at a time."""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.errors import CheckpointError, ConfigError
from jengine.io import classifier, left_out, peft, saved_model, visibility, vllm
from jengine.io.companions import companions_of, model_tokenizer, write_companions
from jengine.io.export_files import file_notes, move_into_place
from jengine.io.folders import hand_over, local_side, remove_partial, staging, write_json, write_once
from jengine.io.generation import GENERATION_FILE, generation_settings
from jengine.io.hub import (
    COMPANION_FILES,
    HEADS,
    INDEX,
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    QUANTISATION,
    TOKENIZER_FILES,
    WEIGHT_FILES,
)
from jengine.io.load import float_type
from jengine.io.locations import Given, Location, is_url, location
from jengine.io.manifest import Checkpoint
from jengine.io.model_config import exported_config
from jengine.io.peft_tables import with_trained_rows
from jengine.io.tensors import append_tensors, start_tensors, write_tensors
from jengine.io.tokenizer import has_tokenizer, load_tokenizer
from jengine.model import Model, TensorSpec
from jengine.model.checkpoint_map import piece_shape, whole
from jengine.model.loaded import LeftOut
from jengine.parallel.group import Group
from jengine.transforms.tables import tables_of

logger = logging.getLogger(__name__)
Folder = Given
Read = Callable[[str], np.ndarray]  # A float32 weight. Every process takes part.
FILE_BYTES = 2 * 2**30
_PROCESSOR = (*PROCESSOR_FILES, PROCESSOR_TEMPLATE)


def export_model(
    folder: Folder, engine: Engine, state: TrainState, *, dtype: Any = None, tokenizer: Any = None
) -> None:
    """Write the weights, config, tokenizer, processor, chat template and stop tokens, for transformers and vLLM.

    An adapter is merged into the weights that it was trained on: under `quantize`, the dequantised ones. Every
    process must call it.

    Args:
        folder: Where to write: a path, or a gs:// or s3:// URL. An earlier export there is replaced.
        engine: The engine that made `state`.
        state: The weights to write.
        dtype: "float32", "bfloat16" or "float16". By default, the compute type.
        tokenizer: Replaces the model's own, as when you gave it a chat template.
    """
    model, read = engine.model, engine.codec.reader(state)
    _write_model(
        _resolved(folder), engine.runtime.group, model, read, model.architecture.head_tensors, dtype, tokenizer
    )


def export_adapter(folder: Folder, engine: Engine, state: TrainState, *, tokenizer: Any = None) -> None:
    """Write the LoRA adapter in float32, for PEFT, vLLM and `load_model`. Every process must call it.

    Args:
        folder: Where to write: a path, or a gs:// or s3:// URL. An earlier adapter there is replaced.
        engine: The engine that made `state`, for a model that was loaded with `lora`.
        state: The weights to write.
        tokenizer: Is written too, with its chat template. By default, the model's is if it has new tokens.
    """
    model, read = engine.model, engine.codec.reader(state)
    if model.lora is None:
        raise ConfigError("export_adapter: this model was loaded without lora; use export_model")
    _write_adapter(_resolved(folder), engine.runtime.group, model, read, model.architecture.head_tensors, tokenizer)


def export_checkpoint(
    source: Folder, folder: Folder, *, dtype: Any = None, adapter: bool = False, base: Folder | None = None
) -> Checkpoint:
    """As the two above, from a checkpoint's files and without a device."""
    checkpoint, folder, alone = Checkpoint.find(source), _resolved(folder), Group((0,), 0)
    if f"{folder}/".startswith(f"{checkpoint.folder}/"):
        raise CheckpointError(f"{folder} is part of the checkpoint; export to another folder")
    checkpoint.verify(alone, ("weights", "base", saved_model.FOLDER, left_out.FOLDER))
    model = saved_model.open_saved(checkpoint, None if base is None else str(base))
    assert model.source is not None
    _refuse_source(folder, location(model.name))
    read = functools.partial(model.source.read, index=())
    heads = [name for name in checkpoint.contents["weights"] if name.startswith("heads.")]
    if not adapter:
        _write_model(folder, alone, model, read, heads, dtype, None)
    elif model.lora is None:
        raise ConfigError(f"{checkpoint.folder} holds no adapter")
    else:
        tokenizer = model_tokenizer(model) if has_tokenizer(model.folder) else None
        # The adapter must name its base, and not the checkpoint's copy of that model's config.
        _write_adapter(
            folder,
            alone,
            dataclasses.replace(model, folder=Path(os.path.expanduser(model.name)).resolve()),
            read,
            heads,
            tokenizer,
        )
    return checkpoint


def _write_model(
    folder: Location, group: Group, model: Model, read: Read, heads: Collection[str], dtype: Any, tokenizer: Any
) -> None:
    dtype = model.dtype if dtype is None else float_type(dtype, ("float32", "bfloat16", "float16"))
    group.together(lambda: _check_tokenizer(tokenizer, model))
    group.together(lambda: check_export_folder(folder, model))
    if model.quantize is not None:
        logger.info(
            "merging the adapter into the dequantised base (quantize=%s), which it was trained on, and writing %s",
            *(model.quantize, dtype.name),
        )
    write_once(folder, group, lambda: remove_partial(folder))
    with staging(folder, group) as staged, local_side(staged) as scratch:
        tensors, copied = _exported_tensors(model), {**left_out.tensors_of(model), **left_out.constants_of(model)}
        if classifier.KERNEL in heads and classifier.is_classifier(model.config):
            score = read(classifier.KERNEL).T
            copied[classifier.STORED] = LeftOut(score.shape, None, lambda: score)
        repeats = _repeats(model, tensors, copied)
        spellings = {name: whole(name) if name in copied else model.spelling(name) for name in (*tensors, *copied)}
        tensors |= {name: tensors[own] for name, own in repeats.items()}
        copied = {name: tensor for name, tensor in copied.items() if name not in repeats}
        types = {name: jnp.dtype("float32") if spec.float32 else dtype for name, spec in tensors.items()}
        types |= {name: tensor.written_as(dtype) for name, tensor in copied.items()}
        shapes = {name: spec.shape for name, spec in tensors.items()} | {name: x.shape for name, x in copied.items()}
        files, size = _plan_files(shapes, types)
        _write_heads(folder, scratch, group, read, heads)

        def start() -> dict[str, str]:
            if len(files) > 1:
                homes = {stored: file for file in files for name in files[file] for stored in spellings[name]}
                write_json(scratch / INDEX, {"metadata": {"total_size": size}, "weight_map": homes})
            untied = not tensors.keys() <= {*model.architecture.tensors, *repeats}
            config = exported_config(model, dtype.name, untied=untied, counts=left_out.true_counts(model, copied))
            write_json(scratch / "config.json", config)
            _write_companions(scratch, model, tokenizer)
            return file_notes(scratch, files)

        def copy(file: str, name: str) -> None:
            append_tensors(scratch / file, [copied[name].read().astype(types[name], copy=False)])

        notes = write_once(folder, group, start)
        for file, names in files.items():
            header = {
                stored: (piece_shape(shapes[name], index), types[name])
                for name in names
                for stored, index in spellings[name].items()
            }
            write_once(folder, group, functools.partial(start_tensors, scratch / file, header, **notes))
            for name in names:
                if name in copied:
                    write_once(folder, group, functools.partial(copy, file, name))
                    continue
                own = repeats.get(name, name)
                pieces = model.as_stored(own, _merged(model, read, own).astype(types[name], copy=False))
                write_once(folder, group, functools.partial(append_tensors, scratch / file, pieces.values()))
                del pieces
            write_once(folder, group, functools.partial(hand_over, scratch, staged, file))

        def finish() -> None:
            companions = COMPANION_FILES if has_tokenizer(scratch) else (*_PROCESSOR, "chat_template.jinja")
            hand_over(scratch, staged)
            move_into_place(staged, folder, "config.json", (*WEIGHT_FILES, *companions, HEADS, QUANTISATION))

        write_once(folder, group, finish)
    visibility.catch_up(folder, group, lambda: ["config.json", *files])


def _write_adapter(
    folder: Location, group: Group, model: Model, read: Read, heads: Collection[str], tokenizer: Any
) -> None:
    group.together(lambda: _check_tokenizer(tokenizer, model))
    group.together(lambda: _refuse_other_kind(folder, "config.json", "a whole model"))
    write_once(folder, group, lambda: remove_partial(folder))
    with staging(folder, group) as staged, local_side(staged) as scratch:
        weights, predictors = peft.adapter_tensors(model.architecture, read)
        _write_heads(folder, scratch, group, read, heads)

        def finish() -> None:
            write_json(scratch / peft.CONFIG, config := peft.adapter_config(model))
            if tokenizer is not None:
                tokenizer.save_pretrained(scratch)
                if tokenizer.chat_template:
                    (scratch / peft.TEMPLATE).write_text(tokenizer.get_chat_template(), encoding="utf-8")
            elif (companions := companions_of(model)).edited:
                write_companions(scratch, companions, (*TOKENIZER_FILES, peft.TEMPLATE))
            if model.source is None:
                logger.warning("the adapter in %s was trained on random weights, and does not fit its base's", folder)
            if model.overrides:
                write_json(scratch / peft.OVERRIDES, dict(model.overrides))
                logger.warning("PEFT and vLLM do not read %s: give them its settings yourself", folder / peft.OVERRIDES)
            if model.quantize is not None:
                write_json(scratch / peft.QUANTIZE, {"quantize": model.quantize})
            if predictors:
                write_tensors(scratch / peft.PREDICTOR_WEIGHTS, predictors)
                logger.info("PEFT and vLLM do not read %s: a merged export has it", folder / peft.PREDICTOR_WEIGHTS)
            write_tensors(scratch / peft.WEIGHTS, weights, **file_notes(scratch, [peft.WEIGHTS]))
            optional = (HEADS, peft.PREDICTOR_WEIGHTS, peft.TEMPLATE, peft.OVERRIDES, peft.QUANTIZE, *TOKENIZER_FILES)
            hand_over(scratch, staged)
            move_into_place(staged, folder, peft.CONFIG, optional)
            logger.info("for the adapter in %s, %s", folder, vllm.how_to_serve(config))

        write_once(folder, group, finish)
    visibility.catch_up(folder, group, lambda: [peft.CONFIG, peft.WEIGHTS])


def _resolved(folder: Folder) -> Location:
    return location(folder).resolve()


def _merged(model: Model, read: Read, name: str) -> np.ndarray:
    architecture = model.architecture
    weight = with_trained_rows(architecture, read, name) if name in tables_of(architecture) else read(name)
    if model.lora is None or name not in architecture.tuning.adapters:
        return weight
    a, b = map(read, architecture.tuning.adapters[name])
    return weight + np.float32(model.lora.scale) * (b @ a)


def _write_heads(folder: Location, scratch: Path, group: Group, read: Read, names: Collection[str]) -> None:
    if heads := {name: read(name) for name in sorted(names)}:
        write_once(folder, group, lambda: write_tensors(scratch / HEADS, heads))


def check_export_folder(folder: Location, model: Model) -> None:
    if model.source is not None:
        _refuse_source(folder, location(model.name) if is_url(model.name) else model.folder)
    _refuse_other_kind(folder, peft.CONFIG, "an adapter")


def _check_tokenizer(tokenizer: Any, model: Model) -> None:
    added = [token for token, pieces in model.new_rows.items() if pieces]
    if tokenizer is not None and added and max(added) >= len(tokenizer):
        raise ConfigError("tokenizer: it lacks the model's new tokens; add them with add_tokens, or pass no tokenizer")


def _refuse_source(folder: Location, source: Location) -> None:
    if folder.resolve() == source.resolve():
        raise CheckpointError(f"{folder} holds the weights that the model was loaded from; export to another folder")


def _refuse_other_kind(folder: Location, marker: str, kind: str) -> None:
    """transformers applies an adapter that it finds beside a model."""
    if (folder / marker).exists():
        raise CheckpointError(f"{folder} holds {kind}; export to another folder")


def _exported_tensors(model: Model) -> dict[str, TensorSpec]:
    """A tied head is a tensor of its own once the adapter changes it otherwise than the embedding."""
    architecture, tuning = model.architecture, model.architecture.tuning
    added = architecture.adapter_tensors | architecture.head_tensors | architecture.derived
    tensors = {name: spec for name, spec in architecture.tensors.items() if name not in added}
    for name, table in tables_of(architecture).items():
        if any(changes.get(name) != changes.get(table.tensor) for changes in (tuning.adapters, tuning.trained_rows)):
            tensors[name] = tensors[table.tensor]
    return tensors


def _repeats(model: Model, tensors: Collection[str], copied: Collection[str]) -> dict[str, str]:
    """The second names that the source's files have, each with the one of the `tensors` that is written there."""
    checkpoint = model.architecture.checkpoint
    held = {name: own for name, own in checkpoint.repeats.items() if name in copied}
    return {name: own if own in tensors else checkpoint.aliases[own] for name, own in held.items()}


def _plan_files(shapes: dict[str, tuple[int, ...]], types: dict[str, jnp.dtype]) -> tuple[dict[str, list[str]], int]:
    """The tensors in each weight file, and the bytes of them all."""
    sizes = {name: math.prod(shape) * types[name].itemsize for name, shape in shapes.items()}
    groups: list[list[str]] = [[]]
    for name, size in sizes.items():
        if groups[-1] and size + sum(sizes[member] for member in groups[-1]) > FILE_BYTES:
            groups.append([])
        groups[-1].append(name)
    for names in groups:  # Wider types first, so that each tensor is aligned.
        names.sort(key=lambda name: -types[name].itemsize)
    file = "model.safetensors" if len(groups) == 1 else "model-{:05}-of-{:05}.safetensors"
    return {file.format(number, len(groups)): names for number, names in enumerate(groups, 1)}, sum(sizes.values())


def _write_companions(folder: Path, model: Model, tokenizer: Any) -> None:
    if tokenizer is not None:
        write_companions(folder, companions_of(model), (*_PROCESSOR, GENERATION_FILE))
        tokenizer.save_pretrained(folder)
        if tokenizer.chat_template:
            saved_model.drop_processor_template(folder)
    else:
        write_companions(folder, companions_of(model))
        if (folder / "chat_template.jinja").exists():
            # transformers reads that file first, and llama.cpp this key.
            saved_model.drop_key(folder / "tokenizer_config.json", "chat_template")
        tokenizer = load_tokenizer(folder) if has_tokenizer(folder) else None
    for name in ("tokenizer_config.json", *PROCESSOR_FILES):
        saved_model.drop_key(folder / name, "auto_map")  # It names Python files, which an export lacks.
    # From the copies, since the model's own folder may be gone.
    write_json(folder / GENERATION_FILE, generation_settings(dataclasses.replace(model, folder=folder), tokenizer))
