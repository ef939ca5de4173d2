"""The all-to-all of routed rows over the expert axis, inside the step's shard_map.

Each shard receives its rows into a buffer of fixed capacity. They are sorted by expert, in whole tiles, and within an
expert by sender. Overflow takes more rounds, so no row is dropped.
"""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.errors import require_choice
from jengine.kernels.grouped import Groups, Tiling
from jengine.parallel.mesh import AXES

SWITCH = "JENGINE_EXPERT_EXCHANGE"
NODE_CARDS = 8


def wants_padding(sizes: Mapping[str, int], device_kind: str, *, across_nodes: bool = False) -> bool:
    """Whether rows travel in equal parts. XLA's ragged exchange is built for cards that write to each other's memory.

    Between nodes it sends every row to every node, and without peer access it sends each run apart, from the host.
    """
    setting = os.environ.get(SWITCH) or "auto"
    require_choice(SWITCH, setting, ("auto", "ragged", "padded"))
    if setting != "auto":
        return setting == "padded"
    without_nvlink = re.search(r"RTX|PCIe|\b(L4|L40S?|A10G?)\b", device_kind, re.IGNORECASE) is not None
    return across_nodes or nodes_spanned(sizes) > 1 or without_nvlink


def nodes_spanned(sizes: Mapping[str, int]) -> int:
    """By one expert axis, in nodes of eight cards."""
    cards = math.prod(sizes.get(axis, 1) for axis in AXES[AXES.index("expert") :])
    return min(sizes["expert"], math.ceil(cards / NODE_CARDS))


class Transfer(NamedTuple):
    """The arguments of `lax.ragged_all_to_all`: an entry for each run of rows, ordered by the other shard."""

    input_offsets: jax.Array
    send_sizes: jax.Array
    output_offsets: jax.Array
    recv_sizes: jax.Array

    def write(self, rows: jax.Array, into: jax.Array, *, padded: bool = False) -> jax.Array:
        """`into`, with the runs that arrive written over it."""
        if padded:
            return self._in_parts(rows, into, math.ceil(max(len(rows), len(into)) / lax.axis_size("expert")))
        if jax.sharding.get_abstract_mesh().abstract_device.platform == "cpu":
            # XLA has no ragged exchange there. Parts that could hold every row need no loop, which is slow to compile.
            return self._in_parts(rows, into, min(len(rows), len(into)))
        return lax.ragged_all_to_all(rows, into, *self, axis_name="expert")

    def fill(self, rows: jax.Array, capacity: int, *, padded: bool = False) -> jax.Array:
        """The runs that arrive, among zeros."""
        # XLA would otherwise share one array of zeros between the layers, and copy it for each.
        rows, zero = lax.optimization_barrier((rows, jnp.zeros((), rows.dtype)))
        return self.write(rows, jnp.full((capacity, rows.shape[1]), zero), padded=padded)

    def _in_parts(self, rows: jax.Array, into: jax.Array, part: int) -> jax.Array:
        """The same by a plain `all_to_all`. The runs for each shard form a queue, which leaves `part` rows a turn."""
        sources, sent, targets, received = (x.reshape(lax.axis_size("expert"), -1) for x in self)
        targets = lax.all_to_all(targets, "expert", 0, 0)
        # For each row of `into`, the shard that writes it, if any, and its place in that shard's queue.
        places = jax.vmap(_follow, (None, 0, 0, 0))(jnp.arange(len(into)), targets, received, starts(received, axis=1))
        sender, place = places.argmax(axis=0), places.max(axis=0)

        def turn(number: Any, into: jax.Array) -> jax.Array:
            leaving = number * part + jnp.arange(part)
            taken = jax.vmap(_follow, (None, 0, 0, 0))(leaving, starts(sent, axis=1), sent, sources)
            arrived = lax.all_to_all(rows.at[taken].get(mode="clip"), "expert", 0, 0)
            return jnp.where((place // part == number)[:, None], arrived[sender, place % part], into)

        if part >= min(len(rows), len(into)):
            return turn(0, into)
        longest = lax.pmax(sent.sum(axis=1).max(), "expert")
        return lax.fori_loop(0, -(-longest // part), turn, into)


def _follow(places: jax.Array, begins: jax.Array, sizes: jax.Array, new_begins: jax.Array) -> jax.Array:
    """Where each place ends up when runs move from `begins` to `new_begins`, or -1 if it is in no run."""
    within = places[None] - begins[:, None]
    return jnp.where((within >= 0) & (within < sizes[:, None]), new_begins[:, None] + within, -1).max(axis=0)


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
