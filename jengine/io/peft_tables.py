"""Trained rows of the embedding and the head in PEFT's files, which hold the rows themselves or whole tables."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jengine.errors import ConfigError
from jengine.model import Architecture
from jengine.model.architecture import TrainedRows
from jengine.model.loaded import WeightSource
from jengine.transforms.tables import rows_name, tables_of

PREFIX = "base_model.model."
_ROWS = "token_adapter.trainable_tokens_delta"  # Despite the name, they replace the table's.
# Where a whole table lies: alone, under an adapter, or under trained rows.
_WHOLE = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
_ROWS_COMPARED_AT_ONCE = 4096


def module_of(table: str) -> str:
    return table.removesuffix(".weight")


def table_keys(architecture: Architecture) -> set[str]:
    """The names that `read_rows` reads."""
    return {f"{PREFIX}{module_of(name)}.{end}" for name in tables_of(architecture) for end in (_ROWS, *_WHOLE)}


def with_trained_rows(architecture: Architecture, read: Callable[[str], np.ndarray], name: str) -> np.ndarray:
    """A table of the base, with the trained rows in place."""
    table = read(tables_of(architecture)[name].tensor)
    if (rows := architecture.tuning.trained_rows.get(name)) is not None:
        table = table.copy()
        table[list(rows.ids)] += read(rows.tensor)
    return table


def rows_tensors(architecture: Architecture, read: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
    tensors = {}
    for name, rows in _written(architecture).items():
        table, module = with_trained_rows(architecture, read, name), PREFIX + module_of(name)
        if _as_rows(architecture):
            tensors[f"{module}.{_ROWS}"] = table[list(rows.ids)]
        else:
            tensors[f"{module}.{_WHOLE[name in architecture.tuning.adapters]}"] = table
    return tensors


def rows_config(architecture: Architecture) -> dict[str, Any]:
    if not (written := _written(architecture)):
        return {}
    if _as_rows(architecture):
        return {"trainable_token_indices": {module_of(name): list(rows.ids) for name, rows in written.items()}}
    return {
        "modules_to_save": [module_of(name) for name in written if name not in architecture.tuning.adapters] or None
    }


def _as_rows(architecture: Architecture) -> bool:
    """PEFT trains no rows of a table that has an adapter, and gives tied tables the same rows."""
    tables, tuning = tables_of(architecture), architecture.tuning
    distinct = {(table.tensor, tuning.trained_rows.get(name)) for name, table in tables.items()}
    return len(distinct) == len({table.tensor for table in tables.values()}) and tables.keys().isdisjoint(
        tuning.adapters
    )


def _written(architecture: Architecture) -> dict[str, TrainedRows]:
    rows = architecture.tuning.trained_rows
    return {name: own for name, own in rows.items() if not _as_rows(architecture) or name in architecture.tensors}


def rows_needed(config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], architecture: Architecture) -> int:
    """The size of the vocabulary that an adapter was trained with, as far as its files show it."""
    sizes = [architecture.sizes.vocab_size]
    for name in tables_of(architecture):
        module = PREFIX + module_of(name)
        sizes += [max(ids) + 1] if (ids := _ids(config, architecture, name)) else []
        ends = dict.fromkeys((*_WHOLE, "lora_B.weight"), 0) | {"lora_embedding_A": 1}
        sizes += [shape[axis] for end, axis in ends.items() if len(shape := shapes.get(f"{module}.{end}", ())) == 2]
    return max(sizes)


def read_rows(
    folder: Path,
    config: Mapping[str, Any],
    stored: Mapping[str, np.ndarray],
    architecture: Architecture,
    source: WeightSource | None,
) -> tuple[dict[str, TrainedRows], dict[str, np.ndarray]]:
    """The rows that the adapter lists or holds otherwise than the base does, and what it adds to them."""
    tables = tables_of(architecture)
    own = {name: _own(folder, config, stored, architecture, name) for name in tables}
    trained: dict[str, TrainedRows] = {}
    deltas: dict[str, np.ndarray] = {}
    for name, table in tables.items():
        whole, listed = own[name]
        for other in (other for other in tables if other != name and tables[other].tensor == table.tensor):
            # A module that is saved apart stops being tied, and an embedding's rows reach the head but not the reverse.
            if whole is None and (config.get("ensure_weight_tying") or not _names(config, "modules_to_save", other)):
                whole = own[other][0]
            if not listed and table.part == "head":
                listed = own[other][1]
        values = ({} if whole is None or source is None else _changed(whole, source, table.tensor)) | listed
        if not values:
            continue
        ids = tuple(sorted(values))
        delta = np.stack([values[token] for token in ids]).astype(np.float32)
        if source is not None:
            delta -= source.read(table.tensor, (slice(ids[0], ids[-1] + 1),))[np.array(ids) - ids[0]]
        tied = trained.get(table.tensor)
        if tied is not None and tied.ids == ids and np.array_equal(deltas[tied.tensor], delta):
            trained[name] = tied
        else:
            trained[name], deltas[rows_name(name)] = TrainedRows(rows_name(name), ids), delta
    return trained, deltas


def _own(
    folder: Path, config: Mapping[str, Any], stored: Mapping[str, np.ndarray], architecture: Architecture, name: str
) -> tuple[np.ndarray | None, dict[int, np.ndarray]]:
    """What the file holds under this table's own module: the whole table, and rows by their ids."""
    module, shape = PREFIX + module_of(name), architecture.tensors[tables_of(architecture)[name].tensor].shape
    ids = _ids(config, architecture, name)
    found = {end: stored[key] for end in (*_WHOLE, _ROWS) if (key := f"{module}.{end}") in stored}
    if _ROWS in found and not ids and name not in architecture.tensors:
        del found[_ROWS]  # A copy of the embedding's.
    for end, x in found.items():
        if x.shape != (expected := (len(ids), shape[1]) if end == _ROWS else shape):
            raise ConfigError(f"{folder}: tensor '{module}.{end}': expected the shape {expected}, got {x.shape}")
    if ids and _ROWS not in found and name in architecture.tensors:
        raise ConfigError(f"{folder}: the adapter lacks tensor '{module}.{_ROWS}'")
    rows = dict(zip(ids, found.pop(_ROWS), strict=True)) if _ROWS in found else {}
    return next(iter(found.values()), None), rows


def _changed(whole: np.ndarray, source: WeightSource, tensor: str) -> dict[int, np.ndarray]:
    """A copy that was only rounded to the adapter's type is no change."""
    changed: dict[int, np.ndarray] = {}
    for start in range(0, len(whole), _ROWS_COMPARED_AT_ONCE):
        rows = slice(start, start + _ROWS_COMPARED_AT_ONCE)
        differs = (source.read(tensor, (rows,)).astype(whole.dtype) != whole[rows]).any(axis=1)
        changed |= {int(token): whole[token] for token in start + np.flatnonzero(differs)}
    return changed


def _ids(config: Mapping[str, Any], architecture: Architecture, name: str) -> list[int]:
    """A plain list is the embedding's."""
    given = config.get("trainable_token_indices") or []
    if isinstance(given, dict):
        given = next((given[module] for module in _names(config, "trainable_token_indices", name)), [])
    elif tables_of(architecture)[name].part != "embed":
        return []
    if not isinstance(given, list) or not all(type(token) is int and token >= 0 for token in given):
        raise ConfigError(f"the adapter's trainable_token_indices: expected token ids, got {given!r:.80}")
    return given


def _names(config: Mapping[str, Any], key: str, table: str) -> list[str]:
    """The modules under this key that name the table."""
    modules = config.get(key)
    listed = modules if isinstance(modules, list | dict) else ()
    return [module for module in listed if f".{module_of(table)}".endswith(f".{module}")]
