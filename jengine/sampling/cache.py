"""What a layer keeps of earlier tokens, and the mixer that reads and extends it.

A text is padded on the left, so that its prompt fills whole pages, which all the prompt's samples then share.
A token's place is its position plus that padding.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.batching.batch import Tokens
from jengine.errors import ConfigError
from jengine.kernels.indexer import Index
from jengine.kernels.paged import PAGE, empty_pages, paged_attention, read_pages, write_pages
from jengine.model import AttentionSpec
from jengine.model.context import Recurrence
from jengine.model.plain import indexed_mask

IDLE = 2**30  # The `first` and the `slot` of a row that only fills the batch.


class Rows(NamedTuple):
    """New tokens: one of each text when decoding, and a page of some prompt in each row when prefilling."""

    ids: Any  # [rows, new]
    place: Any  # Of the row's first new token.
    first: Any  # The place at which the row's text begins.
    length: Any  # The most positions that the text may reach.
    table: Any  # [rows, width]: the text's pages.
    slot: Any  # Where its recurrent states lie.
    position_shifts: Any = None  # [rows, new, axes]. See `Media`.
    image_ends: Any = None  # [rows, new]: the place after a token's image, or 0 for text. None without images.

    @property
    def places(self) -> jax.Array:
        return self.place[:, None] + jnp.arange(self.ids.shape[1])[None]


class Cache(NamedTuple):
    """Both have a list for each part of the model, with an entry for each time that the part's tokens meet."""

    pages: Any  # Pools of keys and values.
    states: Any  # Of recurrences, with a leading axis of slots. While decoding it is one of rows.


@dataclasses.dataclass(eq=False)
class CachedMixer:
    """The TokenMixer of one run of one part. It reads its entries from `before`, and collects the new ones.

    Without `before`, it starts from one page and one slot, which tells their shapes.
    """

    rows: Rows
    before: Cache | None
    after: Cache = dataclasses.field(default_factory=lambda: Cache([], []))

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, tokens: Tokens, spec: AttentionSpec, *, logsumexp: bool
    ) -> Any:
        both = self._attend(q, k, v, spec)
        return both if logsumexp else both[0]

    def attend_indexed(
        self, q: jax.Array, k: jax.Array, v: jax.Array, tokens: Tokens, spec: AttentionSpec, index: Index
    ) -> jax.Array:
        keys = read_pages(self._extended(index.keys[:, None]), self.rows.table)[:, :, 0]
        choose = jax.vmap(lambda index, places, first: indexed_mask(index, spec.indexer, places, first))
        chosen = choose(Index(self._by_row(index.queries), keys), self.rows.places, self.rows.first)
        return self._attend(q, k, v, spec, chosen)[0]

    def _attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, spec: AttentionSpec, visible: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        rows, last = self.rows, self.rows.places
        first = jnp.broadcast_to(rows.first[:, None], last.shape)
        if spec.window is not None:
            first = jnp.maximum(first, last + 1 - min(spec.window, IDLE))
        if spec.two_way_images and rows.image_ends is not None:
            last = jnp.maximum(last, rows.image_ends - 1)
        # Every row is written before any attends, so a prompt's pages may lie in several rows of one call.
        keys, values = self._extended(k), self._extended(v)
        out, logsumexp = paged_attention(self._by_row(q), keys, values, rows.table, first, last, spec.scale, visible)
        return out.reshape(len(q), *out.shape[2:]), logsumexp.reshape(q.shape[:2])

    def recur(self, recurrence: Recurrence, inputs: Any, weights: Any, segments: jax.Array) -> jax.Array:
        if self.before is None:
            states = jax.tree.map(lambda x: x[None], recurrence.empty_state(inputs))
        else:
            states = self.before.states[len(self.after.states)]

        def run(state: Any, starts: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
            # `scan` may forget by multiplying with 0, and the slot's last user may have left NaN.
            return recurrence.scan(jax.tree.map(lambda x: jnp.where(starts[0], 0, x), state), starts, inputs, weights)

        def run_in_turn(states: Any, row: tuple[Any, ...]) -> tuple[Any, jax.Array]:
            slot, *arguments = row
            out, state = run(read_slots(states, slot), *arguments)
            return write_slots(states, slot, state), out

        by_row = self.rows.places <= self.rows.first[:, None], jax.tree.map(self._by_row, inputs)
        if self.rows.ids.shape[1] == 1:
            out, states = jax.vmap(run)(states, *by_row)
        else:  # A page of a prompt goes on from the state that the one before it left.
            states, out = lax.scan(run_in_turn, states, (self.rows.slot, *by_row))
        self.after.states.append(states)
        return out.reshape(-1, *out.shape[2:])

    def total(self, x: jax.Array, segments: jax.Array | None) -> jax.Array:
        """Only auxiliary losses read it, and those are dropped."""
        return x.astype(jnp.promote_types(x.dtype, jnp.int32))

    def lengths(self, tokens: Tokens) -> jax.Array:
        return jnp.repeat(self.rows.length, self.rows.ids.shape[1])

    def roll(self, x: jax.Array) -> jax.Array:
        raise ConfigError("sample: a layer reads later tokens, which do not exist yet")

    def _extended(self, x: jax.Array) -> jax.Array:
        """The next pool, with this [tokens, heads, head_dim] array written to the new places."""
        rows = self.rows
        pool = empty_pages(1, x.shape[1], x.shape[2], x.dtype)
        if self.before is not None:
            pool = self.before.pages[len(self.after.pages)]
        pages = rows.table[jnp.arange(len(rows.table)), rows.place // PAGE]
        pages = jnp.where(rows.first == IDLE, len(pool), pages)
        self.after.pages.append(write_pages(pool, self._by_row(x), pages, rows.place % PAGE))
        return self.after.pages[-1]

    def _by_row(self, x: jax.Array) -> jax.Array:
        return x.reshape(*self.rows.ids.shape, *x.shape[1:])


def read_slots(states: Any, slots: jax.Array) -> Any:
    return jax.tree.map(lambda x: x.at[slots].get(mode="clip"), states)


def write_slots(states: Any, slots: jax.Array, new: Any) -> Any:
    return jax.tree.map(lambda x, own: x.at[slots].set(own, mode="drop"), states, new)
