"""Read YAML and key=value settings into nested dicts."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from jengine.errors import ConfigError

MAX_CONFIG_BYTES = 2**20
_MAX_DEPTH = 5
_MAX_YAML_DEPTH = 50
_MAX_ALIASED = 2**18  # Values and characters that aliases may add in all.
_PATTERNS = "learning_rate_scales"  # Its keys are patterns of tensor names, so their dots do not nest.


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key and aliases that would fill the memory, and reads numbers as people mean them."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._depth = 0
        self._size = 0  # Of all that has been read, as it would be with each alias written out.
        self._aliased = 0
        self._sizes: dict[str, int] = {}  # Of each anchor's value, once it has ended.

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self._size
        is_alias = isinstance(event, yaml.AliasEvent)
        self._depth += 1
        holds_itself = is_alias and event.anchor in self.anchors and event.anchor not in self._sizes
        if self._depth > _MAX_YAML_DEPTH or holds_itself:
            raise yaml.MarkedYAMLError(problem="it is nested too deeply", problem_mark=event.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            self._size += self._sizes[event.anchor]
            self._aliased += self._sizes[event.anchor]
            if self._aliased > _MAX_ALIASED:
                problem = f"its aliases stand for more than the limit of {_MAX_ALIASED:,} values and characters"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
            return node
        self._size += 1 + len(getattr(event, "value", ""))
        if event.anchor is not None:
            self._sizes[event.anchor] = self._size - before
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# PyYAML would read 1e-5 as text, 010 as eight, 1:30 as ninety and a folder named 2024-01-02 as a date.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":bool", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})$")
_FLOAT = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", _INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, list("-+.0123456789"))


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
    """Values are parsed as YAML, except those of `text_keys`, so that a path named 2024 or `a: b` stays text."""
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


def _merge_into(target: dict[str, Any], layer: Mapping[str, Any], depth: int, dots_nest: bool = True) -> None:
    if depth > _MAX_DEPTH:
        raise ConfigError("the settings are nested too deeply")
    for name, value in layer.items():
        key = str(name)
        if dots_nest and "." in key:
            key, rest = key.split(".", 1)
            value = {rest: value}
        if isinstance(value, Mapping):
            if not isinstance(target.get(key), dict):
                target[key] = {}
            _merge_into(target[key], value, depth + 1, dots_nest=key != _PATTERNS)
        else:
            target[key] = value


def _parse(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        has_nbsp = error.problem_mark and "\xa0" in (error.problem_mark.buffer or "")  # As in text from a web page.
        hint = "; the text has a no-break space, which YAML does not take as a space" if has_nbsp else ""
        raise ConfigError(f"{where}{line}: not valid YAML: {error.problem}{hint}") from None
    # PyYAML does not check a value against its explicit tag, as in `!!bool 3`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        first_line = str(error).partition("\n")[0]
        raise ConfigError(f"{where}: not valid YAML: {first_line}") from None
