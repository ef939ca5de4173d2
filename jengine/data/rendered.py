"""An example as tokens."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jengine.data.placeholders import ImageSpan

EMPTY_REPLY = "a reply is empty, and teaches the model to say nothing"


class Rendered(NamedTuple):
    tokens: np.ndarray
    trained: np.ndarray  # A flag or a weight for each token.
    dropped: Collection[str] = ()  # What the chat template left out.
    images: Sequence[ImageSpan] = ()
    notes: Sequence[str] = ()
    complete: bool = True  # False if these are only the first tokens.
    lead: Sequence[int] | None = None  # What each piece of it begins with. None if it cannot be split.
