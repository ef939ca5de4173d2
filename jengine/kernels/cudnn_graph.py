"""One forward or backward call of cuDNN's attention, over [tokens, heads, head_dim] arrays."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jengine import private_jax
from jengine.errors import ConfigError

Gradients = tuple[jax.Array, jax.Array, jax.Array]
# The backward pass gives each slot a whole row, and in it each query feature room for the three gradients in float32.
# One more byte covers a float32 sum for each head.
_WORKSPACE_BYTES = 13
# Beyond this, the backward pass takes the key heads in turns.
_WORKSPACE_LIMIT = 2**30


def workspace(cells: int, features: int, key_heads: int) -> int:
    """The most bytes that a call takes beside its arrays, if its slots times its tokens are at most `cells`."""
    at_once = _WORKSPACE_BYTES * cells * features
    return max(min(at_once, _WORKSPACE_LIMIT), at_once // key_heads)


@dataclasses.dataclass(frozen=True)
class Graph:
    """Attention within each of `rows` equal rows, or within each segment of a table.

    `lengths` and `starts` are [rows, slots], with two slots or more. They list the segments in order and then zeros for
    lengths, and none is longer than a row. Results outside the segments are undefined.
    """

    rows: int
    scale: float
    causal: bool
    window: int | None = None
    lengths: jax.Array | None = None
    starts: jax.Array | None = None

    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output, and the [tokens, heads] log-sum-exp of the scores."""
        tokens, heads, width = q.shape
        if self.lengths is not None and q.size >= 2**31:
            raise ConfigError(
                f"microbatch_tokens: {tokens} tokens of {heads * width} query features overflow cuDNN's 32-bit "
                "offsets; use a smaller micro-batch or packing=False"
            )
        out, by_slot = private_jax.cudnn_forward(*map(self._in_rows, (q, k, v)), **self._settings(tokens))
        return out.reshape(tokens, heads, -1), self._by_token(by_slot, tokens)

    def backward(
        self, q: jax.Array, k: jax.Array, v: jax.Array, logsumexp: jax.Array, out: jax.Array, d_out: jax.Array
    ) -> Gradients:
        """Of `q`, `k` and `v`, in as few turns as keep the workspace within its limit."""
        arrays, key_heads = (q, k, v, logsumexp, out, d_out), k.shape[1]
        at_once = _WORKSPACE_BYTES * q.size * (1 if self.lengths is None else self.lengths.shape[1])
        enough = (n for n in range(1, key_heads) if key_heads % n == 0 and at_once <= n * _WORKSPACE_LIMIT)
        turns = next(enough, key_heads)
        if turns == 1:
            return self._backward(*arrays)

        def take_turn(turn: jax.Array, gradients: Gradients) -> Any:
            def own_heads(x: jax.Array) -> jax.Array:
                size = x.shape[1] // turns
                return lax.dynamic_slice_in_dim(x, turn * size, size, axis=1)

            def write(whole: jax.Array, part: jax.Array) -> jax.Array:
                return lax.dynamic_update_slice_in_dim(whole, part, turn * part.shape[1], axis=1)

            return jax.tree.map(write, gradients, self._backward(*map(own_heads, (*gradients, *arrays[3:]))))

        # Each turn writes its gradients over the heads that it has read, so they need no memory of their own.
        return lax.fori_loop(0, turns, take_turn, (q, k, v))

    def _backward(
        self, q: jax.Array, k: jax.Array, v: jax.Array, logsumexp: jax.Array, out: jax.Array, d_out: jax.Array
    ) -> Gradients:
        arrays = [*map(self._in_rows, (q, k, v)), self._by_slot(logsumexp), *map(self._in_rows, (out, d_out))]
        dq, dk, dv = private_jax.cudnn_backward(*arrays, **self._settings(len(q)))
        return dq.reshape(q.shape), dk.reshape(k.shape), dv.reshape(v.shape)

    def _in_rows(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.rows, -1, *x.shape[1:])

    def _settings(self, tokens: int) -> dict[str, Any]:
        window = self.window if self.window is not None and self.window < tokens // self.rows else None
        ragged = None if self.lengths is None else ragged_layout(self.lengths, tokens, self.starts)
        return {"scale": self.scale, "causal": self.causal, "window": window, "ragged": ragged}

    def _by_token(self, by_slot: jax.Array, tokens: int) -> jax.Array:
        """cuDNN's log-sum-exp is [rows · slots, heads, row]. Kept as that, it would take a row for each slot."""
        if self.lengths is None or self.starts is None:
            return by_slot.swapaxes(1, 2).reshape(tokens, -1)
        starts = jnp.where(self.lengths > 0, self.starts, tokens).ravel()
        slot = jnp.maximum(jnp.cumsum(jnp.bincount(starts, length=tokens)) - 1, 0)
        return by_slot.at[slot, :, jnp.arange(tokens) - starts[slot]].get(mode="clip", wrap_negative_indices=False)

    def _by_slot(self, logsumexp: jax.Array) -> jax.Array:
        if self.starts is None:
            return self._in_rows(logsumexp).swapaxes(1, 2)
        tokens = self.starts.reshape(-1, 1) + jnp.arange(len(logsumexp) // self.rows)[None]
        return logsumexp.at[tokens].get(mode="clip").swapaxes(1, 2)


def consecutive_starts(lengths: jax.Array) -> jax.Array:
    return jnp.cumsum(lengths.reshape(-1)).reshape(lengths.shape) - lengths


def ragged_layout(lengths: jax.Array, tokens: int, starts: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """Lengths [rows, slots] and offsets from each row's start [rows, slots + 1], with -1 in unused slots.

    JAX adds each row's start back and hands cuDNN one flat list, so a segment may lie past the row that lists it.
    It may not start before that row, as a negative offset means unused; longest-first order rules that out.
    """
    rows = len(lengths)
    starts = consecutive_starts(lengths) if starts is None else starts
    offsets = jnp.where(lengths > 0, starts - jnp.arange(rows)[:, None] * (tokens // rows), -1)
    offsets = jnp.pad(offsets, ((0, 0), (0, 1)), constant_values=-1)
    return jnp.where(lengths > 0, lengths, -1).astype(jnp.int32), offsets.astype(jnp.int32)
