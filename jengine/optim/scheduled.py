"""Override a hyperparameter that follows a schedule.

Optax works such a value out inside `update`, so no change to its state can reach it. But the new state reports the very
value that was used, which identifies it in the traced update, where the override can take its place.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import core

from jengine.errors import ConfigError
from jengine.optim.hyperparameters import injected


def with_scheduled_overrides(
    update: Callable[[], tuple[Any, Any]], overrides: Mapping[str, jax.Array]
) -> tuple[Any, Any]:
    """Run `update`, which gives (updates, state), with `overrides` in place of what their schedules give."""
    if not overrides:
        return update()
    traced, shapes = jax.make_jaxpr(lambda *_: update(), return_shape=True)(*overrides.values())
    jaxpr, structure = traced.jaxpr, jax.tree.structure(shapes)
    read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    replacements = {}
    for node in injected(jax.tree.unflatten(structure, jaxpr.outvars)[1]):
        for name, given in zip(overrides, jaxpr.invars, strict=True):
            if name in getattr(node, "hyperparams_states", ()):
                used = node.hyperparams[name]
                if (
                    isinstance(used, core.Literal)
                    or id(used) not in read
                    or used.aval.str_short() != given.aval.str_short()
                ):
                    raise ConfigError(
                        f"optim_step: {name!r} follows a schedule that cannot be overridden in this optimizer; "
                        "give inject_hyperparams a number, and pass the scheduled value on each step"
                    )
                replacements[id(used)] = given

    def replaced(variables: Any) -> list[Any]:
        return [replacements.get(id(variable), variable) for variable in variables]

    equations = [equation.replace(invars=replaced(equation.invars)) for equation in jaxpr.eqns]
    edited = jaxpr.replace(eqns=equations, outvars=replaced(jaxpr.outvars))
    return jax.tree.unflatten(structure, jax.core.eval_jaxpr(edited, traced.consts, *overrides.values()))
