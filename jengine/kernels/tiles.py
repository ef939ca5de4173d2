"""Run a function of each token over tiles of tokens, so that what it holds in between stays small."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

_MULTIPLE = 128  # Of the rows that the fused kernels take.


def tile_size(tokens: int, most: int | None) -> int:
    """Tiles are equal, so that little is padding. Up to two tiles' worth of tokens stay in one piece."""
    if most is None or tokens <= 2 * most:
        return tokens
    size = -(-tokens // -(-tokens // most))
    return size + -size % min(_MULTIPLE, most)


def by_tiles(function: Callable[..., jax.Array], most: int | None, *arrays: jax.Array) -> jax.Array:
    """`function(*arrays)`, for [tokens, ...] arrays. The backward pass computes each tile's values again."""
    tokens = len(arrays[0])
    size = tile_size(tokens, most)
    if size == tokens:
        return function(*arrays)

    def tiled(x: jax.Array) -> jax.Array:
        # Copies of a real token, because a row of zeros need not be a valid input.
        filler = jnp.broadcast_to(jax.lax.stop_gradient(x[:1]), (-tokens % size, *x.shape[1:]))
        return jnp.concatenate([x, filler]).reshape(-1, size, *x.shape[1:])

    # The loop already keeps XLA from merging the two passes.
    one_tile = jax.checkpoint(lambda tile: function(*tile), prevent_cse=False)
    result = jax.lax.map(one_tile, [tiled(x) for x in arrays])
    return result.reshape(-1, *result.shape[2:])[:tokens]
