"""What a forward pass keeps for its backward pass, which may come several ticks later."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Saved:
    """The pull-back of `jax.vjp` without the arrays that the backward pass has anyway, such as the weights."""

    activations: list[jax.Array]
    structure: Any = dataclasses.field(metadata={"static": True})
    # For each leaf of the pull-back, its index among the known leaves, or None for the next activation.
    sources: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, pull_back: Callable[..., Any], known: Any) -> "Saved":
        leaves, structure = jax.tree.flatten(pull_back)
        indices = {id(x): index for index, x in enumerate(jax.tree.leaves(known))}
        return cls([x for x in leaves if id(x) not in indices], structure, tuple(indices.get(id(x)) for x in leaves))

    def pull_back(self, known: Any) -> Callable[..., Any]:
        activations, known = iter(self.activations), jax.tree.leaves(known)
        return self.structure.unflatten([next(activations) if at is None else known[at] for at in self.sources])

    def write(self, place: jax.Array, saved: "Saved") -> "Saved":
        """For a ring, whose activations have a leading axis of places."""
        pairs = zip(self.activations, saved.activations, strict=True)
        return dataclasses.replace(self, activations=[jax.lax.dynamic_update_index_in_dim(*x, place, 0) for x in pairs])

    def read(self, place: jax.Array) -> "Saved":
        return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, place, keepdims=False), self)
