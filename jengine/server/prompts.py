"""From Tinker's chunks of tokens and images to a model's inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jengine.data.chat import Renderer
from jengine.data.images import ImageFile
from jengine.data.placeholders import expand_image
from jengine.errors import DatumError

OTHER_CHUNKS = "this server takes tokens, and images as their bytes; it fetches no URL, and takes no audio"


class Image(NamedTuple):
    data: bytes
    expected_tokens: int | None = None


class Prompt(NamedTuple):
    """It is small while it waits, as the pixels are decoded only for `model_inputs`."""

    ids: np.ndarray
    images: list[bytes]
    image_tokens: int = 0


def join_chunks(chunks: Sequence[np.ndarray | Image], renderer: Renderer | None, max_length: int) -> Prompt:
    """An image takes the tokens that the model's processor writes for its placeholder."""
    pieces, images, image_tokens, length = [np.zeros(0, np.int32)], list[bytes](), 0, 0
    for chunk in chunks:
        if isinstance(chunk, Image):
            images.append(chunk.data)
            pieces.append(_image_ids(chunk, len(images), renderer))
            image_tokens += len(pieces[-1])
        else:
            pieces.append(chunk)
        if (length := length + len(pieces[-1])) > max_length:
            raise DatumError(f"expected at most {max_length:,} tokens, which is serve.max_length, got more")
    if not length:
        raise DatumError("expected at least one token, got none")
    return Prompt(np.concatenate(pieces), images, image_tokens)


def model_inputs(ids: np.ndarray, images: Sequence[bytes], renderer: Renderer | None) -> dict[str, Any]:
    if not images:
        return {"input_ids": ids}
    assert renderer is not None and renderer.processor is not None
    loaded = [ImageFile(f"image {number}", data).load() for number, data in enumerate(images, 1)]
    return {"input_ids": ids, **renderer.processor.inputs(loaded)}


def _image_ids(image: Image, number: int, renderer: Renderer | None) -> np.ndarray:
    if renderer is None or renderer.processor is None:
        raise DatumError("this model takes no images")
    file = ImageFile(f"image {number}", image.data)
    width, height, _ = info = file.measure()
    ids = renderer.tokenizer.encode(expand_image(renderer.processor, file, info), add_special_tokens=False)
    if image.expected_tokens not in (None, len(ids)):
        raise DatumError(
            f"image {number}: expected_tokens is {image.expected_tokens}, and {width} x {height} takes {len(ids)} here"
        )
    return np.array(ids, np.int32)
