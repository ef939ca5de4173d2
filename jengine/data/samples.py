"""Turn a rendered row into Datums: cut it, weight it, or skip it."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from jengine.data.content import IMAGE
from jengine.data.messages import is_trained
from jengine.data.rendered import Rendered
from jengine.datum import Datum, Weighting
from jengine.errors import DatumError

DEFAULT_MAX_LENGTH = 2048
Overlong = Literal["cut", "skip", "error", "split"]
Turns = Literal["all", "each", "last"]
# The Datums of a row: one, or a chosen and a rejected one.
Sample = tuple[Datum, ...]
# The loss input that says whether a labelled row is desirable. As a column it keeps a bad row from being imitated.
LABEL = "kto_tag"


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
    turns: Turns = "all"
    labelled: bool = False  # Whether each row says if its reply is desirable, for KTO.

    @property
    def splits_rows(self) -> bool:
        return self.overlong == "split" or self.turns == "each"

    def wanted_tokens(self, example: dict[str, Any]) -> int | None:
        """How much of a long example to read. With twice the limit, one that is not read whole loses most of it."""
        return None if self.overlong == "split" and "text" in example else 2 * self.max_length

    def by_turns(self, examples: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
        """The examples of each sample that a row gives. A pair stays one sample."""
        if self.turns == "all" or not all(map(_trained_turns, examples)):
            yield examples
        elif self.turns == "last":
            yield [_up_to(example, _trained_turns(example)[-1]) for example in examples]
        elif len(examples) == 2:
            yield examples
        else:
            yield from ([_up_to(examples[0], index)] for index in _trained_turns(examples[0]))

    def by_length(self, parts: list[Rendered]) -> Iterator[list[Rendered]]:
        """A long document's pieces. Each begins with the last token of the one before, so every target counts once."""
        tokens, trained, lead = parts[0].tokens, parts[0].trained, parts[0].lead
        if self.overlong != "split" or lead is None or len(tokens) <= self.max_length or not trained[1:].any():
            yield parts
            return
        lead = lead if len(lead) + 1 < self.max_length else ()
        start, before = 0, np.zeros(0, np.int32)
        while start + 1 < len(tokens):
            stop = start + self.max_length - len(before)
            weights = np.append(np.zeros(len(before) + 1, trained.dtype), trained[start + 1 : stop])
            if weights.any():
                yield [Rendered(np.append(before, tokens[start:stop]), weights)]
            start, before = stop - 1, np.array(lead, np.int32)

    def check_ids(self, parts: list[Rendered]) -> None:
        highest = max(part.tokens.max(initial=0) for part in parts)
        if self.vocab_size is not None and highest >= self.vocab_size:
            raise DatumError(f"the tokenizer gives id {highest}, outside the model's vocabulary of {self.vocab_size}")

    def apply(self, parts: list[Rendered], weight: float = 1.0) -> tuple[Sample | None, list[Note]]:
        """The sample, or None if it is skipped. Errors here come from the settings, so `skip_broken` hides none."""
        limit = self.max_length
        longest = _longest(parts)
        dropped = sorted({name for part in parts for name in part.dropped})
        notes = [Note(f"the chat template drops some {name}") for name in dropped]
        notes += map(Note, dict.fromkeys(note for part in parts for note in part.notes))
        complete = all(part.complete for part in parts)
        if not all(part.trained[1:].any() or not part.complete for part in parts):
            return None, [*notes, Note("skipped, with no assistant turn or text to train on")]
        cause = _share_of_images(parts) if longest > limit else ""
        if longest > limit and self.overlong == "error":
            size = f"{longest} tokens" if complete else f"more than {longest - 1} tokens"
            problem = f"{size}, over max_length={limit}; raise it, or set data.overlong to cut, skip or split"
            raise DatumError(f"{problem}; {cause}" if cause else problem)
        kept = [_cut(part, limit) for part in parts]
        if reason := self._reason_to_skip(kept, longest):
            return None, [*notes, Note(f"skipped, {reason} max_length={limit}", _targets(parts) * complete, cause)]
        # A sample's last token is only a target.
        if self.microbatch_tokens is not None and (length := _longest(kept) - 1) > self.microbatch_tokens:
            raise DatumError(
                f"expected at most train.microbatch_tokens={self.microbatch_tokens} tokens, got {length}; "
                "raise it, or lower data.max_length"
            )
        if longest > limit and parts[0].lead is not None:
            cause = "data.overlong=split keeps all of a document"
        if not complete:
            notes.append(Note(f"cut to max_length={limit}, which loses most of the row", cause=cause))
        elif lost := _targets(parts) - _targets(kept):
            notes.append(Note(f"cut to max_length={limit}", lost, cause))
        datums = (Datum.from_tokens(part.tokens.copy(), part.trained) for part in kept)
        return tuple(_scaled(datum.weighted(self.weighting), weight) for datum in datums), notes

    def _reason_to_skip(self, kept: list[Rendered], longest: int) -> str | None:
        if longest > self.max_length and self.overlong == "skip":
            return "as longer than"
        if not all(x.trained[1:].any() for x in kept):
            return "with no target within"
        if len(kept) == 2 and np.array_equal(kept[0].tokens, kept[1].tokens):
            return "as chosen and rejected are the same within"
        return None


def _trained_turns(example: dict[str, Any]) -> list[int]:
    return [index for index, message in enumerate(example.get("messages", ())) if is_trained(message)]


def _up_to(example: dict[str, Any], index: int) -> dict[str, Any]:
    """The chat that ends with this turn, and trains no other."""
    history = [x | {"weight": 0} if is_trained(x) else x for x in example["messages"][:index]]
    shorter = example | {"messages": [*history, example["messages"][index]]}
    if "images" in example:
        shorter["images"] = example["images"][: sum(x["content"].count(IMAGE) for x in shorter["messages"])]
    return shorter


def _scaled(datum: Datum, weight: float) -> Datum:
    weights = datum.loss_fn_inputs["weights"] * np.float32(weight)
    return dataclasses.replace(datum, loss_fn_inputs={**datum.loss_fn_inputs, "weights": weights})


def with_label(datum: Datum, desirable: bool) -> Datum:
    return dataclasses.replace(datum, loss_fn_inputs={**datum.loss_fn_inputs, LABEL: desirable})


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
