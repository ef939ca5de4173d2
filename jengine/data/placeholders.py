"""Expand the placeholders of a rendered chat, as the model's processor does."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jengine.data.images import ImageFile, ImageInfo, Processor
from jengine.errors import DatumError


class ImageSpan(NamedTuple):
    """An image in a sample."""

    file: ImageFile
    info: ImageInfo
    placeholders: int
    span: range  # Its tokens, with those that frame it.


class Expanded:
    def __init__(self, text: str, pictures: Sequence[ImageFile], processor: Processor) -> None:
        before, token, after = map(re.escape, (processor.frame[0], processor.token, processor.frame[1]))
        self._found = list(re.finditer(f"(?:{before})?({token})(?:{after})?", text))
        if len(self._found) > len(pictures):
            raise reserved(processor.token)
        if len(self._found) < len(pictures):
            raise DatumError(
                f"the chat template shows {len(self._found)} of the {len(pictures)} image(s); "
                "many show only those of user turns"
            )
        self._pictures, self._token = pictures, processor.token
        self._sizes = [picture.measure() for picture in pictures]
        self._texts = [_expand(processor, *pair) for pair in zip(pictures, self._sizes, strict=True)]
        texts = iter(self._texts)
        self.text = re.sub(token, lambda _: next(texts), text)

    def moved(self, at: int) -> int:
        """Where a position of the chat's text now lies."""
        pairs = zip(self._found, self._texts, strict=True)
        return at + sum(len(text) - len(self._token) for match, text in pairs if match.end(1) <= at)

    def placed(self, starts: np.ndarray, ends: np.ndarray) -> list[ImageSpan]:
        """`starts` and `ends` are where each token lies in the text."""
        images = []
        for picture, size, text, match in zip(self._pictures, self._sizes, self._texts, self._found, strict=True):
            [inside] = np.nonzero((ends > self.moved(match.start())) & (starts < self.moved(match.end())))
            images.append(ImageSpan(picture, size, text.count(self._token), range(inside[0], inside[-1] + 1)))
        return images


def reserved(token: str) -> DatumError:
    return DatumError(f"the row holds {token}, a placeholder that this model keeps for its media; remove it")


def _expand(processor: Processor, picture: ImageFile, size: ImageInfo) -> str:
    try:
        return processor.expand(size.width, size.height)
    except ValueError as error:
        raise DatumError(f"{picture.name}: the model cannot take {size.width} x {size.height}: {error}") from None
