"""Learning rates by tensor name."""

from collections.abc import Mapping
from typing import Any

import optax

from jengine.errors import ConfigError, require_positive
from jengine.model import Architecture
from jengine.model.patterns import matching

_SETTING = "learning_rate_scales"


def scale_by_name(scales: Any, architecture: Architecture) -> optax.GradientTransformation:
    """Multiply the optimizer's updates, which is to multiply its rate. A tensor takes the first pattern that fits."""
    if not isinstance(scales, Mapping):
        raise ConfigError(f"{_SETTING}: expected a dict such as {{'visual': 0.1}}, got {scales!r}")
    factors: dict[str, float] = {}
    for pattern, factor in scales.items():
        require_positive(f"{_SETTING}[{pattern!r}]", factor)
        names = matching(_SETTING, pattern, architecture).intersection(architecture.trainable) - factors.keys()
        if not names:
            raise ConfigError(f"{_SETTING}: {pattern!r} matches only tensors that are frozen or fit an earlier pattern")
        factors |= dict.fromkeys(names, float(factor))
    return optax.stateless(
        lambda updates, _: updates | {name: x * updates[name] for name, x in sorted(factors.items())}
    )
