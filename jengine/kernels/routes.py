"""Copy tokens into rows ordered by expert, and add rows back up by token. Both ways are gathers."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jengine.kernels import gate, hopper


class Routes(NamedTuple):
    """A choice is one of a token's k experts. An index past the end stands for nothing."""

    rows: jax.Array  # [tokens, k]: the row of each choice.
    choices: jax.Array  # [rows]: the choice in each row, counted through the tokens.

    @classmethod
    def of(cls, experts: jax.Array, starts: jax.Array, rows: int) -> "Routes":
        """For [tokens, k] distinct `experts`, whose rows begin at `starts`. An expert of -1 is not routed."""
        picks = one_hot(experts, len(starts))
        place = starts[None] + jnp.cumsum(picks.any(axis=1), axis=0, dtype=jnp.int32) - 1
        own = jnp.where(experts >= 0, jnp.where(picks, place[:, None], 0).sum(axis=2), rows)
        return cls(own, jnp.full(rows, own.size).at[own.ravel()].set(jnp.arange(own.size), mode="drop"))

    @property
    def routed(self) -> jax.Array:
        """For each token, whether it has any row."""
        return (self.rows < len(self.choices)).any(axis=1)

    def dispatch(self, x: jax.Array) -> jax.Array:
        """From [tokens, width] to [rows, width], with zeros in the rows that no choice fills."""
        return sum_rows(x, self.choices[:, None] // self.rows.shape[1])

    def combine(self, rows: jax.Array) -> jax.Array:
        return sum_rows(rows, self.rows)

    def to_rows(self, values: jax.Array) -> jax.Array:
        """From a value for each choice, [tokens, k], to [rows, 1]."""
        return _take(values.ravel(), self.choices)[:, None]

    def to_choices(self, values: jax.Array) -> jax.Array:
        return _take(values[:, 0], self.rows)


def one_hot(experts: jax.Array, count: int) -> jax.Array:
    """From [tokens, k] to a boolean [tokens, k, count]."""
    return experts[:, :, None] == jnp.arange(count)[None, None]


def sum_rows(x: jax.Array, index: jax.Array) -> jax.Array:
    """For each line of `index`, the sum of those rows of `x`, taken in float32."""
    width, terms = x.shape[1], index.shape[1]
    if hopper.serves(x.dtype) and hopper.load("rows").takes(width) and gate.allows("hopper-rows", width, terms):
        return hopper.load("rows").sum_rows(x, index)
    return functools.reduce(jnp.add, (_take(x, column).astype(jnp.float32) for column in index.T)).astype(x.dtype)


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
