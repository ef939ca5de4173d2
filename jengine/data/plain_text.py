"""Tokens of text that gets no chat template: one BOS before it, and one end token after it."""

import itertools
from typing import Any

import numpy as np

from jengine.data.encoding import check_text, encode
from jengine.data.rendered import EMPTY_REPLY, Rendered


class PlainText:
    def __init__(self, tokenizer: Any, end_tokens: tuple[str, ...]) -> None:
        """A text that ends in one of `end_tokens` gets no second one."""
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        # The ids that the tokenizer itself puts before and after a text.
        probe = tokenizer("a", return_special_tokens_mask=True)
        ids, added = probe["input_ids"], probe["special_tokens_mask"]
        leading = len(list(itertools.takewhile(bool, added)))
        self._before = ids[:leading]
        self._after = list(itertools.compress(ids[leading:], added[leading:]))

    def document(self, text: str, wanted: int | None) -> Rendered:
        text, end = self._ended(text, self._tokenizer.eos_token_id)
        if self._tokenizer.is_fast:
            ids, _, _, read = encode(self._tokenizer, text, wanted)
        else:  # It gives no offsets, without which a text cannot be read in chunks.
            check_text(text)
            ids, read = np.array(self._tokenizer.encode(text, add_special_tokens=False), np.int32), len(text)
        tokens = _joined(self._missing_start(ids), ids, end)
        trained = np.full(len(tokens), bool(text.strip()))
        return Rendered(tokens, trained, complete=read == len(text), lead=self._before)

    def continuation(self, prompt: str, completion: str, end_token: int | None, wanted: int | None) -> Rendered:
        notes = [] if completion.strip() else [EMPTY_REPLY]
        completion, end = self._ended(completion, end_token)
        ids, _, ends, read = encode(self._tokenizer, prompt + completion, wanted)
        start = self._missing_start(ids)
        tokens = _joined(start, ids, end)
        trained = np.arange(len(tokens)) >= len(start) + np.searchsorted(ends, len(prompt), "right")
        return Rendered(tokens, trained, notes=notes, complete=read == len(prompt) + len(completion))

    def prompt(self, text: str, wanted: int | None) -> tuple[np.ndarray, bool]:
        """The ids of a text that is to be continued, and whether they are all of it."""
        ids, _, _, read = encode(self._tokenizer, text, wanted)
        return _joined(self._missing_start(ids), ids, []), read == len(text)

    def _ended(self, text: str, end_token: int | None) -> tuple[str, list[int]]:
        """The text, and the ids to put after it."""
        if text.rstrip().endswith(self._end_tokens):
            return text.rstrip(), []
        if end_token is None or self._after[-1:] == [end_token]:
            return text, self._after
        return text, [*self._after, end_token]

    def _missing_start(self, ids: np.ndarray) -> list[int]:
        return [] if ids[: len(self._before)].tolist() == self._before else self._before


def _joined(start: list[int], ids: np.ndarray, end: list[int]) -> np.ndarray:
    return np.concatenate([np.array(start, np.int32), ids, np.array(end, np.int32)])
