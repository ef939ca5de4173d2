"""Which blocks of the attention matrix a kernel visits, and which entries of them count."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jengine.kernels.hopper.common import BY_ROW, ROWS, WORKERS, Ref, along_rows, plgpu
from jengine.kernels.spans import Spans

# The rows that a multiprocessor holds while it walks along their columns.
TILE = WORKERS * ROWS
# For estimates of time, which are made before the spans are known.
USUAL_SPAN = 1024


class Walk(NamedTuple):
    """For each tile of rows, longest walk first: `steps` blocks of columns from block `start`.

    Every row sees all of the blocks from `clear_start` to before `clear_stop`, so those need no mask.
    """

    tile: jax.Array
    start: jax.Array
    steps: jax.Array
    clear_start: jax.Array
    clear_stop: jax.Array


class Plan(NamedTuple):
    """Arrays outside a kernel, and references to them inside."""

    walks: Ref
    first: Ref
    last: Ref

    @classmethod
    def of(cls, spans: Spans, block: int, tile: int = TILE) -> "Plan":
        first, last = (x.reshape(-1, tile) for x in spans)
        start = first[:, 0] // block
        steps = jnp.maximum(last[:, -1] // block + 1 - start, 0)
        walks = Walk(jnp.arange(len(steps)), start, steps, -(-first[:, -1] // block), (last[:, 0] + 1) // block)
        return cls(jnp.stack(walks, axis=1)[jnp.argsort(-steps)].astype(jnp.int32), *spans)

    def walk(self, rank: jax.Array) -> Walk:
        return Walk(*(self.walks[rank, field] for field in range(len(Walk._fields))))

    def spans(self, row: jax.Array) -> Spans:
        """The spans of a warpgroup's rows, in registers."""
        return Spans(*(plgpu.load(x.at[pl.ds(row, ROWS)], layout=BY_ROW, optimized=False) for x in self[1:]))


def mask(scores: jax.Array, block: jax.Array, walk: Walk, spans: Spans) -> jax.Array:
    """Scores of one block of columns, with -inf where a row does not see a column."""

    def masked() -> jax.Array:
        columns = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=plgpu.Layout.WGMMA)
        first, last = (along_rows(x - block * scores.shape[1], scores.shape) for x in spans)
        return jnp.where((columns >= first) & (columns <= last), scores, -jnp.inf)

    return lax.cond((block < walk.clear_start) | (block >= walk.clear_stop), masked, lambda: scores)
