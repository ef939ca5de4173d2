"""Read config.json, apply overrides, and bring RoPE's two spellings into one."""

import itertools
import math
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from jengine.errors import ConfigError, suggest
from jengine.io import yarn
from jengine.io.hub import read_json
from jengine.model import Architecture, Family, Model
from jengine.model.family import MAX_LAYERS

_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_ROTATED = "partial_rotary_factor"
_PERIODS = ("full_attention_interval", "sliding_window_pattern")  # Either gives `layer_types` its default.
_MAX_TENSOR_SIZE = 2**56  # Its bytes must fit in 64 bits.


def read_config(folder: Path, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], Family]:
    """The config with `rope_theta` and `rope_scaling`, the spelling that every version of transformers reads."""
    stored = read_json(folder / "config.json")
    family = _family(overrides.get("model_type", stored.get("model_type")))
    stored, overrides = (_renamed(family.respell(config), family.synonyms) for config in (stored, overrides))
    for key in overrides.keys() - {*stored, *family.defaults}:
        if section := next((name for name, defaults in family.sections.items() if key in defaults), None):
            raise ConfigError(f"the model's config has {key!r} within {section}; pass {section}={{{key!r}: ...}}")
    config = _merged("config", stored, overrides, family.defaults)
    for name, defaults in family.sections.items():
        own, changes = (_renamed(_section(outer, name), family.synonyms) for outer in (stored, overrides))
        config[name] = _merged(name, own, changes, defaults)
    return config, family


def build(family: Family, config: Mapping[str, Any]) -> Architecture:
    architecture = family.build(family.with_defaults(config))
    for name, spec in architecture.tensors.items():
        if math.prod(spec.shape) > _MAX_TENSOR_SIZE:
            raise ConfigError(f"the config's sizes give {name!r} the shape {spec.shape}, which no machine can hold")
    return architecture


def stretched(config: Mapping[str, Any], overrides: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """What an override of YaRN changes in an export of the language model's config."""
    if "text_config" in family.sections:
        return yarn.stretched(family.with_defaults(config)["text_config"], overrides.get("text_config") or {})
    return yarn.stretched(family.with_defaults(config), overrides)


def exported_config(model: Model, dtype: str, *, untied: bool, counts: Mapping[str, int]) -> dict[str, Any]:
    """`counts` are those of the language model's left-out layers that the export lacks."""
    types = {"dtype": dtype, "torch_dtype": dtype}
    checkpoint = model.architecture.checkpoint
    config = _for_export({**model.config, **checkpoint.export_config, **types}, types, checkpoint.training_keys)
    tying = {"tie_word_embeddings": False} if untied else {}
    language = tying | (stretched(config, model.overrides, _family(config["model_type"])) if model.overrides else {})
    language |= counts
    if isinstance(config.get("text_config"), Mapping):
        repeated = {key: count for key, count in counts.items() if key in config}
        return config | tying | repeated | {"text_config": {**config["text_config"], **language}}
    return config | language


def _for_export(config: Mapping[str, Any], types: Mapping[str, str], dropped: Sequence[str]) -> dict[str, Any]:
    """Sections repeat the type. `auto_map` names Python files of the model's repository, which an export lacks."""
    kept = {key: types.get(key, x) for key, x in config.items() if key not in ("auto_map", *dropped)}
    return {key: _for_export(x, types, dropped) if isinstance(x, Mapping) else x for key, x in kept.items()}


def _section(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(config.get(name), Mapping | None):
        raise ConfigError(f"{name}: expected a dict, got {config[name]!r}")
    return dict(config.get(name) or {})


def _merged(
    name: str, stored: dict[str, Any], overrides: dict[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    of_rope = _ROPE_KEYS if "rope_theta" in defaults else ()
    known = {*stored, *defaults, *of_rope}
    if unknown := sorted(overrides.keys() - known):
        raise ConfigError(f"the model's {name} has no key {unknown[0]!r}; {suggest(unknown[0], known)}")
    config = {key: value for key, value in (stored | overrides).items() if key not in of_rope}
    if of_rope:
        config |= _merged_rope(_rope(stored), _rope(overrides))
        if defaults.get("rope_scaling") and config.get("rope_scaling", True) is None:
            # transformers reads null as the family's own scaling, so a choice of none is spelt out.
            chosen = "rope_scaling" in _rope(overrides) or stored.get("rope_scaling") or stored.get("rope_parameters")
            config["rope_scaling"] = {"rope_type": "default"} if chosen else dict(defaults["rope_scaling"])
        if _ROTATED in overrides and _ROTATED in (config.get("rope_scaling") or {}):  # That copy would come first.
            config["rope_scaling"] = config["rope_scaling"] | {_ROTATED: overrides[_ROTATED]}
    if isinstance(config.get("layer_types"), list):
        config["layer_types"] = _layer_types(config["layer_types"], overrides)
    return config


def _layer_types(kinds: list[Any], overrides: Mapping[str, Any]) -> list[Any] | None:
    """The list, made to agree with the overrides. A mixed one that the user gave stays as it is."""
    if "layer_types" in overrides and any(kind != kinds[0] for kind in kinds):
        return kinds
    if not overrides.keys().isdisjoint(_PERIODS) and "layer_types" not in overrides:
        return None
    depth = overrides.get("num_hidden_layers")
    if isinstance(depth, int) and 0 < depth <= MAX_LAYERS:  # transformers refuses a list of another length.
        return list(itertools.islice(itertools.cycle(kinds), depth))
    return kinds


def _family(model_type: Any) -> Family:
    entries = {entry.name: entry for entry in metadata.entry_points(group="jengine.models")}
    if not entries:
        raise ConfigError("no model family is registered; install jengine with pip, which registers them")
    if not isinstance(model_type, str) or model_type not in entries:
        raise ConfigError(
            f"model_type: {model_type!r} is not supported; choose from: {', '.join(sorted(entries))}; "
            "or add it, as docs/adding-a-model.md in jengine's repository shows"
        )
    return entries[model_type].load()


def _renamed(config: Mapping[str, Any], synonyms: Mapping[str, str]) -> dict[str, Any]:
    renamed = dict(config)
    for other, key in synonyms.items():
        if other in renamed:
            renamed[key] = _agreed({key: renamed.get(key), other: renamed.pop(other)})
    return renamed


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Whichever of theta and scaling this config sets, so that an override of one keeps the other."""
    thetas, scalings = {"rope_theta": config.get("rope_theta")}, {}
    for key in ("rope_scaling", "rope_parameters"):
        if config.get(key) is None:
            continue
        if not isinstance(config[key], Mapping):
            raise ConfigError(f"{key}: expected a dict, got {config[key]!r}")
        scaling = dict(config[key])
        thetas[f"{key}.rope_theta"] = scaling.pop("rope_theta", None)
        kind = _agreed({f"{key}.{name}": scaling.pop(name, None) for name in ("rope_type", "type")})
        if kind is not None or scaling:
            scalings[key] = {
                "rope_type": kind or "default",
                **(yarn.with_attention_factor(scaling) if kind == "yarn" else scaling),
            }
    rope = {} if (theta := _agreed(thetas)) is None else {"rope_theta": theta}
    if scalings or "rope_scaling" in config:
        rope["rope_scaling"] = None if (found := _agreed(scalings)) == {"rope_type": "default"} else found
    return rope


def _merged_rope(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Some keys lie among the scaling's, but say which features turn, and with what: a new scaling keeps them."""
    rope, scaling = stored | overrides, stored.get("rope_scaling") or {}
    if layout := {key: x for key, x in scaling.items() if key.startswith(("mrope_", _ROTATED))}:
        rope["rope_scaling"] = {"rope_type": "default"} | layout | (rope["rope_scaling"] or {})
    return rope


def _agreed(values: Mapping[str, Any]) -> Any:
    given = {key: value for key, value in values.items() if value is not None}
    first = next(iter(given.values()), None)
    if any(value != first for value in given.values()):
        raise ConfigError("conflicting values: " + " and ".join(f"{key}={value!r}" for key, value in given.items()))
    return first
