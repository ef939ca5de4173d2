"""Values that declare how they combine, so that the engine can fold them without knowing their names."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")
Reduction = Literal["sum", "max", "min", "mean"]
PAIRWISE = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Statistic:
    """An array and its reduction. A loss gives one value a token, reduced over the call or over each Datum.

    Args:
        value: The array.
        reduction: "sum", "max" or "min". A loss may also ask for the "mean" over a call.
        per: "call" reports it in `result.statistics`, and "datum" in each Datum's `outputs`.
    """

    value: jax.Array
    reduction: Reduction = dataclasses.field(default="sum", metadata={"static": True})
    per: Literal["call", "datum"] = dataclasses.field(default="call", metadata={"static": True})


class Mean(NamedTuple):
    total: jax.Array
    tokens: jax.Array

    @property
    def value(self) -> jax.Array:
        return ratio(self.total, self.tokens)


def is_statistic(node: Any) -> bool:
    return isinstance(node, Statistic)


def map_statistics(function: Callable[..., jax.Array], tree: Tree, *rest: Tree) -> Tree:
    """Apply `function(reduction, *values)` throughout a tree. An array outside a Statistic is a sum."""

    def apply(first: Any, *others: Any) -> Any:
        if not is_statistic(first):
            return function("sum", first, *others)
        value = function(first.reduction, first.value, *(other.value for other in others))
        return dataclasses.replace(first, value=value)

    return jax.tree.map(apply, tree, *rest, is_leaf=is_statistic)


def fold(left: Tree, right: Tree) -> Tree:
    return map_statistics(lambda reduction, a, b: PAIRWISE[reduction](a, b), left, right)


def neutral(tree: Tree) -> Tree:
    """The tree that `fold` ignores. Takes arrays or their shapes."""

    def fill(reduction: Reduction, like: jax.Array) -> jax.Array:
        if jnp.issubdtype(like.dtype, jnp.integer):
            lowest, highest = float(jnp.iinfo(like.dtype).min), float(jnp.iinfo(like.dtype).max)
        else:
            lowest, highest = -jnp.inf, jnp.inf
        return jnp.full(like.shape, {"sum": 0, "max": lowest, "min": highest}[reduction], like.dtype)

    return map_statistics(fill, tree)


def ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """The quotient, or 0 where the denominator is 0."""
    return jnp.where(denominator > 0, numerator / jnp.where(denominator > 0, denominator, 1), 0.0)
