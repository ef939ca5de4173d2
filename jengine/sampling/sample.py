"""`jengine.sample`: a completion for each prompt, in one call."""

import collections
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from jengine.batching.samples import check_ids
from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.engine.weights import as_key
from jengine.errors import DatumError, require_positive, unboxed
from jengine.model import Model
from jengine.sampling.completion import Completion
from jengine.sampling.request import MAX_SAMPLES, Request, check_draws, check_length, check_stop_tokens
from jengine.sampling.sampler import Sampler, check_engine
from jengine.sampling.sizes import bucket


def sample(
    engine: Engine,
    state: TrainState,
    prompts: Sequence[Any],
    *,
    max_tokens: int = 256,
    temperature: float = 1.0,
    top_p: float = 1.0,
    stop_tokens: Collection[int] | None = None,
    key: jax.Array | int | None = None,
    batch_size: int = 64,
) -> list[Completion]:
    """Generate text from the weights that are being trained. `Sampler` has more settings, and takes images.

    On several processes, each passes its own prompts, and all pass the same settings.

    Args:
        engine: The engine that made `state`.
        state: The weights to sample from.
        prompts: A list of token ids for each prompt. Repeated prompts get different samples.
        max_tokens: The most new tokens of a completion.
        temperature: Divides the logits. 0 is greedy.
        top_p: Draw from the likeliest tokens that have this much probability together.
        stop_tokens: Ids that end a completion. By default, the model's own.
        key: A JAX key or a seed. The same key repeats a call's result. By default, the state's step.
        batch_size: How many prompts run at once.

    Returns:
        A Completion for each prompt, in order. Its `logprobs` are at this temperature and before top-p, as a loss at
        the same temperature scores them.
    """
    check_engine(engine, state)
    max_tokens, batch_size = unboxed(max_tokens), unboxed(batch_size)
    seed, group = int(state.step) if key is None else key, engine.runtime.group

    def checked() -> list[np.ndarray]:
        require_positive("max_tokens", max_tokens, integer=True)
        require_positive("batch_size", batch_size, integer=True)
        check_draws(temperature, top_p)
        check_stop_tokens(() if stop_tokens is None else stop_tokens, engine.model.architecture.sizes.vocab_size)
        as_key(seed)
        return _check_prompts(prompts, engine.model, max_tokens, may_be_empty=not group.alone)

    by_process = group.gather(checked)
    settings: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    settings |= {"stop_tokens": stop_tokens, "seed": as_key(seed)}
    everyones = [ids for own in by_process for ids in own]

    # Equal prompts make one request, and so are read once.
    repeats = collections.defaultdict(list)
    for number, ids in enumerate(everyones):
        repeats[ids.tobytes(), number // MAX_SAMPLES].append(number)
    completions: list[Any] = [None] * len(everyones)
    with Sampler(engine, state, batch_size=min(batch_size, bucket(len(everyones)))) as sampler:
        requests = {
            sampler.add(Request(everyones[numbers[0]], len(numbers), **settings), sample_numbers=numbers): numbers
            for numbers in repeats.values()
        }
        while sampler.busy:
            for update in sampler.step():
                completions[requests[update.request][update.sample]] = update.completion
    start = sum(map(len, by_process[: group.members.index(group.own)]))
    return completions[start : start + len(prompts)]


def _check_prompts(prompts: Any, model: Model, max_tokens: int, *, may_be_empty: bool) -> list[np.ndarray]:
    is_list = isinstance(prompts, Sequence | np.ndarray | jax.Array) and not isinstance(prompts, str | bytes)
    if not is_list or not (len(prompts) or may_be_empty):
        raise DatumError(f"prompts: expected a list with a list of token ids for each prompt, got {prompts!r:.80}")
    checked = [check_ids(f"prompts[{n}]", ids, model.architecture.sizes.vocab_size) for n, ids in enumerate(prompts)]
    for number, ids in enumerate(checked):
        try:
            _check_text(ids, model)
            check_length(model, len(ids), max_tokens)
        except DatumError as error:
            raise DatumError(f"prompts[{number}]: {error}") from None
    return checked


def _check_text(ids: np.ndarray, model: Model) -> None:
    try:
        if (media := model.architecture.vision.media) is not None:
            media.read(ids, {})
    except DatumError as error:
        raise DatumError(f"sample takes text only, and {error}; a Sampler takes images") from None
