"""Attention both ways within each image, on cuDNN.

cuDNN's table has a fixed number of segments, and its workspace gives each the length of the longest. So images are
sorted by size into classes, each with a call of its own: few images can be large. A class with no image is skipped.
Any sizes then fit one program, and no call has more than about eight slots for each patch.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jengine.kernels.cudnn_graph import Gradients, Graph
from jengine.kernels.matmul import EXPENSIVE
from jengine.kernels.spans import Spans

WIDEST = 128
# Each class's largest size is this many times the next one's.
_RATIO = 8
# XLA takes the images of at most this many patches, of which there may be too many for a table.
_TINY = 32


def attention(q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float) -> jax.Array:
    """See `Attention.within_images`."""
    _, heads, width = q.shape
    q, k, v = (jnp.pad(x.repeat(heads // x.shape[1], axis=1), ((0, 0), (0, 0), (0, -width % 8))) for x in (q, k, v))
    return _attention(scale, q, k, v, spans)[:, :, :width]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(scale: float, *inputs: Any) -> jax.Array:
    return _forward(scale, *inputs)[0]


def _forward(scale: float, q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans) -> tuple[jax.Array, Any]:
    # A patch that is alone, as those of padding are, is in no class. It sees only its own value.
    out = _overwrite(spans, 1, _TINY, lambda: _tiny(spans, scale, q, k, v), v)
    results = out, jnp.zeros(q.shape[:2], jnp.float32)
    for sizes in _classes(len(q)):
        run = functools.partial(sizes.call, Graph.forward, spans, scale, q, k, v)
        results = _overwrite(spans, sizes.above, sizes.largest, run, results)
    out, logsumexp = (checkpoint_name(x, EXPENSIVE) for x in results)
    return out, (q, k, v, spans, out, logsumexp)


def _backward(scale: float, saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, spans, out, logsumexp = saved

    def of_tiny() -> Gradients:
        return jax.vjp(functools.partial(_tiny, spans, scale), q, k, v)[1](d_out)

    gradients = _overwrite(spans, 1, _TINY, of_tiny, (jnp.zeros_like(q), jnp.zeros_like(k), d_out))
    for sizes in _classes(len(q)):
        run = functools.partial(sizes.call, Graph.backward, spans, scale, q, k, v, logsumexp, out, d_out)
        gradients = _overwrite(spans, sizes.above, sizes.largest, run, gradients)
    return *gradients, None


_attention.defvjp(_forward, _backward)


class _SizeClass(NamedTuple):
    """The images of more than `above` patches and at most `largest`. That many rows of `largest` cover the patches."""

    above: int
    largest: int
    rows: int

    def call(self, method: Callable[..., Any], spans: Spans, scale: float, *arrays: jax.Array) -> Any:
        """Call a method of the graph over these images."""
        patches = len(spans.first)
        row = self.largest + self.largest % 2
        # A row's slots hold at least a row of patches, so the table is long enough and no image starts before its row.
        slots = max(math.ceil(row / (self.above + 1)), 2)
        begins = _members(spans, self.above, self.largest) & (spans.first == jnp.arange(patches))
        starts = jnp.nonzero(begins, size=self.rows * slots, fill_value=patches)[0].reshape(self.rows, slots)
        lengths = _sizes(spans).at[starts].get(mode="fill", fill_value=0)
        graph = Graph(self.rows, scale, causal=False, lengths=lengths, starts=starts)
        results = method(graph, *(_padded(x, 0, self.rows * row - patches) for x in arrays))
        return tuple(x[:patches] for x in results)


def _classes(patches: int) -> Iterator[_SizeClass]:
    rows = 1
    while (largest := math.ceil(patches / rows)) > _TINY:
        yield _SizeClass(max(math.ceil(largest / _RATIO), _TINY), largest, rows)
        rows *= _RATIO


def _overwrite(spans: Spans, above: int, largest: int, run: Callable[[], Any], earlier: Any) -> Any:
    """`earlier`, with what `run` gives for the images of these sizes."""
    members = _members(spans, above, largest)

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(members, range(1, old.ndim)), new, old)

    return lax.cond(members.any(), lambda old: jax.tree.map(choose, run(), old), lambda old: old, earlier)


def _tiny(spans: Spans, scale: float, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Each block of queries against its own keys and the two neighbouring blocks', which hold any tiny image."""
    patches = len(q)
    extra = -patches % _TINY

    def in_blocks(x: jax.Array) -> jax.Array:
        return _padded(x, 0, extra).reshape(-1, _TINY, *x.shape[1:])

    def with_neighbours(x: jax.Array) -> jax.Array:
        blocks = _padded(in_blocks(x), 1, 1)
        return jnp.concatenate([blocks[:-2], blocks[1:-1], blocks[2:]], axis=1)

    first, last = (in_blocks(x)[:, None, :, None] for x in spans)  # [blocks, heads, queries, keys]
    keys = _TINY * (jnp.arange(len(first))[:, None, None, None] - 1) + jnp.arange(3 * _TINY)[None, None, None]
    visible = (first <= keys) & (keys <= last)
    out = jax.nn.dot_product_attention(in_blocks(q), with_neighbours(k), with_neighbours(v), mask=visible, scale=scale)
    return out.reshape(-1, *v.shape[1:])[:patches]


def _sizes(spans: Spans) -> jax.Array:
    return spans.last - spans.first + 1


def _members(spans: Spans, above: int, largest: int) -> jax.Array:
    return (above < _sizes(spans)) & (_sizes(spans) <= largest)


def _padded(x: jax.Array, before: int, after: int) -> jax.Array:
    return jnp.pad(x, [(before, after)] + [(0, 0)] * (x.ndim - 1))
