"""Describe the public surface of the jengine that is imported, and compare two such descriptions."""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import io
import json
import tomllib
import typing
from pathlib import Path
from unittest import mock

import pydantic

import jengine
import jengine.testing
from compat import RELEASED
from jengine.cli.main import main
from jengine.cli.workloads import WORKLOADS
from jengine.recipes.config.load import load_config

# Users build these classes, and only read the others.
CONSTRUCTED = ("BatchForwardInfo", "Datum", "Engine", "Lora", "Statistic")
# The manual calls the rest of these opaque.
OPAQUE = {"Batch": {"restore"}, "Model": {"config", "name"}, "TrainState": {"step"}}
UNDOCUMENTED = {"Lora.scale", "TrainStepInfo.of"}


def breaks(released, today, path=""):
    """A line for each thing that `released` describes and `today` lacks or has changed. Additions are no break."""
    found = []
    for key, before in released.items():
        where = f"{path} {key}".strip()
        if key not in today:
            found.append(f"{where} is gone")
        elif key != "default" and isinstance(before, dict):
            found += breaks(before, today[key], where)
        elif not _keeps(key, before, today[key]):
            found.append(f"{where} was {before!r} and is now {today[key]!r}")
    return found


def _keeps(key, before, now):
    if key == "positional":
        return now[: len(before)] == before
    if key == "required":
        return set(now) <= set(before)
    if key in ("bases", "choices"):
        return set(before) <= set(now)
    return now == before


def python_names():
    found = {}
    for module in (jengine, jengine.losses, jengine.testing):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                found |= _class(f"{module.__name__}.{name}", value)
            elif inspect.isfunction(value):
                found[f"{module.__name__}.{name}"] = _signature(value)
            elif dataclasses.is_dataclass(value):
                found[f"{module.__name__}.{name}"] = _signature(value) | {"settings": _settings(value)}
            else:
                found[f"{module.__name__}.{name}"] = {}
    return found


def _settings(loss):
    """What `replace` takes."""
    return {name: {"default": value} for name, value in vars(loss.replace()).items()}


def _class(path, cls):
    bases = [base.__name__ for base in cls.__mro__[1:-1] if base in (int, Exception) or base.__name__ in dir(jengine)]
    found = {path: {"bases": bases} | (_signature(cls) if cls.__name__ in CONSTRUCTED else {})}
    if issubclass(cls, enum.Enum):
        return found | {f"{path}.{member.name}": {"value": member.value} for member in cls}
    if issubclass(cls, Exception):
        return found
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for name in sorted(OPAQUE.get(cls.__name__, {*dir(cls), *fields}) & {*dir(cls), *fields}):
        if not name.startswith("_") and f"{cls.__name__}.{name}" not in UNDOCUMENTED:
            member = getattr(cls, name, None)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            found[f"{path}.{name}"] = _signature(member) if is_method else {}
    return found


def _signature(function):
    found = {"positional": [], "required": [], "keywords": {}}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            found["keywords"]["**"] = {}
        elif name != "self" and parameter.kind is not parameter.VAR_POSITIONAL:
            required = parameter.default is parameter.empty
            if required:
                found["required"].append(name)
            if parameter.kind is not parameter.KEYWORD_ONLY:
                found["positional"].append(name)
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                found["keywords"][name] = {} if required else {"default": _as_json(parameter.default)}
    return found


def _as_json(default):
    return json.loads(json.dumps(default, default=lambda value: getattr(value, "__name__", str(value))))


def commands():
    found = {}
    [subparsers] = (action for action in _parser()._actions if action.nargs == argparse.PARSER)
    for command, parser in subparsers.choices.items():
        flags = {flag: action for action in parser._actions for flag in action.option_strings}
        found[f"jengine {command}"] = {
            "positional": [_argument(action) for action in parser._actions if not action.option_strings],
            "required": [flag for flag, action in flags.items() if action.required],
        }
        found |= {f"jengine {command} {flag}": _argument(action) for flag, action in flags.items()}
    return found | {"jengine bench WORKLOAD": {"choices": list(WORKLOADS)}}


def _parser():
    """The parser that the command builds, caught as it starts to parse."""
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse:
        with contextlib.suppress(SystemExit):
            main([])
        return parse.call_args.args[0]


def _argument(action):
    choices = {"choices": list(action.choices)} if action.choices else {}
    return {"nargs": action.nargs, "default": _as_json(action.default)} | choices


def config_keys():
    least = {"model.name": "NAME", "data.train": "FILE"}
    optional_sections = {"model.lora": {}, "data.train": [{"path": "FILE"}]}
    return _section(load_config(least | optional_sections)) | _section(load_config(least))


def _section(section, prefix=""):
    found = {}
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, pydantic.BaseModel):
            found |= _section(inner, f"{prefix}{name}.")
        else:
            choices = _literals(field.annotation)
            found[prefix + name] = {"default": _as_json(value)} | ({"choices": choices} if choices else {})
    return found


def _literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in _literals(inner)]


def package():
    project = tomllib.loads((Path(jengine.__file__).parents[1] / "pyproject.toml").read_text())["project"]
    return {
        "extras": {"choices": list(project["optional-dependencies"])},
        "scripts": {"choices": list(project["scripts"])},
        "model types": {"choices": list(project["entry-points"]["jengine.models"])},
    }


def json_keys():
    model, pairs = RELEASED / "files/dense", RELEASED / "files/pairs.jsonl"
    sizes = ["vocab_size=32", "hidden_size=16", "intermediate_size=16", "num_hidden_layers=1", "head_dim=8"]
    sizes += ["num_attention_heads=1", "num_key_value_heads=1"]
    plan = _printed("plan", f"model.name={model}", "data.max_length=64", "--devices", 1, "--json")
    return {
        "inspect": keys_of(_printed("inspect", pairs, "--model", model, "--json")),
        "plan": keys_of(plan),
        "bench": keys_of(
            _printed("bench", "dense", *sizes, "--steps", 3, "--max-length", 4, "--microbatch-tokens", 64)
        ),
    }


def _printed(*words):
    """The first line of a command's JSON."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([str(word) for word in words]) == 0
    return json.loads(output.getvalue().splitlines()[0])


def keys_of(value):
    """The tree of a JSON value's keys. A list has those of its first item."""
    if isinstance(value, list) and value:
        return keys_of(value[0])
    return {key: keys_of(inner) for key, inner in value.items()} if isinstance(value, dict) else {}


PARTS = {part.__name__: part for part in (python_names, commands, config_keys, package, json_keys)}
