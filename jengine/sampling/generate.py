"""The device program: read the prompts a chunk at a time, then add a token at a time until every row has stopped."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jengine.batching.statistics import neutral
from jengine.model import Model, Tensors
from jengine.parallel.layout import WeightLayout
from jengine.parallel.mesh import BATCH_AXES
from jengine.parallel.reduce import fold_over_mesh
from jengine.sampling.cache import CachedModel, Places
from jengine.sampling.choose import choose

PROMPT_CHUNK = 32


class Rows(NamedTuple):
    tokens: Any  # [rows, places], with the prompts ending at `Request.last`.
    first: Any  # Where each prompt begins; past `last` in a row that only fills the batch.
    number: Any  # Of each prompt in the call, so that its draws do not depend on the batch.


class Request(NamedTuple):
    last: Any  # A multiple of PROMPT_CHUNK.
    max_tokens: Any
    temperature: Any
    top_p: Any
    stops: Any  # [vocabulary], boolean.
    key: Any


class Written(NamedTuple):
    """By row, and but for `stopped` and `counts`, by place."""

    tokens: Any
    logprobs: Any
    choices: Tensors
    counts: Any
    stopped: Any


def generate(model: Model, layout: WeightLayout, weights: Tensors, rows: Rows, request: Request) -> Written:
    def on_device(weights: Tensors, rows: Rows, request: Request) -> Written:
        return _generate(CachedModel(model.architecture, layout, weights, rows.tokens.shape[1]), rows, request)

    specs = layout.partitions(), P(BATCH_AXES), P()
    run = jax.shard_map(on_device, mesh=layout.mesh, in_specs=specs, out_specs=P(BATCH_AXES), check_vma=False)
    return run(weights, rows, request)


def _generate(model: CachedModel, rows: Rows, request: Request) -> Written:
    def places(new: jax.Array) -> Places:
        return Places(new, rows.first, request.last + request.max_tokens)

    def advance(place: jax.Array, count: int, cache: Any, written: Written) -> tuple[jax.Array, Any, Written]:
        ids = lax.dynamic_slice_in_dim(written.tokens, place, count, 1)
        hidden, cache, choices = model.advance(cache, ids, places(place + jnp.arange(count)))
        choices = jax.tree.map(
            lambda x, new: lax.dynamic_update_slice_in_dim(x, new, place, 1), written.choices, choices
        )
        return hidden, cache, written._replace(choices=choices)

    def unfinished(written: Written) -> jax.Array:
        """The same on every device, as all take part in each layer's collectives."""
        return fold_over_mesh((~written.stopped).sum(), model.layout.mesh) > 0

    def add_token(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        step, _, cache, written = carry
        hidden, cache, written = advance(request.last + step, 1, cache, written)
        keys = jax.vmap(lambda row: jax.random.fold_in(jax.random.fold_in(request.key, row), step))(rows.number)
        tokens, logprobs = choose(model.logits(hidden), keys, request.temperature, request.top_p)
        written = written._replace(
            tokens=written.tokens.at[:, request.last + step + 1].set(tokens),
            logprobs=written.logprobs.at[:, request.last + step + 1].set(logprobs),
            counts=written.counts + ~written.stopped,
            stopped=written.stopped | request.stops[tokens],
        )
        return step + 1, (step + 1 < request.max_tokens) & unfinished(written), cache, written

    shape = rows.tokens.shape
    _, cache, choices = jax.eval_shape(model.advance, None, rows.tokens[:, :1], places(jnp.zeros(1, int)))
    choices = {name: jnp.zeros((*shape, *x.shape[2:]), x.dtype) for name, x in choices.items()}
    written = Written(rows.tokens, jnp.zeros(shape), choices, jnp.zeros(shape[0], int), rows.first > request.last)
    cache, written = lax.fori_loop(
        0,
        request.last // PROMPT_CHUNK,
        lambda chunk, carry: advance(chunk * PROMPT_CHUNK, PROMPT_CHUNK, *carry)[1:],
        (neutral(cache), written),
    )
    return lax.while_loop(lambda carry: carry[1], add_token, (0, True, cache, written))[3]
