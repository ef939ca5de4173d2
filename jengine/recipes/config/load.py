"""Build a Config from a file, a dict and key=value overrides, with errors that name the key."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import pydantic

from jengine.errors import ConfigError
from jengine.io.locations import local_path
from jengine.recipes.config.fields import Section
from jengine.recipes.config.hints import hint
from jengine.recipes.config.model import LoraConfig
from jengine.recipes.config.parse import merge, parse_assignments, read_yaml
from jengine.recipes.config.schema import Config
from jengine.recipes.config.steps import count_steps

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]
# On the command line these are taken as typed, and not as YAML.
TEXT_KEYS = (
    "model.name",
    "model.revision",
    "model.tokenizer",
    "model.adapter",
    "loss.teacher",
    "data.train",
    "data.eval",
    "data.chat_template",
    "rl.system_prompt",
    "checkpoint.weights_from",
    "log.wandb",
    "output_dir",
)
_PROBLEMS_SHOWN = 20
Checked = TypeVar("Checked", bound=Section)


def _sections_of(schema: type[Section]) -> dict[str, type[Section]]:
    kinds = {name: field.annotation for name, field in schema.model_fields.items()}
    return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Section)}


def keys_of(schema: type[Section]) -> list[str]:
    sections = _sections_of(schema)
    keys = [name for name in schema.model_fields if name not in sections]
    keys += [f"{name}.{key}" for name, section in sections.items() for key in section.model_fields]
    return keys + [f"model.lora.{key}" for key in LoraConfig.model_fields]


_SECTIONS, KEYS = _sections_of(Config), keys_of(Config)


def load_config(source: ConfigLike, assignments: Iterable[str] = ()) -> Config:
    return check_settings(read_settings(source, assignments))


def read_settings(source: ConfigLike, assignments: Iterable[str] = ()) -> dict[str, Any]:
    """As nested dicts, with every section, and not yet checked."""
    if isinstance(source, Config):
        source = source.model_dump()
    elif isinstance(source, str | os.PathLike):
        source = read_yaml(local_path(source))
    elif not isinstance(source, Mapping):
        raise ConfigError(f"config: expected a YAML file or a dict, got {type(source).__name__}")
    overrides = merge(parse_assignments(assignments, TEXT_KEYS))
    # Either of these on the command line replaces both in the file.
    if isinstance(train := overrides.get("train"), dict) and train.keys() & {"steps", "epochs"}:
        overrides["train"] = {"steps": None, "epochs": None} | train
    settings = merge(source, overrides)
    return settings | {name: {} for name in _SECTIONS if settings.get(name) is None}


def validated(schema: type[Checked], settings: Mapping[str, Any]) -> Checked:
    try:
        return schema.model_validate(settings)
    except pydantic.ValidationError as error:
        # A misspelt key comes first, as it may be why another is missing.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        more = [f"and {len(problems) - _PROBLEMS_SHOWN:,} more"] if len(problems) > _PROBLEMS_SHOWN else []
        shown = (_explain(problem, keys_of(schema)) for problem in problems[:_PROBLEMS_SHOWN])
        raise ConfigError("; ".join([*shown, *more])) from None


def check_settings(settings: Mapping[str, Any]) -> Config:
    config = validated(Config, settings)
    if conflict := config.rl.conflict():
        raise ConfigError(conflict)
    if config.rl.reward and (given := list(config.loss.model_dump(exclude_none=True))):
        raise ConfigError(f"loss.{given[0]} does not go with rl.reward, whose loss is set by rl.loss")
    count_steps(config, steps_per_epoch=1)  # What is too long with any data is refused before the data is read.
    if config.loss.chosen:
        config.loss.check_settings_of(config.loss.chosen)
    return config


def _explain(problem: Mapping[str, Any], keys: list[str]) -> str:
    key = ".".join(map(str, problem["loc"]))
    value = problem["input"]
    if problem["type"] == "extra_forbidden":
        if isinstance(value, dict) and value and len(problem["loc"]) == 1:  # A misspelt section: name its first key.
            key = f"{key}.{next(iter(value))}"
        return f"unknown key {key[:200]!r}; {hint(key[:200], keys)}"
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "model_type":
        example = next(known for known in keys if known.startswith(f"{key}."))
        return f"{key}: expected a section with keys such as {example}, got {reprlib.repr(value)}"
    return f"{key}: {problem['msg'].removeprefix('Value error, ')}, got {reprlib.repr(value)}"
