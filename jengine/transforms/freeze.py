"""Keep some of a model's tensors from training."""

from collections.abc import Collection
from typing import Any

from jengine.errors import ConfigError
from jengine.model import Architecture, Part
from jengine.model.patterns import matching


def with_frozen(architecture: Architecture, patterns: Any) -> Architecture:
    patterns = [patterns] if isinstance(patterns, str) else () if patterns is None else patterns
    if not isinstance(patterns, Collection):
        raise ConfigError(f"freeze: expected a list of patterns of tensor names, got {patterns!r}")
    chosen = {name for pattern in patterns for name in matching("freeze", pattern, architecture)}
    if chosen.issuperset(architecture.trainable):
        raise ConfigError(f"freeze: {list(patterns)} leaves nothing to train")

    def still(part: Part) -> Part:
        specs = {
            path: spec._replace(trainable=False, frozen=True)
            for path, spec in part.blueprint.tensors
            if not spec.fixed and part.names[path] in chosen
        }
        return Part(part.blueprint.with_specs(specs), part.names) if specs else part

    return architecture.map_parts(still)
