"""The user's hooks, and the state of those that have one."""

import collections
import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.errors import ConfigError
from jengine.io.user_state import encode
from jengine.recipes.step_info import TrainStepInfo

logger = logging.getLogger(__name__)
Hook = Callable[..., object]


class Hooks:
    def __init__(self, hooks: Iterable[Hook]) -> None:
        if not isinstance(hooks, Iterable) or not all(map(callable, listed := list(hooks))):
            raise ConfigError(f"hooks: expected a list of functions, got {hooks!r}")
        self._hooks = [(hook, _asked_for(hook)) for hook in listed]
        self._with_state: dict[str, Any] = {}  # Under the names that checkpoints store: "Total", "Total 2" and so on.
        seen = collections.Counter[str]()
        for hook in listed:
            if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
                name = type(hook).__name__
                seen[name] += 1
                self._with_state[name if seen[name] == 1 else f"{name} {seen[name]}"] = hook
        self.state()  # Refuse a state that cannot be saved now, and not at the first checkpoint.

    def __call__(self, info: TrainStepInfo, engine: Engine, state: TrainState) -> None:
        offered = {"engine": engine, "state": state}
        for hook, names in self._hooks:
            hook(info, **{name: offered[name] for name in names})

    def state(self) -> dict[str, Any]:
        """Raises if it cannot be saved."""
        state = {name: hook.state_dict() for name, hook in self._with_state.items()}
        encode(state)
        return state

    def load(self, saved: dict[str, Any]) -> None:
        for name in saved | self._with_state:
            if name not in self._with_state:
                logger.warning("the checkpoint has the state of a hook %s, which this run lacks", name)
            elif name not in saved:
                logger.warning("the checkpoint has no state for the hook %s", name)
            else:
                self._with_state[name].load_state_dict(saved[name])


def _asked_for(hook: Hook) -> list[str]:
    """The hook's parameters after the first that have no default. One with a default is the hook's own business."""
    try:
        parameters = list(inspect.signature(hook, follow_wrapped=False).parameters.values())[1:]
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []
    names = [x.name for x in parameters if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    if unknown := [name for name in names if name not in ("engine", "state")]:
        raise ConfigError(f"hooks: after the step's info, a hook may take `engine` and `state`, but not {unknown[0]!r}")
    return names
