"""Where an engine's programs run: the weights' layout, the processes, XLA's options and the allowed kernels."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import jax

from jengine.engine.lifecycle import tracing
from jengine.errors import memory_advice
from jengine.kernels import gate, hopper
from jengine.kernels.attention import Attention
from jengine.kernels.hopper import numbering
from jengine.model import Model
from jengine.parallel.group import Group
from jengine.parallel.layout import WeightLayout

Made = TypeVar("Made")


@dataclasses.dataclass(frozen=True)
class Kernels:
    """Which fast kernels a trace may use."""

    hopper: bool  # The environment's switch, as it was when the engine was built.
    verdicts: gate.Verdicts | None  # None where there is no card to check them on.

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with hopper.switched(self.hopper), gate.judged_by(self.verdicts):
            yield


@dataclasses.dataclass(frozen=True, eq=False)
class Runtime:
    """All that it takes to run a program of one's own on a state's compute copy, as sampling does."""

    model: Model
    layout: WeightLayout
    group: Group
    options: Mapping[str, Any]
    kernels: Kernels
    attention: Attention  # The kernel that an encoder attends with.
    _kept: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def once(self, make: Callable[..., Made], *settings: Hashable) -> Made:
        """`make(self, *settings)`, which is kept with its compiled programs for as long as the engine lives."""
        if (key := (make, *settings)) not in self._kept:
            self._kept[key] = make(self, *settings)
        return self._kept[key]


class Program:
    """A jitted function with the runtime's kernels and XLA options. Under a user's jit, the options are theirs."""

    def __init__(self, runtime: Runtime, function: Callable[..., Any], **settings: Any) -> None:
        self._kernels = runtime.kernels
        self._eager = jax.jit(function, compiler_options=dict(runtime.options), **settings)
        settings.pop("donate_argnums", None)
        self._nested = jax.jit(function, **settings)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        numbering.restart()
        try:
            with self._kernels.in_force():
                return (self._nested if tracing() else self._eager)(*args, **kwargs)
        except jax.errors.JaxRuntimeError as error:
            if advice := memory_advice(error):
                error.add_note(advice)
            raise

    def compile(self, *args: Any, **kwargs: Any) -> jax.stages.Compiled:
        """Compile what an eager call would run, without running it. The arguments may be abstract."""
        numbering.restart()
        with self._kernels.in_force():
            return self._eager.lower(*args, **kwargs).compile()
