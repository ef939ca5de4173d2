"""What a forward pass keeps for its backward pass, which may come several ticks later."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Var


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Saved:
    """The pull-back of `jax.vjp`, less the arrays that the backward pass has anyway, such as the weights."""

    activations: list[jax.Array]
    structure: Any = dataclasses.field(metadata={"static": True})
    # For each leaf of the pull-back, its index among the known leaves, or None for the next activation.
    sources: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def record(cls, forward: Callable[..., Any], known: Any, *inputs: Any) -> tuple["Saved", Any]:
        """Run `forward(known, *inputs)`, which gives a pull-back and its results.

        A leaf of the pull-back is known if the traced function returns one of the `known` arguments as that leaf.
        """
        jitted = jax.jit(forward)
        jaxpr = jitted.trace(known, *inputs).jaxpr.jaxpr
        pull_back, results = jitted(known, *inputs)
        leaves, structure = jax.tree.flatten(pull_back)
        index_of = {var: index for index, var in enumerate(jaxpr.invars[: len(jax.tree.leaves(known))])}
        sources = tuple(index_of.get(x) if isinstance(x, Var) else None for x in jaxpr.outvars[: len(leaves)])
        activations = [x for x, source in zip(leaves, sources, strict=True) if source is None]
        return cls(activations, structure, sources), results

    def pull_back(self, known: Any) -> Callable[..., Any]:
        activations = iter(self.activations)
        known = jax.tree.leaves(known)
        return self.structure.unflatten([next(activations) if at is None else known[at] for at in self.sources])

    def write(self, index: jax.Array, saved: "Saved") -> "Saved":
        """For a ring buffer, whose activations have a leading axis of passes in flight."""
        pairs = zip(self.activations, saved.activations, strict=True)
        return dataclasses.replace(self, activations=[jax.lax.dynamic_update_index_in_dim(*x, index, 0) for x in pairs])

    def read(self, index: jax.Array) -> "Saved":
        return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), self)
