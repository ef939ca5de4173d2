"""A sample as it grows, and what a user gets of it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jengine.sampling.choose import Scores
from jengine.sampling.request import Checked
from jengine.sampling.steps import Results

Detokenize = Callable[[list[int]], str]
Piece = TypeVar("Piece")


class Likeliest(NamedTuple):
    """Both are [positions, top_logprobs], with the likeliest first."""

    tokens: np.ndarray
    logprobs: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Completion:
    tokens: np.ndarray  # The new ids, with the stop token if one came.
    logprobs: np.ndarray
    stopped: bool  # False if `max_tokens` ended it.
    # For a Datum of the prompt and these tokens: its `input_ids`, its images, and an MoE's `routed_experts`.
    model_inputs: dict[str, np.ndarray] = dataclasses.field(repr=False)
    # These are None unless the request asks for them. The prompt's are of all its tokens but the first.
    top: Likeliest | None = dataclasses.field(default=None, repr=False)
    prompt_logprobs: np.ndarray | None = dataclasses.field(default=None, repr=False)
    prompt_top: Likeliest | None = dataclasses.field(default=None, repr=False)


class Update(NamedTuple):
    """What one step added to one sample."""

    request: int  # What `Sampler.add` returned.
    sample: int  # From 0 to n - 1.
    tokens: list[int]
    completion: Completion | None  # Once the sample has ended.


@dataclasses.dataclass(eq=False)
class Draft:
    """A sample that has not ended."""

    request: Checked
    request_number: int
    index: int  # Among the request's samples.
    number: int  # With the seed, it decides the draws.
    tokens: list[int] = dataclasses.field(default_factory=list)
    # Pieces whose arrays lead with tokens. The prompt's leave out its last token, which decoding reads.
    of_prompt: Sequence[Results] = ()
    of_tokens: list[Results] = dataclasses.field(default_factory=list)

    @property
    def max_tokens(self) -> int:
        return self.request.max_tokens[self.index]

    def text(self) -> np.ndarray:
        return np.concatenate([self.request.ids, np.array(self.tokens, np.int32)])

    def extend(self, results: Results, detokenize: Detokenize) -> Update:
        """Take the drawn tokens up to the sample's end."""
        before = len(self.tokens)
        self.tokens += results.tokens[: self.max_tokens - before].tolist()
        self.of_tokens.append(results)
        end = self._stop(before, detokenize)
        self.tokens = self.tokens[:end] if end else self.tokens
        ended = end is not None or len(self.tokens) == self.max_tokens
        completion = self._completion(stopped=end is not None) if ended else None
        return Update(self.request_number, self.index, self.tokens[before:], completion)

    def _stop(self, before: int, detokenize: Detokenize) -> int | None:
        """The sample's length if it stops at one of the tokens from `before` on."""
        stop_strings = self.request.stop_strings
        # A character takes at most 4 tokens. More are read, as a tokenizer may drop a space from the first.
        start = max(before - 4 * max(map(len, stop_strings), default=0) - 2, 0)

        def has_stop_string(end: int) -> bool:
            text = detokenize(self.tokens[start:end])
            return any(stop in text for stop in stop_strings)

        by_string = bool(stop_strings) and has_stop_string(len(self.tokens))
        for end, token in enumerate(self.tokens[before:], before + 1):
            if token in self.request.stop_tokens or (by_string and has_stop_string(end)):
                return end
        return None

    def _completion(self, *, stopped: bool) -> Completion:
        request, ids = self.request, self.text()[:-1]
        new = _joined(self.of_tokens, len(self.tokens))
        assert new.scores is not None
        choices = _joined([x.choices for x in (*self.of_prompt, new)], len(ids))
        inputs = {"input_ids": ids} | choices
        for name, x in request.media_inputs.items():
            # One with a value for each token marks the images' tokens, and 0 is text.
            inputs[name] = np.pad(x, (0, len(ids) - len(x))) if x.shape == request.ids.shape else x
        prompt = None
        if request.prompt_logprobs:
            none = jax.tree.map(lambda x: x[:0], new.scores)  # A prompt of one token has no piece.
            prompt = _joined([none, *(x.scores for x in self.of_prompt)], len(request.ids) - 1)
        top, prompt_top = (
            Likeliest(x.top_tokens, x.top_logprobs) if x is not None and request.top_logprobs else None
            for x in (new.scores, prompt)
        )
        prompt_logprobs = None if prompt is None else prompt.logprobs
        return Completion(new.tokens, new.scores.logprobs, stopped, inputs, top, prompt_logprobs, prompt_top)


def piece_for(request: Checked, results: Results, row: int, start: int = 0) -> Results:
    """A row's tokens from `start` on, less what only other requests asked for. It keeps no batch alive."""

    def own(x: np.ndarray) -> np.ndarray:
        return x[row, start:].copy()

    choices, tokens = {name: own(x) for name, x in results.choices.items()}, results.tokens
    if (scores := results.scores) is None or (tokens is None and not request.prompt_logprobs):
        return Results(choices)
    top = [own(x[..., : request.top_logprobs]) for x in scores[1:] if request.top_logprobs]
    return Results(choices, Scores(own(scores.logprobs), *top), None if tokens is None else own(tokens))


def _joined(pieces: Sequence[Piece], length: int) -> Piece:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:length], *pieces)
