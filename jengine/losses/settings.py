"""What the built-in losses share: checked settings, and checked inputs."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import jax

from jengine.errors import ConfigError, DatumError, suggest, unboxed


@dataclasses.dataclass(frozen=True)
class Settings:
    """A loss whose fields are numbers of at least 0."""

    __name__ = ""

    def replace(self, **settings: Any) -> Self:
        """The same loss with other settings. New values compile nothing."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        for name, value in settings.items():
            if name not in defaults:
                raise ConfigError(f"{self.__name__}: there is no setting {name!r}; {suggest(name, defaults)}")
            if not isinstance(value, jax.core.Tracer) and not (value is None and defaults[name] is None):
                settings[name] = self._number(name, value)
        changed = dataclasses.replace(self, **settings)
        if not any(isinstance(value, jax.core.Tracer) for value in vars(changed).values()):
            changed.check()
        return changed

    def check(self) -> None:
        """Refuse values that are numbers and still make no sense."""

    def _number(self, name: str, value: Any) -> float:
        """Always a Python float, because jit compiles again for another type."""
        number = unboxed(value)
        most = math.inf if name == "clip_high" else 3e38
        if isinstance(number, bool) or not isinstance(number, numbers.Real) or not 0 <= float(number) <= most:
            raise ConfigError(f"{self.__name__}: {name}: expected a finite number of at least 0, got {value!r}")
        return float(number)


Loss = TypeVar("Loss", bound=Settings)


def register_loss(cls: type[Loss]) -> type[Loss]:
    """Make a pytree of the settings, whose structure equals no other class's.

    Under `register_dataclass`, two classes with as many fields have equal structures. JAX 0.10's jit then now and then
    runs the program of one for the other.
    """
    keys = [jax.tree_util.GetAttrKey(x.name) for x in dataclasses.fields(cls)]
    jax.tree_util.register_pytree_with_keys(
        cls, lambda loss: ([(key, getattr(loss, key.name)) for key in keys], None), lambda _, values: cls(*values)
    )
    return cls


def field(inputs: Mapping[str, jax.Array], name: str, shape: tuple[int, ...]) -> jax.Array:
    if inputs[name].shape != shape:
        each = f"shape {list(shape[1:])}" if shape[1:] else "one number"
        raise DatumError(f"{name}: expected {each} for each token, got shape {list(inputs[name].shape[1:])}")
    return inputs[name]
