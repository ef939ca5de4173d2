"""What a package registers in the `jengine.models` entry-point group."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jengine.model.architecture import Architecture

MAX_LAYERS = 1024


@dataclasses.dataclass(frozen=True)
class Family:
    """The config keys that a family reads, with their defaults, and what builds its Architecture from them."""

    defaults: Mapping[str, Any]
    build: Callable[[Mapping[str, Any]], Architecture]
    synonyms: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Other names of those keys.
    # Brings a stored config, or its overrides, into the one spelling that `build` reads and an export has.
    respell: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict

    @property
    def sections(self) -> dict[str, Mapping[str, Any]]:
        """The configs within the config, such as `text_config`, with their own defaults. A RoPE scaling is none."""
        return {key: x for key, x in self.defaults.items() if isinstance(x, Mapping) and key != "rope_scaling"}

    def with_defaults(self, config: Mapping[str, Any]) -> dict[str, Any]:
        inner = {key: {**defaults, **(config.get(key) or {})} for key, defaults in self.sections.items()}
        return {**self.defaults, **config, **inner}
