"""Keep some of a model's tensors from training."""

from collections.abc import Collection
from typing import Any

from jengine.errors import ConfigError
from jengine.model import Architecture, Part, Role
from jengine.model.patterns import matching


def with_frozen(architecture: Architecture, patterns: Any) -> Architecture:
    if patterns is None or isinstance(patterns, str):
        patterns = [] if patterns is None else [patterns]
    if not isinstance(patterns, Collection):
        raise ConfigError(f"freeze: expected a list of patterns of tensor names, got {patterns!r}")
    chosen = {name for pattern in patterns for name in matching("freeze", pattern, architecture)}
    if chosen.issuperset(architecture.trainable):
        raise ConfigError(f"freeze: {list(patterns)} leaves nothing to train")

    def frozen(part: Part) -> Part:
        specs = {
            path: spec._replace(role=Role.FROZEN)
            for path, spec in part.blueprint.tensors
            if spec.role is not Role.BASE and part.names[path] in chosen
        }
        return Part(part.blueprint.with_specs(specs), part.names) if specs else part

    return architecture.map_parts(frozen)
