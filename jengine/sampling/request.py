"""What to sample, and the checks of it."""

import dataclasses
import functools
import numbers
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jengine.batching.media import Media
from jengine.batching.samples import check_ids, check_model_inputs
from jengine.engine.state import Snapshot
from jengine.engine.weights import as_key
from jengine.errors import ConfigError, DatumError, require_positive, unboxed
from jengine.model import Model
from jengine.sampling.choose import MAX_TOP, Draws

MAX_LENGTH = 2**17
MAX_SAMPLES = 2**16
MAX_STOP_STRINGS, MAX_STOP_CHARACTERS = 64, 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """A prompt, and how to continue it. `Sampler.add` checks it.

    Args:
        prompt: Token ids, or a Datum's model inputs, such as `input_ids` with `pixel_values`.
        n: How many samples to draw. They share the prompt's work and memory.
        max_tokens: The most new tokens of a sample, or a list with a limit for each.
        temperature: Divides the logits. 0 is greedy.
        top_k: Draw from this many likeliest tokens.
        top_p: Of those, draw from the likeliest that have this much probability together.
        seed: A JAX key or an integer. By default, it follows from the state's step and the request's number.
        stop_tokens: Ids that end a sample. By default, the model's own.
        stop_strings: Texts that end a sample, after the token that completes one.
        top_logprobs: Also report this many likeliest tokens at each position.
        prompt_logprobs: Also score the prompt's tokens.
        adapter: False samples from LoRA's base alone.
        weights: An `engine.snapshot` to sample from, in place of the Sampler's state. It may be of another engine
            with the same base and mesh.
    """

    prompt: Any
    n: int = 1
    _: dataclasses.KW_ONLY
    max_tokens: int | Sequence[int] = 256
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: jax.Array | int | None = None
    stop_tokens: Collection[int] | None = None
    stop_strings: Collection[str] = ()
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    adapter: bool = True
    weights: Snapshot | None = None


class Source(NamedTuple):
    """Which weights a request reads. One call of the model serves one Source."""

    snapshot: Snapshot | None = None
    adapter: bool = True


@dataclasses.dataclass(frozen=True, eq=False)
class Checked:
    """A Request in one form."""

    ids: np.ndarray
    media: Media | None
    media_inputs: dict[str, np.ndarray]  # As the user gave them.
    max_tokens: list[int]  # For each sample.
    draws: Draws
    seed: np.ndarray  # A key's data.
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]
    top_logprobs: int
    prompt_logprobs: bool
    source: Source

    @functools.cached_property
    def longest(self) -> int:
        return len(self.ids) + max(self.max_tokens)

    def checksum(self, start: int) -> int:
        stops = sorted(self.stop_tokens), self.stop_strings
        settings = self.max_tokens, self.draws, stops, self.top_logprobs, self.prompt_logprobs, self.source
        checksum = zlib.crc32(self.ids.tobytes() + self.seed.tobytes() + ascii(settings).encode(), start)
        return checksum if self.media is None else self.media.checksum(checksum)


def check_request(request: Any, model: Model, seed: tuple[int, int], stop_tokens: Collection[int]) -> Checked:
    """`seed`, which is a key's data, and `stop_tokens` are for a request that has none."""
    if not isinstance(request, Request):
        raise ConfigError(f"expected a jengine.Request, got {request!r:.80}")
    if not request.adapter and model.lora is None:
        raise ConfigError("adapter=False needs a model that was loaded with lora")
    if request.weights is not None and not (isinstance(request.weights, Snapshot) and request.adapter):
        raise ConfigError("weights: expected what engine.snapshot(state) returned, and no adapter=False beside it")
    vocab_size = model.architecture.sizes.vocab_size
    ids, media, media_inputs = _read_prompt(request.prompt, model)
    return Checked(
        ids,
        media,
        media_inputs,
        _check_limits(request, model, len(ids)),
        check_draws(request.temperature, request.top_p, request.top_k),
        np.array(seed, np.uint32) if request.seed is None else _key_data(request.seed),
        check_stop_tokens(stop_tokens if request.stop_tokens is None else request.stop_tokens, vocab_size),
        _check_stop_strings(request.stop_strings),
        _check_count("top_logprobs", request.top_logprobs, 0, min(MAX_TOP, vocab_size)),
        bool(request.prompt_logprobs),
        Source(request.weights, bool(request.adapter)),
    )


def check_draws(temperature: Any, top_p: Any, top_k: Any = None) -> Draws:
    temperature, top_p = unboxed(temperature), unboxed(top_p)
    if not isinstance(temperature, numbers.Real) or not (temperature == 0 or 1e-6 <= temperature <= 1e6):  # type: ignore[operator]
        raise ConfigError(f"temperature: expected 0, or a number from 1e-6 to 1e6, got {temperature!r}")
    if not isinstance(top_p, numbers.Real) or not 0 < top_p <= 1:  # type: ignore[operator]
        raise ConfigError(f"top_p: expected a number above 0 and at most 1, got {top_p!r}")
    top_k = 0 if top_k is None else _check_count("top_k", top_k, 1, 2**24)
    # A smaller top_p would round to 0 on the device, and keep no token.
    return Draws(float(temperature), top_k, max(float(top_p), 1e-30))


def check_stop_tokens(stop_tokens: Any, vocab_size: int) -> frozenset[int]:
    stop_tokens = unboxed(stop_tokens)
    listed = list(stop_tokens) if isinstance(stop_tokens, Collection) else [stop_tokens]
    return frozenset(check_ids("stop_tokens", listed, vocab_size).tolist() if listed else ())


def check_length(model: Model, prompt_length: int, max_tokens: int) -> None:
    if (length := prompt_length + max_tokens) > MAX_LENGTH:
        raise DatumError(f"expected at most {MAX_LENGTH:,} tokens with max_tokens, got {length:,}")
    if (most := most_tokens(model, prompt_length, max_tokens)) < max_tokens:
        raise DatumError(
            f"this model computes a text of over {model.architecture.traits.switch_length:,} tokens differently "
            f"from its start, so a completion cannot cross that length; set max_tokens={most}"
        )


def most_tokens(model: Model, prompt_length: int, max_tokens: int) -> int:
    """`max_tokens`, or as many as keep a completion from crossing the model's `switch_length`."""
    limit = model.architecture.traits.switch_length
    return max_tokens if limit is None or prompt_length > limit else min(max_tokens, limit - prompt_length + 1)


def _read_prompt(prompt: Any, model: Model) -> tuple[np.ndarray, Media | None, dict[str, np.ndarray]]:
    inputs = prompt if isinstance(prompt, Mapping) else {"input_ids": prompt}
    # A sample makes its own routes, so the prompt cannot bring any.
    accepted = model.architecture.accepted._replace(layer_inputs={})
    sample = check_model_inputs(inputs, accepted)
    ids = sample.input_ids.copy()
    if sample.media is None or accepted.media is None:
        return ids, None, {}
    if sample.media.places[-1] == len(ids) - 1:
        raise DatumError("the prompt ends with an image; expected at least one token of text after it")
    return ids, sample.media, {name: np.asarray(inputs[name]) for name in accepted.media.names if name in inputs}


def _check_limits(request: Request, model: Model, prompt_length: int) -> list[int]:
    n, given = _check_count("n", request.n, 1, MAX_SAMPLES), unboxed(request.max_tokens)
    limits = [unboxed(x) for x in given] if isinstance(given, list | tuple | np.ndarray) else [given] * n
    if len(limits) != n:
        raise ConfigError(f"max_tokens: expected a number, or one for each of the {n} samples, got {len(limits)}")
    for limit in limits:
        require_positive("max_tokens", limit, integer=True)
    check_length(model, prompt_length, max(limits))
    return limits


def _check_count(setting: str, value: Any, least: int, most: int) -> int:
    value = unboxed(value)
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ConfigError(f"{setting}: expected an integer from {least} to {most:,}, got {value!r:.80}")
    return value


def _check_stop_strings(given: Any) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) or not isinstance(given, Collection) else given
    if len(texts) > MAX_STOP_STRINGS or not all(
        isinstance(x, str) and 0 < len(x) <= MAX_STOP_CHARACTERS for x in texts
    ):
        raise ConfigError(
            f"stop_strings: expected at most {MAX_STOP_STRINGS} texts of 1 to {MAX_STOP_CHARACTERS:,} characters, "
            f"got {given!r:.80}"
        )
    return tuple(sorted(texts))


def _key_data(seed: Any) -> np.ndarray:
    key = as_key(seed)
    data = np.asarray(jax.random.key_data(key))
    return data if data.shape == (2,) else np.asarray(jax.random.bits(key, (2,)))  # A key of another kind.
