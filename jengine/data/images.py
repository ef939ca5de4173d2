"""Read an image from a file or from a row, upright and in RGB."""

import base64
import contextlib
import hashlib
import io
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jengine.errors import DatumError

PIXEL_LIMIT = 8192 * 8192
# Only these, because for some other formats Pillow runs an external program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_TRANSPOSED = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.


class Processor(Protocol):
    """What a family's `Architecture.processor(folder, tokenizer, max_pixels)` returns. Any thread may call it."""

    token: str  # The placeholder. A chat template writes one for each image.
    frame: tuple[str, str]  # What the template writes before and after it.
    filler: str  # The token whose places the image takes. It is often the placeholder itself.
    reserved: Sequence[str]  # The placeholders of other media, which a row must not hold.

    def expand(self, width: int, height: int) -> str:
        """The text that replaces the placeholder of such an image. A ValueError refuses the size."""

    def inputs(self, images: Sequence[Image.Image]) -> dict[str, np.ndarray]:
        """The `model_inputs` of a Datum with these images."""


class ImageInfo(NamedTuple):
    width: int
    height: int
    digest: bytes


class ImageFile(NamedTuple):
    """An encoded image. Its pixels are decoded when they are asked for, and never kept."""

    name: str
    source: Path | bytes

    def check_header(self) -> None:
        with self._opened():
            pass

    def measure(self) -> ImageInfo:
        """The size after the EXIF rotation. This decodes the image, to find any damage."""
        with self._opened() as (image, file):
            width, height = image.size
            if image.draft(None, (1, 1)):  # A JPEG decodes faster at an eighth of its size.
                image.load()
                if image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED:
                    width, height = height, width
            else:
                width, height = _upright_rgb(image).size
            file.seek(0)
            return ImageInfo(width, height, hashlib.file_digest(file, "sha1").digest())

    def load(self) -> Image.Image:
        with self._opened() as (image, _):
            return _upright_rgb(image)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Image.Image, Any]]:
        source = self.source
        too_large = f"over the limit of {PIXEL_LIMIT:,} pixels; scale it down"
        try:
            if isinstance(source, Path) and not os.path.isfile(source):
                raise DatumError("no such file; a path is relative to the data file")
            with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
                Image.init()
                image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
                if image.width * image.height > PIXEL_LIMIT:
                    raise DatumError(f"{image.width} x {image.height} is {too_large}")
                yield image, file
        except Image.DecompressionBombError:
            raise DatumError(f"{self.name}: {too_large}") from None
        except Image.UnidentifiedImageError:
            raise DatumError(f"{self.name}: damaged, or not an image; expected one of {', '.join(_FORMATS)}") from None
        except DatumError as error:
            raise DatumError(f"{self.name}: {error}") from None
        except Exception as error:  # Each of Pillow's decoders fails in its own way.
            raise DatumError(f"{self.name}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def find_image(given: Any, number: int, folder: Path) -> ImageFile:
    """`given` is a path relative to `folder`, a data: URI, bytes, an object with one of these, or a Pillow image."""
    name = f"image {number}"
    if isinstance(given, Image.Image):
        _upright_rgb(given.copy()).save(encoded := io.BytesIO(), "BMP")
        return ImageFile(name, encoded.getvalue())
    if isinstance(given, dict):
        if given.get("bytes") and given.get("path"):
            name += f" ({given['path']!s:.200})"
        if isinstance(given.get("bytes"), str):
            raise DatumError(f"{name}: expected binary 'bytes', as Parquet has them; in a text file, use a data: URI")
        given = given.get("bytes") or given.get("path") or given.get("url") or given
    if isinstance(given, bytes):
        return ImageFile(name, given)
    if not isinstance(given, str) or not (given := given.strip()):
        raise DatumError(f"{name}: expected a path, a data: URI or an object with 'bytes' or 'path', got {given!r:.80}")
    if given[:5].lower() == "data:":
        return ImageFile(name, from_data_uri(given, name))
    if given[:7].lower() == "file://":
        given = urllib.parse.unquote(given[7:])
    elif re.match(r"\w+://", given):
        raise DatumError(f"{name} ({given:.200}): URLs are never fetched; download the image and give its path")
    path = folder / os.path.expanduser(given)
    return ImageFile(f"{name} ({path!s:.400})", path)


def from_data_uri(uri: str, name: str) -> bytes:
    header, _, content = uri.partition(",")
    with contextlib.suppress(ValueError):
        if header.lower().endswith(";base64"):
            return base64.b64decode(content)
    raise DatumError(f"{name}: expected a data: URI in base64, got {uri!r:.80}")


def _upright_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, and leave them white.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise DatumError("its values have no fixed range; save it with 8 or 16 bits a channel")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
