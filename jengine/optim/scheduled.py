"""Override a hyperparameter that follows a schedule.

Optax ignores the state's value of such a hyperparameter, and has no way to set it. `inject_hyperparams` keeps its
schedules in a dict that its `update` closes over, so we swap the schedule there while the step is traced.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import optax

from jengine.errors import ConfigError
from jengine.optim.hyperparameters import injected


class _Overridden(NamedTuple):
    """An `optax.schedules.StatefulSchedule` that gives `value`, and advances as the schedule it stands in for."""

    init: Any
    update: Any
    value: jax.Array

    def __call__(self, state: Any, **_: Any) -> jax.Array:
        return self.value


def with_scheduled_overrides(optimizer: optax.GradientTransformation, overrides: Mapping[str, jax.Array]) -> Any:
    """`optimizer.update`, with `overrides` in place of what their schedules give."""

    def update(updates: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        scheduled = [name for name in overrides if any(name in node.hyperparams_states for node in injected(state))]
        with contextlib.ExitStack() as undo:
            for name in scheduled:
                _swap_schedules(optimizer, name, overrides[name], undo)
            updates, state = optimizer.update(updates, state, params, **extra_args)
        for name in scheduled:
            _check_used(state, name, overrides[name])
        return updates, state

    return update


def _swap_schedules(optimizer: Any, name: str, value: jax.Array, undo: contextlib.ExitStack) -> Any:
    """Give `optimizer` back, with `value` for each of its schedules called `name` until `undo` closes."""

    def swapping(factory: Callable[..., Any]) -> Callable[..., Any]:
        return lambda **settings: _swap_schedules(factory(**settings), name, value, undo)

    for found in list(_reachable(optimizer, set())):
        if isinstance(found, dict) and isinstance(schedule := found.get(name), optax.schedules.StatefulSchedule):
            found[name] = _Overridden(schedule.init, schedule.update, value)
            undo.callback(found.update, {name: schedule})
        elif inspect.isfunction(found) and "inner_factory" in found.__code__.co_freevars and found.__closure__:
            # An `inject_hyperparams` builds its inner optimizer on each update, and that may have schedules too.
            cell = found.__closure__[found.__code__.co_freevars.index("inner_factory")]
            undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = swapping(cell.cell_contents)
    return optimizer


def _reachable(value: Any, seen: set[Any]) -> Iterator[Any]:
    """An optimizer's functions, and all that they close over."""
    yield value
    children: Any = ()
    if isinstance(value, dict):
        children = value.values()
    elif isinstance(value, tuple | list):
        children = value
    elif isinstance(value, functools.partial):
        children = value.func, value.args, value.keywords
    elif (inspect.isfunction(value) or inspect.ismethod(value)) and value not in seen:
        seen.add(value)
        with contextlib.suppress(ValueError):  # It closes over a variable that was never assigned.
            variables = inspect.getclosurevars(value)
            owner = getattr(value, "__self__", None)
            children = variables.nonlocals, variables.globals, getattr(owner, "__dict__", None)
    for child in children:
        yield from _reachable(child, seen)


def _check_used(state: Any, name: str, value: jax.Array) -> None:
    """The new state reports the value that was used, so an override is never ignored in silence."""
    if any(node.hyperparams[name] is not value for node in injected(state) if name in node.hyperparams_states):
        raise ConfigError(
            f"optim_step: {name!r} follows a schedule that cannot be overridden in this optimizer; "
            "give inject_hyperparams a number, and pass the scheduled value on each step"
        )
