"""Expand the image placeholders of a rendered chat, as the model's processor does."""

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
    span: range  # Its tokens, including the start and end tokens around it.


class ExpandedText:
    def __init__(self, text: str, images: Sequence[ImageFile], processor: Processor) -> None:
        before, token, after = map(re.escape, (processor.frame[0], processor.token, processor.frame[1]))
        self._matches = list(re.finditer(f"(?:{before})?({token})(?:{after})?", text))
        if len(self._matches) > len(images):
            raise reserved_token_error(processor.token)
        if len(self._matches) < len(images):
            raise DatumError(
                f"the chat template shows {len(self._matches)} of the {len(images)} image(s); "
                "many show only those of user turns"
            )
        self._token, self._filler = processor.token, processor.filler
        self._images = [(image, image.measure()) for image in images]
        self._expansions = [expand_image(processor, image, info) for image, info in self._images]
        expansions = iter(self._expansions)
        self.text = re.sub(token, lambda _: next(expansions), text)

    def shift(self, offset: int) -> int:
        """Map an offset in the original text to the expanded text."""
        pairs = zip(self._matches, self._expansions, strict=True)
        return offset + sum(len(text) - len(self._token) for match, text in pairs if match.end(1) <= offset)

    def image_spans(self, starts: np.ndarray, ends: np.ndarray) -> list[ImageSpan]:
        """`starts` and `ends` are each token's offsets in the expanded text."""
        spans = []
        for (image, info), text, match in zip(self._images, self._expansions, self._matches, strict=True):
            inside = np.flatnonzero((ends > self.shift(match.start())) & (starts < self.shift(match.end())))
            spans.append(ImageSpan(image, info, text.count(self._filler), range(inside[0], inside[-1] + 1)))
        return spans


def reserved_token_error(token: str) -> DatumError:
    return DatumError(f"the row holds {token}, a placeholder that this model keeps for its media; remove it")


def expand_image(processor: Processor, image: ImageFile, info: ImageInfo) -> str:
    """The text that takes the place of the image's placeholder."""
    try:
        return processor.expand(info.width, info.height)
    except ValueError as error:
        raise DatumError(f"{image.name}: the model cannot take {info.width} x {info.height}: {error}") from None
