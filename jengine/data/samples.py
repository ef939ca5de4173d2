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
class SampleSettings:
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
        limit, longest = self.max_length, _longest(parts)
        notes = [Note(f"the chat template drops some {part}") for part in sorted({y for x in parts for y in x.dropped})]
        if not all(x.trained[1:].any() for x in parts):
            return None, [*notes, Note("skipped, with no assistant turn or text to train on")]
        cause = _share_of_images(parts) if longest > limit else ""
        if longest > limit and self.overlong == "error":
            raise DatumError(
                f"{longest} tokens, over max_length={limit}; raise it, or set data.overlong to cut or skip"
                + f"; {cause}" * bool(cause)
            )
        kept = [_cut(part, limit) for part in parts]
        if reason := self._reason_to_skip(kept, longest):
            return None, [*notes, Note(f"skipped, {reason} max_length={limit}", _targets(parts), cause)]
        # A sample's last token is only a target.
        if self.microbatch_tokens is not None and (length := _longest(kept) - 1) > self.microbatch_tokens:
            raise DatumError(
                f"expected at most train.microbatch_tokens={self.microbatch_tokens} tokens, got {length}; "
                "raise it, or lower data.max_length"
            )
        if lost := _targets(parts) - _targets(kept):
            notes.append(Note(f"cut to max_length={limit}", lost, cause))
        datums = (Datum.from_tokens(x.tokens.copy(), x.trained) for x in kept)
        return tuple(datum.weighted(self.weighting) for datum in datums), notes

    def _reason_to_skip(self, kept: list[Rendered], longest: int) -> str | None:
        if longest > self.max_length and self.overlong == "skip":
            return "as longer than"
        if not all(x.trained[1:].any() for x in kept):
            return "with no target within"
        if len(kept) == 2 and np.array_equal(kept[0].tokens, kept[1].tokens):
            return "as chosen and rejected are the same within"
        return None


def _cut(part: Rendered, limit: int) -> Rendered:
    """An image goes whole if any of it would not be an input, which the last token is not."""
    end = min(limit, len(part.tokens))
    for image in reversed(part.images):
        if image.span.start < end <= image.span.stop:
            end = image.span.start
    return Rendered(part.tokens[:end], part.trained[:end])


def _share_of_images(parts: list[Rendered]) -> str:
    tokens = max(sum(len(image.span) for image in part.images) for part in parts)
    return f"its images take {tokens} tokens, which data.max_pixels lowers" if tokens else ""


def _longest(parts: list[Rendered]) -> int:
    return max(len(x.tokens) for x in parts)


def _targets(parts: list[Rendered]) -> int:
    return sum(int(np.count_nonzero(x.trained[1:])) for x in parts)
