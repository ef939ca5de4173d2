"""Choose the keys that each query attends to, by an indexer's scores of groups of keys.

A Datum's keys form groups from its first token on. A query sees the best of the groups that are whole, and all that it
can see of the group that is not. A group's score is Σ relu(query · key) over the indexer's heads. Of groups that score
alike, the earlier wins.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.kernels.matmul import einsum

WORD = 32  # Keys in each int32 of a selection.
_QUERIES_AT_ONCE = 1024


@dataclasses.dataclass(frozen=True)
class IndexerSpec:
    heads: int
    head_dim: int
    group: int  # Keys in a group.
    budget: int  # The most keys of whole groups that a query sees; a multiple of `group`.

    def limits(self, keys: Any) -> Any:
        """Whether a query would see fewer than all of this many keys."""
        return keys >= self.budget + self.group


class Index(NamedTuple):
    queries: jax.Array  # [tokens, heads, head_dim]
    keys: jax.Array  # [tokens, head_dim]. Only a group's last token is read, and it stands for the group.


def select(index: Index, spec: IndexerSpec, places: jax.Array, first: jax.Array) -> jax.Array:
    """[keys / WORD, queries]: a bit for each key, which is 0 if the query leaves it out. Other limits are the spans'.

    `places` are the queries' own among the keys, and `first` gives each key the first of its Datum.
    """
    keys, group = jnp.arange(len(first)), spec.group
    last = keys + (first - keys - 1) % group  # Of each key's group.
    # Groups do not overlap, so at most one ends in each run of `group` keys. That run is its slot.
    ends = _in_runs(jnp.where(last == keys, keys, -1), group, -1).max(axis=1)
    group_keys = index.keys[ends]

    def of_block(queries: jax.Array, places: jax.Array) -> jax.Array:
        scores = einsum("sd,qhd->sqh", group_keys, queries, jnp.float32)
        # The bits of floats that are not negative are ordered as integers are.
        ranks = lax.bitcast_convert_type(jnp.where(scores > 0, scores, 0.0).sum(axis=2), jnp.int32)
        whole = (first[places][None] <= ends[:, None]) & (ends[:, None] <= places[None])
        best = _best(jnp.where(whole, ranks, -1), spec.budget // group)
        return packed(best.at[last // group].get(mode="clip") | (last[:, None] > places[None]))

    def all_keys(_: jax.Array, places: jax.Array) -> jax.Array:
        return jnp.full((-(-len(keys) // WORD), len(places)), -1, jnp.int32)

    def if_needed(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        seen = block[1] - first[block[1]] + 1
        return lax.cond(spec.limits(seen.max()), of_block, all_keys, *block)

    size = min(_QUERIES_AT_ONCE, len(places))
    bits = lax.map(if_needed, (_in_runs(index.queries, size, 0), _in_runs(places, size, 0)))
    return bits.swapaxes(0, 1).reshape(bits.shape[1], -1)[:, : len(places)]


def packed(seen: jax.Array) -> jax.Array:
    """From booleans of shape [keys, queries] to a selection."""
    bits = _in_runs(seen, WORD, True).astype(jnp.int32) << jnp.arange(WORD, dtype=jnp.int32)[None, :, None]
    return bits.sum(axis=1, dtype=jnp.int32)


def padded(selection: jax.Array, keys: int, queries: int) -> jax.Array:
    """For at least this many keys, and this many queries. The added ones leave nothing out."""
    extra = max(-(-keys // WORD) - len(selection), 0), queries - selection.shape[1]
    return jnp.pad(selection, [(0, count) for count in extra], constant_values=-1)


def _best(ranks: jax.Array, count: int) -> jax.Array:
    """The `count` highest of each column, less any that are negative. A search bit by bit needs no sort."""

    def with_next_bit(step: jax.Array, lowest: jax.Array) -> jax.Array:
        higher = lowest | (1 << (30 - step))
        return jnp.where((ranks >= higher).sum(axis=0, keepdims=True) >= count, higher, lowest)

    lowest = lax.fori_loop(0, 31, with_next_bit, jnp.zeros_like(ranks[:1]))
    above, level = ranks > lowest, ranks == lowest
    return above | (level & (jnp.cumsum(level, axis=0) <= count - above.sum(axis=0, keepdims=True)))


def _in_runs(x: jax.Array, size: int, filler: int) -> jax.Array:
    x = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1), constant_values=filler)
    return x.reshape(-1, size, *x.shape[1:])
