"""`jengine.sample`: check a request, and run it a batch at a time."""

import dataclasses
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jengine.batching.samples import check_ids
from jengine.engine.engine import Engine
from jengine.engine.lifecycle import tracing
from jengine.engine.state import TrainState
from jengine.engine.weights import as_key
from jengine.errors import ConfigError, DatumError, LifecycleError, require_positive, unboxed
from jengine.io.generation import generation_settings, listed
from jengine.model import Model
from jengine.parallel.group import place
from jengine.parallel.mesh import BATCH_AXES, batch_shards
from jengine.sampling.generate import PROMPT_CHUNK, Request, Rows, Written, generate

MAX_LENGTH = 2**17


@dataclasses.dataclass(frozen=True, eq=False)
class Completion:
    tokens: np.ndarray  # The new ids, with the stop token if one came.
    logprobs: np.ndarray
    stopped: bool  # False if `max_tokens` ended it.
    # For a Datum of the prompt and these tokens: its `input_ids`, and an MoE's `routed_experts`.
    model_inputs: dict[str, np.ndarray] = dataclasses.field(repr=False)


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
    """Generate text from the weights that are being trained.

    Args:
        engine: The engine that made `state`. Its mesh must lie in one process.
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
    _check_engine(engine, state)
    max_tokens, temperature, top_p, batch_size = map(unboxed, (max_tokens, temperature, top_p, batch_size))
    check_settings(max_tokens, temperature, top_p)
    require_positive("batch_size", batch_size, integer=True)
    prompts = _check_prompts(prompts, engine.model, max_tokens)
    stops = _stop_mask(unboxed(stop_tokens), engine.model)
    key = as_key(int(state.step) if key is None else key)
    request = Request(None, np.int32(max_tokens), np.float32(temperature), np.float32(top_p), stops, key)
    program = engine.runtime.program_for(generate)

    # Prompts of like length run together, in few shapes.
    order = sorted(range(len(prompts)), key=lambda n: len(prompts[n]))
    shards = batch_shards(engine.mesh)
    height = min(batch_size, _bucket(len(prompts)))
    completions: dict[int, Completion] = {}
    for start in range(0, len(order), height):
        batch = {number: prompts[number] for number in order[start : start + height]}
        rows, last = _arrange(batch, height + -height % shards, max_tokens)
        rows = place(rows, NamedSharding(engine.mesh, P(BATCH_AXES)))
        written = jax.device_get(program(state.compute, rows, request._replace(last=np.int32(last))))
        completions |= {n: _completion(written, row, len(batch[n]), last) for row, n in enumerate(batch)}
    return [completions[number] for number in range(len(prompts))]


def _bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _arrange(prompts: dict[int, np.ndarray], height: int, max_tokens: int) -> tuple[Rows, int]:
    longest = max(map(len, prompts.values()))
    last = longest - 1 + -(longest - 1) % PROMPT_CHUNK
    tokens = np.zeros((height, _bucket(max(last + 1 + max_tokens, 4 * PROMPT_CHUNK))), np.int32)
    rows = Rows(tokens, np.full(height, tokens.shape[1], np.int32), np.zeros(height, np.int32))
    for row, (number, ids) in enumerate(prompts.items()):
        rows.first[row], rows.number[row] = last + 1 - len(ids), number
        tokens[row, rows.first[row] : last + 1] = ids
    return rows, last


def _completion(written: Written, row: int, length: int, last: int) -> Completion:
    end = last + written.counts[row]
    new, read = np.s_[row, last + 1 : end + 1], np.s_[row, last + 1 - length : end]
    inputs = {name: x[read].copy() for name, x in {"input_ids": written.tokens, **written.choices}.items()}
    return Completion(written.tokens[new].copy(), written.logprobs[new].copy(), bool(written.stopped[row]), inputs)


def _check_engine(engine: Engine, state: TrainState) -> None:
    if not isinstance(engine, Engine):
        raise ConfigError(f"sample: expected an Engine, a state and prompts, got {type(engine).__name__} first")
    engine.codec.check(state)
    if tracing():
        raise LifecycleError("sample cannot run under jit")
    if not engine.runtime.group.alone:
        raise ConfigError("sample: the mesh must lie in one process; export the weights, and serve them with vLLM")
    if not engine.model.architecture.traits.attends_only:
        raise ConfigError(f"sample: the {engine.model.config['model_type']} family does not run from a key-value cache")


def check_settings(max_tokens: Any, temperature: Any, top_p: Any) -> None:
    require_positive("max_tokens", max_tokens, integer=True)
    if not isinstance(temperature, numbers.Real) or not (temperature == 0 or 1e-6 <= float(temperature) <= 1e6):
        raise ConfigError(f"temperature: expected 0, or a number from 1e-6 to 1e6, got {temperature!r}")
    if not isinstance(top_p, numbers.Real) or not 0 < float(top_p) <= 1:
        raise ConfigError(f"top_p: expected a number above 0 and at most 1, got {top_p!r}")


def _check_prompts(prompts: Any, model: Model, max_tokens: int) -> list[np.ndarray]:
    if (
        not isinstance(prompts, Sequence | np.ndarray | jax.Array)
        or isinstance(prompts, str | bytes)
        or not len(prompts)
    ):
        raise DatumError(f"prompts: expected a list with a list of token ids for each prompt, got {prompts!r:.80}")
    checked = [check_ids(f"prompts[{n}]", ids, model.architecture.sizes.vocab_size) for n, ids in enumerate(prompts)]
    if (media := model.architecture.vision.media) is not None:
        for number, ids in enumerate(checked):
            try:
                media.read(ids, {})
            except DatumError as error:
                raise DatumError(f"prompts[{number}]: sample takes text only, and {error}") from None
    if (length := max(map(len, checked)) + max_tokens) > MAX_LENGTH:
        raise DatumError(f"prompts: expected at most {MAX_LENGTH:,} tokens with max_tokens, got {length:,}")
    for number, ids in enumerate(checked):
        if (most := most_tokens(model, len(ids), max_tokens)) < max_tokens:
            raise DatumError(
                f"prompts[{number}]: this model computes a text of over {model.architecture.traits.switch_length:,} "
                f"tokens differently from its start, so a completion cannot cross that length; set max_tokens={most}"
            )
    return checked


def most_tokens(model: Model, prompt_length: int, max_tokens: int) -> int:
    """`max_tokens`, or as many as keep a completion from crossing the model's `switch_length`."""
    limit = model.architecture.traits.switch_length
    return max_tokens if limit is None or prompt_length > limit else min(max_tokens, limit - prompt_length + 1)


def _stop_mask(stop_tokens: Any, model: Model) -> np.ndarray:
    mask = np.zeros(model.architecture.sizes.vocab_size, bool)
    if stop_tokens is None:
        stop_tokens = [x for x in listed(generation_settings(model).get("eos_token_id")) if 0 <= x < len(mask)]
    stop_tokens = list(stop_tokens) if isinstance(stop_tokens, Collection) else [stop_tokens]
    if stop_tokens:
        mask[check_ids("stop_tokens", stop_tokens, len(mask))] = True
    return mask
