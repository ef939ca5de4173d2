"""From a row to the Datums that it trains, by a run's rules."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from jengine.data.chat import Rendered
from jengine.datum import Datum, Weighting
from jengine.errors import DatumError

DEFAULT_MAX_LENGTH = 2048
Overlong = Literal["cut", "skip", "error"]
# The Datums of a row: one, or a chosen and a rejected one.
Sample = tuple[Datum, ...]


class Note(NamedTuple):
    """Something that the user should know of a row."""

    what: str
    lost_targets: int = 0
    cause: str = ""


@dataclasses.dataclass(frozen=True)
class Rules:
    max_length: int = DEFAULT_MAX_LENGTH
    overlong: Overlong = "cut"
    skip_broken: bool = False
    weighting: Weighting = "token"
    vocab_size: int | None = None
    microbatch_tokens: int | None = None

    def check_ids(self, parts: list[Rendered]) -> None:
        if self.vocab_size is not None and (highest := max(x.tokens.max(initial=0) for x in parts)) >= self.vocab_size:
            raise DatumError(f"the tokenizer gives id {highest}, outside the model's vocabulary of {self.vocab_size}")

    def apply(self, parts: list[Rendered]) -> tuple[Sample | None, list[Note]]:
        """The sample, unless it is skipped. An error here is of the settings, so `skip_broken` does not cover it."""
        limit, longest = self.max_length, max(len(x.tokens) for x in parts)
        notes = [Note(f"the chat template drops some {part}") for part in sorted({y for x in parts for y in x.dropped})]
        if not all(x.trained[1:].any() for x in parts):
            return None, [*notes, Note("skipped, with no assistant turn or text to train on")]
        if longest > limit and self.overlong == "error":
            raise DatumError(
                f"{longest} tokens, over max_length={limit}; raise it, or set data.overlong to cut or skip"
            )
        if reason := self._reason_to_skip(parts, longest):
            return None, [*notes, Note(f"skipped, {reason} max_length={limit}", _targets(parts, 1))]
        # A sample's last token is only a target.
        if self.microbatch_tokens is not None and (length := min(longest, limit) - 1) > self.microbatch_tokens:
            raise DatumError(
                f"expected at most train.microbatch_tokens={self.microbatch_tokens} tokens, got {length}; "
                "raise it, or lower data.max_length"
            )
        if lost := _targets(parts, limit):
            notes.append(Note(f"cut to max_length={limit}", lost))
        datums = (Datum.from_tokens(x.tokens[:limit].copy(), x.trained[:limit]) for x in parts)
        return tuple(datum.weighted(self.weighting) for datum in datums), notes

    def _reason_to_skip(self, parts: list[Rendered], longest: int) -> str | None:
        limit = self.max_length
        if longest > limit and self.overlong == "skip":
            return "as longer than"
        if not all(x.trained[1:limit].any() for x in parts):
            return "with no target within"
        if len(parts) == 2 and np.array_equal(parts[0].tokens[:limit], parts[1].tokens[:limit]):
            return "as chosen and rejected are the same within"
        return None


def _targets(parts: list[Rendered], start: int) -> int:
    return sum(int(np.count_nonzero(x.trained[start:])) for x in parts)
