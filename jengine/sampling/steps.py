"""The sampler's pure steps, as one device runs them: encode images, prefill pages of prompts, and decode."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jengine.model.activations import Features
from jengine.model.context import Patches
from jengine.sampling.cache import Cache, Rows, read_slots, write_slots
from jengine.sampling.cached_model import CachedModel
from jengine.sampling.choose import Draws, Scores, choose, score

KEY_KIND = "threefry2x32"


class Prefill(NamedTuple):
    rows: Rows
    images: Features | None = None  # [rows, new, width]: the encoder's row for each token.
    targets: Any = None  # [rows, new]: each token's successor, where a prompt is to be scored.


class Decode(NamedTuple):
    rows: Rows
    source: Any  # The slot that a row's states come from: its prompt's at first, and then its own.
    seed: Any  # [rows, 2]: the data of the request's key.
    number: Any  # Of the sample, among those of its seed.
    drawn: Any  # How many tokens the sample has.
    draws: Draws


class Results(NamedTuple):
    """Each array leads with [rows, tokens]."""

    choices: dict[str, Any]  # See `LayerOutput`. They are those of the tokens that were read.
    scores: Scores | None = None  # Of the tokens that follow those.
    tokens: Any = None  # The ones that were drawn.


def encode(model: CachedModel, patches: Patches) -> Features:
    features: Any = None
    for part in model.architecture.vision.encoder:
        features = model.bound(part)(features, patches)
    return features


def prefill(model: CachedModel, cache: Cache, inputs: Prefill, *, top: bool) -> tuple[Cache, Results]:
    images = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), inputs.images)
    hidden, cache, choices = model.advance(cache, inputs.rows, images)
    if inputs.targets is None:
        return cache, Results(choices)
    scores = score(model.logits(hidden), inputs.targets.ravel(), top=top)
    return cache, Results(choices, jax.tree.map(lambda x: x.reshape(*inputs.targets.shape, *x.shape[1:]), scores))


def decode(model: CachedModel, cache: Cache, inputs: Decode, *, top: bool, count: int) -> tuple[Cache, Results]:
    """Add `count` tokens to every row. The host drops those that follow a row's end.

    A draw's key depends on the seed, the sample's number and the token's index, and so not on the batch.
    """
    fold_in = jax.vmap(jax.random.fold_in)
    keys = fold_in(jax.random.wrap_key_data(inputs.seed, impl=KEY_KIND), inputs.number)

    def add_token(carry: tuple[Cache, jax.Array], step: jax.Array) -> tuple[tuple[Cache, jax.Array], Results]:
        cache, ids = carry
        hidden, cache, choices = model.advance(cache, inputs.rows._replace(ids=ids, place=inputs.rows.place + step))
        tokens, scores = choose(model.logits(hidden), fold_in(keys, inputs.drawn + step), inputs.draws, top=top)
        return (cache, tokens[:, None]), Results({name: x[:, 0] for name, x in choices.items()}, scores, tokens)

    by_row = Cache(cache.pages, read_slots(cache.states, inputs.source))
    (by_row, _), results = lax.scan(add_token, (by_row, inputs.rows.ids), jnp.arange(count))
    cache = Cache(by_row.pages, write_slots(cache.states, inputs.rows.slot, by_row.states))
    return cache, jax.tree.map(lambda x: x.swapaxes(0, 1), results)
