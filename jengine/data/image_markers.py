"""Match the images of a row with their places in its chat."""

import ast
import contextlib
from typing import Any

from jengine.data.messages import CHAT_COLUMNS, IMAGE, SLOTS, Message, decoded
from jengine.data.readers.records import Row
from jengine.errors import DatumError

IMAGE_COLUMNS = ("images", "image")
_OTHER_MEDIA = ("video", "videos", "audio", "audios")
_TEXT_ONLY = "this model takes no images, only strings and text parts"


def with_images(example: Row, row: Row, *, vision: bool) -> Row:
    """The example, and under `images` what stands for each marker of its messages, in order."""
    messages = example.get("messages", [])
    for key in _OTHER_MEDIA:
        if row.get(key) and (vision or any(f"<{key.removesuffix('s')}>" in x["content"] for x in messages)):
            raise DatumError(f"{key}: video and audio are not supported")
    if not vision:
        if messages and (any(SLOTS in message for message in messages) or _listed(row)):
            raise DatumError(_TEXT_ONLY)
        return example
    listed = _listed(row)
    if not messages:
        if listed:
            raise DatumError("images need a chat, or a prompt and its completion, and not 'text' or 'input_ids'")
        return example
    slots = [slot for message in messages for slot in message.get(SLOTS, [None] * message["content"].count(IMAGE))]
    if listed and not slots and not any(row.get(key) for key in CHAT_COLUMNS):
        messages, slots = _opened_by_images(messages, len(listed)), [None] * len(listed)
    if not listed and not slots:
        return example
    return {"messages": messages, "tools": example["tools"], "images": _filled(slots, listed)}


def _listed(row: Row) -> list[Any]:
    given = [(key, row[key]) for key in IMAGE_COLUMNS if row.get(key)]
    if len(given) > 1:
        raise DatumError("either 'images' or 'image' could hold the images; say which as data.columns.images")
    key, value = given[0] if given else ("images", [])
    if isinstance(value, str) and value.startswith("['"):  # A list, as pandas writes it into CSV.
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(value)
    if isinstance(value, str) and value.rstrip().endswith(("]", "}")):  # A file's name may begin with a bracket.
        value = decoded(value, key)
    return value if isinstance(value, list) else [value]


def _opened_by_images(messages: list[Message], count: int) -> list[Message]:
    """A question beside an image column seldom has a marker."""
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    return [x | {"content": IMAGE * count + x["content"]} if x is first else x for x in messages]


def _filled(slots: list[Any], listed: list[Any]) -> list[Any]:
    """A slot is an image, or None for the next one of the list, or a part's `index` into that list."""
    empty = [slot for slot in slots if slot is None or isinstance(slot, int)]
    if len(empty) != len(listed):
        names = [x.get("path") if isinstance(x, dict) else x for x in listed]
        shown = f" ({names!r:.200})" if names and all(isinstance(name, str) for name in names) else ""
        raise DatumError(
            f"{len(empty)} {IMAGE} marker(s) or empty image part(s) in the text, but {len(listed)} image(s) under "
            f"'images'{shown}; give one for each"
        )
    order = [at if slot is None else slot for at, slot in enumerate(empty)]
    if sorted(order) != list(range(len(listed))):
        raise DatumError(f"expected the image parts to index each of the {len(listed)} image(s) once, got {order}")
    taken = (listed[at] for at in order)
    return [next(taken) if slot is None or isinstance(slot, int) else slot for slot in slots]
