"""The all-to-all of routed rows over the expert axis, inside the step's shard_map.

Each shard receives its rows into a buffer of fixed capacity. They are sorted by expert, in whole tiles, and within an
expert by sender. Overflow takes more rounds, so no row is dropped.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.kernels.grouped import Groups, Tiling


class Transfer(NamedTuple):
    """The arguments of `lax.ragged_all_to_all`: an entry for each run of rows, ordered by the other shard."""

    input_offsets: jax.Array
    send_sizes: jax.Array
    output_offsets: jax.Array
    recv_sizes: jax.Array

    def write(self, rows: jax.Array, into: jax.Array) -> jax.Array:
        """`into`, with the runs that arrive written over it."""
        if jax.sharding.get_abstract_mesh().abstract_device.platform == "cpu":
            return self._padded(rows, into)
        return lax.ragged_all_to_all(rows, into, *self, axis_name="expert")

    def fill(self, rows: jax.Array, capacity: int) -> jax.Array:
        """The runs that arrive, among zeros."""
        # XLA would otherwise share one array of zeros between the layers, and copy it for each.
        rows, zero = lax.optimization_barrier((rows, jnp.zeros((), rows.dtype)))
        return self.write(rows, jnp.full((capacity, rows.shape[1]), zero))

    def _padded(self, rows: jax.Array, into: jax.Array) -> jax.Array:
        """The same from the same offsets, for XLA's CPU back end, which has only equal parts."""
        sources, sent, targets, received = (x.reshape(lax.axis_size("expert"), -1, 1) for x in self)
        place = jnp.arange(len(into))[None, None]
        taken = jnp.where((targets <= place) & (place < targets + sent), place - targets + sources, 0).sum(axis=1)
        arrived, starts = (lax.all_to_all(x, "expert", 0, 0) for x in (rows[taken], targets))
        written = ((starts <= place) & (place < starts + received)).any(axis=1)[..., None]
        return jnp.where(written.any(axis=0), jnp.where(written, arrived, 0).sum(axis=0), into)


class Round(NamedTuple):
    groups: Groups
    out: Transfer  # To the shards that hold the experts.
    back: Transfer


def gather_counts(counts: jax.Array) -> jax.Array:
    """From each shard's rows for every expert, to [sender, receiver, the receiver's experts] on all."""
    shards = lax.axis_size("expert")
    return lax.all_gather(counts, "expert").reshape(shards, shards, -1)


def count_rounds(counts: jax.Array, tiling: Tiling, capacity: int) -> jax.Array:
    return -(-tiling.pad(counts.sum(axis=0)).sum(axis=1).max() // capacity)


def plan_round(counts: jax.Array, tiling: Tiling, capacity: int, number: Any) -> Round:
    """A sender's rows are ordered by expert, without gaps."""
    own = lax.axis_index("expert")
    padded = tiling.pad(counts.sum(axis=0))
    # For each [sender, receiver, expert], where its run starts: among the sender's rows, and in this round's buffer.
    in_sender = starts(counts.reshape(len(counts), -1), axis=1).reshape(counts.shape)
    in_buffer = starts(padded, axis=1)[None] + starts(counts, axis=0) - number * capacity
    targets = in_buffer.clip(0, capacity)
    sizes = (in_buffer + counts).clip(0, capacity) - targets
    sources = in_sender + (targets - in_buffer).clip(0, counts)
    out = Transfer(*(x.ravel() for x in (sources[own], sizes[own], targets[own], sizes[:, own])))
    back = Transfer(*(x.ravel() for x in (targets[:, own], sizes[:, own], sources[:, own], sizes[own])))
    return Round(Groups.ending_at((jnp.cumsum(padded[own]) - number * capacity).clip(0, capacity), tiling), out, back)


def starts(sizes: jax.Array, axis: int = 0) -> jax.Array:
    return jnp.cumsum(sizes, axis=axis) - sizes
