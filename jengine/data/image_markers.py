"""Match the images of a row with the markers in its chat."""

import ast
import contextlib
from typing import Any

from jengine.data.messages import CHAT_COLUMNS, IMAGE, IMAGE_PARTS, Message, parse_json_text
from jengine.data.readers.rows import Row
from jengine.errors import DatumError

IMAGE_COLUMNS = ("images", "image")
_OTHER_MEDIA = ("video", "videos", "audio", "audios")


def with_images(example: Row, row: Row, *, vision: bool) -> Row:
    """Add `images` to the example: one for each marker in its messages, in order."""
    messages = example.get("messages", [])
    for key in _OTHER_MEDIA:
        if row.get(key) and (vision or any(f"<{key.removesuffix('s')}>" in x["content"] for x in messages)):
            raise DatumError(f"{key}: video and audio are not supported")
    if not vision:
        if messages and (any(IMAGE_PARTS in message for message in messages) or _listed(row)):
            raise DatumError("this model takes no images, only strings and text parts")
        return example
    listed = _listed(row)
    if not messages:
        if listed:
            raise DatumError("images need a chat, or a prompt and its completion, and not 'text' or 'input_ids'")
        return example
    parts = [part for x in messages for part in x.get(IMAGE_PARTS, [None] * x["content"].count(IMAGE))]
    if listed and not parts and not any(row.get(key) for key in CHAT_COLUMNS):
        messages = _with_leading_markers(messages, len(listed))
        parts = [None] * len(listed)
    if not listed and not parts:
        return example
    return {"messages": messages, "tools": example["tools"], "images": _resolve(parts, listed)}


def _listed(row: Row) -> list[Any]:
    given = [(key, row[key]) for key in IMAGE_COLUMNS if row.get(key)]
    if len(given) > 1:
        raise DatumError("either 'images' or 'image' could hold the images; say which as data.columns.images")
    key, value = given[0] if given else ("images", [])
    if isinstance(value, str) and value.startswith("['"):  # A list, as pandas writes it into CSV.
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(value)
    if isinstance(value, str) and value.rstrip().endswith(("]", "}")):  # A file's name may begin with a bracket.
        value = parse_json_text(value, key)
    return value if isinstance(value, list) else [value]


def _with_leading_markers(messages: list[Message], count: int) -> list[Message]:
    """Put markers at the start of the first user turn. A question beside an image column seldom has its own."""
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    return [x | {"content": IMAGE * count + x["content"]} if x is first else x for x in messages]


def _resolve(parts: list[Any], listed: list[Any]) -> list[Any]:
    """Each part is an image, an index into `listed`, or None for the next one of `listed`."""
    empty = [part for part in parts if isinstance(part, int | None)]
    if len(empty) != len(listed):
        names = [x.get("path") if isinstance(x, dict) else x for x in listed]
        shown = f" ({names!r:.200})" if names and all(isinstance(name, str) for name in names) else ""
        raise DatumError(
            f"{len(empty)} {IMAGE} marker(s) or empty image part(s) in the text, but {len(listed)} image(s) under "
            f"'images'{shown}; give one for each"
        )
    order = [index if part is None else part for index, part in enumerate(empty)]
    if sorted(order) != list(range(len(listed))):
        raise DatumError(f"expected the image parts to index each of the {len(listed)} image(s) once, got {order}")
    images = (listed[index] for index in order)
    return [next(images) if isinstance(part, int | None) else part for part in parts]
