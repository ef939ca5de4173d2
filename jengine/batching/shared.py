"""Datums that any process can read, so that none has to be sent."""

import dataclasses
import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jengine.batching.samples import Accepted, Sample, check_datums, check_like
from jengine.datum import Datum, try_array
from jengine.errors import DatumError


@dataclasses.dataclass(frozen=True, eq=False)
class SharedDatums:
    """The Datums of a call over all processes, of which each reads only those that its own devices train on.

    Every process passes the same lengths, and gets back the outputs of all the Datums. The processes exchange nothing,
    so an error in reading raises only where it happens.

    Args:
        lengths: The number of `input_ids` of each Datum.
        read: From a list of indices into `lengths`, to those Datums. It may be asked for them more than once.
        example: A Datum with the same inputs, apart from images. Its replicated inputs are those of all.
        image_tokens: How many of each Datum's tokens are filled by images. By default, none.
    """

    lengths: Sequence[int]
    read: Callable[[list[int]], Sequence[Datum]]
    example: Datum
    image_tokens: Sequence[int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "lengths", lengths := _counts("lengths", self.lengths, least=1))
        given = [0] * len(lengths) if self.image_tokens is None else self.image_tokens
        object.__setattr__(self, "image_tokens", image_tokens := _counts("image_tokens", given, least=0))
        if len(image_tokens) != len(lengths):
            raise DatumError(f"image_tokens: expected {len(lengths)} numbers, like lengths, got {len(image_tokens)}")
        if not callable(self.read):
            raise DatumError(f"read: expected a function from indices to Datums, got {self.read!r:.80}")

    def __len__(self) -> int:
        return len(self.lengths)


def patch_counts(shared: SharedDatums, accepted: Accepted) -> list[int]:
    image_tokens = shared.image_tokens or ()
    if accepted.media is None and any(image_tokens):
        raise DatumError("image_tokens: this model takes no images")
    return [count and count * accepted.media.merge for count in image_tokens]  # type: ignore[union-attr]


def sizes_fingerprint(shared: SharedDatums) -> np.uint32:
    """Of the sizes alone, since no process has all the contents."""
    return np.uint32(zlib.crc32(np.array([shared.lengths, shared.image_tokens], np.int64).tobytes()))


def checked_example(shared: SharedDatums, accepted: Accepted) -> Sample:
    try:
        return check_datums([shared.example], accepted)[0]
    except DatumError as error:
        raise DatumError(f"example: {str(error).removeprefix('Datum 0: ')}") from None


def read_datums(shared: SharedDatums, indices: list[int]) -> Sequence[Datum]:
    datums = shared.read(list(indices)) if indices else []
    if not isinstance(datums, Sequence) or len(datums) != len(indices):
        raise DatumError(f"read: expected a list of {len(indices)} Datum(s), got {datums!r:.80}")
    return datums


def changed(
    datums: Sequence[Datum] | SharedDatums, change: Callable[[int, Datum], Datum], **announced: Any
) -> list[Datum] | SharedDatums:
    """`change(index, datum)` of each. Shared Datums change as they are read, and take the `announced` fields."""
    if not isinstance(datums, SharedDatums):
        return list(itertools.starmap(change, enumerate(datums)))
    fields = {name: value for name, value in announced.items() if value is not None}
    return dataclasses.replace(
        datums, read=lambda indices: list(map(change, indices, read_datums(datums, indices))), **fields
    )


def read_samples(shared: SharedDatums, indices: list[int], example: Sample, accepted: Accepted) -> dict[int, Sample]:
    """Each must be as announced, because the other processes have laid the batch out by that."""
    datums, patches = read_datums(shared, indices), patch_counts(shared, accepted)
    samples = check_like(None, datums, example, "the example", accepted, indices)
    forms = {name: (x.dtype, x.shape[1:]) for name, x in example.layer_inputs.items()}
    for index, sample in zip(indices, samples, strict=True):
        if (length := len(sample.input_ids)) != shared.lengths[index]:
            raise DatumError(f"Datum {index}: expected {shared.lengths[index]} tokens, as in lengths, got {length}")
        if sample.patches != patches[index]:
            expected, found = (
                (shared.image_tokens or ())[index],
                0 if sample.media is None else len(sample.media.places),
            )
            raise DatumError(f"Datum {index}: expected {expected} image tokens, as in image_tokens, got {found}")
        for name, x in sample.layer_inputs.items():
            if forms.get(name) != (x.dtype, x.shape[1:]):
                raise DatumError(f"Datum {index}: {name}: the example has no such input")
    return dict(zip(indices, samples, strict=True))


def _counts(name: str, given: Any, least: int) -> list[int]:
    x = try_array(given)
    if not isinstance(x, np.ndarray) or x.ndim != 1 or not x.size or x.dtype.kind not in "iu" or x.min() < least:
        raise DatumError(f"{name}: expected a whole number of at least {least} for each Datum, got {given!r:.80}")
    return x.tolist()
