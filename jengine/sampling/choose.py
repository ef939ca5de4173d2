"""From logits to tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.kernels.logprobs import target_logprobs

MAX_TOP = 32  # One program serves every `top_logprobs` up to this.
_BLOCK = 128


class Draws(NamedTuple):
    """How each row chooses."""

    temperature: Any
    top_k: Any  # 0 keeps every token.
    top_p: Any


class Scores(NamedTuple):
    """For each row, a token's log-probability. If they are asked for, the likeliest tokens and theirs too."""

    logprobs: Any
    top_tokens: Any = None
    top_logprobs: Any = None


def choose(logits: jax.Array, keys: jax.Array, draws: Draws, *, top: bool = False) -> tuple[jax.Array, Scores]:
    """A token for each row. It is scored at the temperature, before top-k and top-p. At 0, the likeliest, as at 1."""
    greedy = draws.temperature == 0
    logits /= jnp.where(greedy, 1.0, draws.temperature)[:, None]

    def with_noise() -> jax.Array:
        limited = (draws.top_k > 0) | (draws.top_p < 1)
        kept = lax.cond(limited.any(), lambda: _limit(logits, draws), lambda: logits)
        noise = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:], logits.dtype))(keys)
        return jnp.where(greedy[:, None], logits, kept + noise)

    # The largest logit after Gumbel noise is a draw from the softmax.
    tokens = _argmax(lax.cond(greedy.all(), lambda: logits, with_noise))
    return tokens, score(logits, tokens, top=top)


def score(logits: jax.Array, tokens: jax.Array, *, top: bool) -> Scores:
    logprobs = target_logprobs(logits, tokens)
    if not top:
        return Scores(logprobs)
    top_logprobs, top_tokens = lax.top_k(jax.nn.log_softmax(logits), min(MAX_TOP, logits.shape[1]))
    return Scores(logprobs, top_tokens, top_logprobs)


def _argmax(x: jax.Array) -> jax.Array:
    """Of each row, by way of its blocks' maxima. A CPU finds those over ten times as fast as an index."""
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(len(x), -1, _BLOCK)
    best = blocks.max(axis=2).argmax(axis=1)
    return (best * _BLOCK + blocks[jnp.arange(len(x)), best].argmax(axis=1)).astype(jnp.int32)


def _limit(logits: jax.Array, draws: Draws) -> jax.Array:
    """Top-k, and then top-p over what is left, as in transformers."""

    def top_k() -> jax.Array:
        return _likeliest(logits, jnp.ones_like(logits), draws.top_k, draws.top_k > 0)

    def top_p() -> jax.Array:
        return _likeliest(left, jax.nn.softmax(left), draws.top_p, draws.top_p < 1)

    left = lax.cond((draws.top_k > 0).any(), top_k, lambda: logits)
    return lax.cond((draws.top_p < 1).any(), top_p, lambda: left)


def _likeliest(logits: jax.Array, sizes: jax.Array, least: jax.Array, rows: jax.Array) -> jax.Array:
    """In these `rows`, keeps the fewest likeliest tokens whose sizes reach `least`, and any that tie with the last."""
    shares = jax.nn.softmax(logits)

    # A bisection over the bits of the smallest share that is kept; sorting a vocabulary takes several times longer.
    def refine(bit: jax.Array, bound: jax.Array) -> jax.Array:
        trial = bound | (1 << (29 - bit))
        kept = jnp.where(shares >= lax.bitcast_convert_type(trial, jnp.float32)[:, None], sizes, 0.0)
        return jnp.where(rows & (kept.sum(axis=1) >= least), trial, bound)

    bound = lax.fori_loop(0, 30, refine, jnp.zeros(len(logits), jnp.int32))
    return jnp.where(shares >= lax.bitcast_convert_type(bound, jnp.float32)[:, None], logits, -jnp.inf)
