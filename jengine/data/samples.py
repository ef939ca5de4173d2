"""Turn a rendered row into Datums: cut it, weight it, or skip it."""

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
    """A warning about a row."""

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
        highest = max(part.tokens.max(initial=0) for part in parts)
        if self.vocab_size is not None and highest >= self.vocab_size:
            raise DatumError(f"the tokenizer gives id {highest}, outside the model's vocabulary of {self.vocab_size}")

    def apply(self, parts: list[Rendered]) -> tuple[Sample | None, list[Note]]:
        """The sample, or None if it is skipped. Errors here come from the settings, so `skip_broken` hides none."""
        limit = self.max_length
        longest = _longest(parts)
        dropped = sorted({name for part in parts for name in part.dropped})
        notes = [Note(f"the chat template drops some {name}") for name in dropped]
        if not all(part.trained[1:].any() for part in parts):
            return None, [*notes, Note("skipped, with no assistant turn or text to train on")]
        cause = _share_of_images(parts) if longest > limit else ""
        if longest > limit and self.overlong == "error":
            problem = f"{longest} tokens, over max_length={limit}; raise it, or set data.overlong to cut or skip"
            raise DatumError(f"{problem}; {cause}" if cause else problem)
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
        datums = (Datum.from_tokens(part.tokens.copy(), part.trained) for part in kept)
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
    """Drops an image whole if the cut falls in it or right after it, because the last token is not an input."""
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
