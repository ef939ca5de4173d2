"""Read YAML and key=value settings into nested dicts."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from jengine.errors import ConfigError

MAX_CONFIG_BYTES = 2**20
_PATTERNS = "learning_rate_scales"  # Its keys are patterns of tensor names, whose dots do not nest.


class _Loader(yaml.SafeLoader):
    """Reads 1e-5 as a number and 010 as ten, as YAML 1.2 does, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_KEPT = ("null", "bool", "merge")
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.rpartition(":")[2] in _KEPT]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("!int", re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    "!float", re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$"), list("-+.0123456789")
)
_Loader.add_constructor("!int", lambda _, node: int(node.value.replace("_", "")))
_Loader.add_constructor("!float", lambda _, node: float(node.value))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path}: larger than the limit of {MAX_CONFIG_BYTES:,} bytes for a config")
    settings = _parse(content, str(path))
    if not isinstance(settings, dict | None):
        raise ConfigError(f"{path}: expected `key: value` lines, got a {type(settings).__name__}")
    return settings or {}


def parse_assignments(assignments: Iterable[str], text_keys: Iterable[str] = ()) -> dict[str, Any]:
    """Values are YAML, but for those of `text_keys`: a path named 2024 or `a: b` stays as it is typed."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not key or not equals:
            raise ConfigError(f"expected key=value, got {assignment!r}")
        settings[key] = value if key in text_keys and value != "null" else _parse(value, key)
    return settings


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts from dotted keys. A later layer replaces single values and keeps their siblings."""
    merged: dict[str, Any] = {}
    for layer in layers:
        _merge_into(merged, layer, depth=0)
    return merged


def _merge_into(target: dict[str, Any], layer: Mapping[str, Any], depth: int, nests: bool = True) -> None:
    if depth > 5:
        raise ConfigError("the settings are nested too deeply")
    for dotted, value in layer.items():
        key, dot, rest = str(dotted).partition(".") if nests else (str(dotted), "", "")
        if dot or isinstance(value, Mapping):
            if not isinstance(target.get(key), dict):
                target[key] = {}
            _merge_into(target[key], {rest: value} if dot else value, depth + 1, key != _PATTERNS)
        else:
            target[key] = value


def _parse(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        raise ConfigError(f"{where}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{where}: not valid YAML: {str(error).partition(chr(10))[0]}") from None
