"""Build a Config from a file, a dict and key=value overrides, with errors that name the key."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic

from jengine.errors import ConfigError, suggest
from jengine.recipes.config.parse import merge, parse_assignments, read_yaml
from jengine.recipes.config.schema import Config, LoraConfig, Section

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]
# On the command line these are taken as typed, and not as YAML.
_TEXT_KEYS = (
    "model.name",
    "model.adapter",
    "data.train",
    "data.eval",
    "data.chat_template",
    "checkpoint.weights_from",
    "log.wandb",
    "output_dir",
)
_SECTIONS = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
KEYS = ["output_dir", *(f"{name}.{key}" for name, section in _SECTIONS.items() for key in section.model_fields)]
KEYS += [f"model.lora.{key}" for key in LoraConfig.model_fields]


def load_config(source: ConfigLike, assignments: Iterable[str] = ()) -> Config:
    if isinstance(source, Config):
        source = source.model_dump()
    elif isinstance(source, str | os.PathLike):
        source = read_yaml(Path(os.path.expanduser(source)))
    elif not isinstance(source, Mapping):
        raise ConfigError(f"config: expected a YAML file or a dict, got {type(source).__name__}")
    settings, overrides = merge(source), merge(parse_assignments(assignments, _TEXT_KEYS))
    # An override of the run's length in one unit replaces the file's in the other.
    no_length = {"steps": None, "epochs": None}
    if all(isinstance(x.get("train"), dict) for x in (settings, overrides)) and overrides["train"].keys() & no_length:
        settings["train"] |= no_length
    settings = merge(settings, overrides)
    settings |= {name: {} for name in _SECTIONS if settings.get(name) is None}
    try:
        return Config.model_validate(settings)
    except pydantic.ValidationError as error:
        # A misspelt key comes first, as it may be why another is missing.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise ConfigError("; ".join(map(_explain, problems))) from None


def _explain(problem: Mapping[str, Any]) -> str:
    key, value = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "extra_forbidden":
        if isinstance(value, dict) and value and len(problem["loc"]) == 1:
            key = f"{key}.{next(iter(value))}"
        elsewhere = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
        return f"unknown key {key!r}; {f'did you mean {elsewhere[0]!r}?' if elsewhere else suggest(key, KEYS)}"
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "model_type":
        example = next(known for known in KEYS if known.startswith(f"{key}."))
        return f"{key}: expected a section with keys such as {example}, got {reprlib.repr(value)}"
    return f"{key}: {problem['msg'].removeprefix('Value error, ')}, got {reprlib.repr(value)}"
