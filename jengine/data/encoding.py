"""Tokenise a text a chunk at a time, as a tokenizer takes hundreds of bytes for each token that it holds."""

from typing import Any, NamedTuple

import numpy as np

from jengine.errors import DatumError

_CHUNK = 2**17  # In characters.
_OVERLAP = 2**10  # The tokens this near to a chunk's edge may differ from the whole text's, and are not used.


class Encoded(NamedTuple):
    ids: np.ndarray
    starts: np.ndarray  # Each token's offsets in the text.
    ends: np.ndarray
    read: int  # How many characters the tokens cover.


def encode(tokenizer: Any, text: str, wanted: int | None = None) -> Encoded:
    """Adds no special token. It may stop once it has more than `wanted` tokens."""
    check_text(text)
    pieces, count = [], 0
    begin = read = 0
    while True:
        stop = read + _CHUNK
        tokens = _chunk(tokenizer, text, begin, stop)
        if begin < read and read not in tokens[:, 1]:  # The chunks split the overlap differently, so do without it.
            tokens = _chunk(tokenizer, text, read, stop)
        starts = tokens[:, 1]
        inner = starts[(starts > read) & (starts <= stop - _OVERLAP)]
        edge = len(text) if stop >= len(text) else int(inner[-1]) if len(inner) else stop
        pieces.append(tokens[(starts >= read) & ((starts < edge) | (edge == len(text)))])
        count, read = count + len(pieces[-1]), edge
        if read == len(text) or (wanted is not None and count > wanted):
            ids, starts, ends = np.concatenate(pieces).T
            return Encoded(ids.copy(), starts, ends, read)
        begin = int(starts[starts >= read - _OVERLAP].min(initial=read))


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DatumError(f"the text holds half of a surrogate pair, {text[error.start]!r}") from None


def _chunk(tokenizer: Any, text: str, begin: int, stop: int) -> np.ndarray:
    """A row of id, start and end for each token."""
    encoded = tokenizer(text[begin:stop], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = np.array(encoded["offset_mapping"], np.int32).reshape(-1, 2) + begin
    return np.column_stack([np.array(encoded["input_ids"], np.int32), offsets])
