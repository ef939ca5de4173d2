"""A row or a message that remembers which of its keys were read, so that the others can be named."""

import json
import math
from collections.abc import Mapping
from typing import Any

from jengine.errors import DatumError

_FLAGS = {"true": True, "false": False}


class Fields:
    """A null counts as absent, because a table gives each row the keys of all others."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self.read: set[str] = set()

    def find(self, *names: str) -> str | None:
        """The first of these names that has a value. This does not count as reading it."""
        return next((name for name in names if self.values.get(name) is not None), None)

    def peek(self, *names: str) -> Any:
        name = self.find(*names)
        return None if name is None else self.values[name]

    def take(self, *names: str) -> Any:
        if (name := self.find(*names)) is None:
            return None
        self.read.add(name)
        return self.values[name]

    def unread(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name not in self.read and value is not None}


def plain_name(key: Any) -> str:
    return str(key).strip().lower()


def plain_cells(given: Mapping[Any, Any]) -> dict[str, Any]:
    """Under plain names, and with a null for NaN, which pandas writes for an empty cell."""
    return {plain_name(k): None if isinstance(v, float) and math.isnan(v) else v for k, v in given.items()}


def parse_json_text(value: Any, where: str) -> Any:
    """Tables often hold a list or an object as JSON text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise DatumError(f"{where}: expected JSON, got {value!r:.80}: {error}") from None


def as_flag(value: Any) -> Any:
    """True or False, also where CSV has made text of it. Any other value is returned as it is."""
    return _FLAGS.get(plain_name(value), value) if isinstance(value, str) else value


def as_weight(value: Any) -> float | None:
    """A flag, or a finite number that is not negative. None for anything else."""
    try:
        weight = float(as_flag(value))
    except (TypeError, ValueError, OverflowError):
        return None
    return weight if math.isfinite(weight) and 0 <= weight < 1e18 else None
