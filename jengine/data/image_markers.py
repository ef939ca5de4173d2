"""Match the images of a row with the markers in its chat."""

import ast
import contextlib
import re
from typing import Any

from jengine.data import spellings
from jengine.data.content import IMAGE
from jengine.data.fields import Fields, parse_json_text
from jengine.data.messages import IMAGE_PARTS, Message
from jengine.data.readers.rows import Row
from jengine.errors import DatumError

MARKER = "<image>"
_OTHER_MEDIA = ("video", "videos", "audio", "audios")


def with_images(example: Row, row: Fields, *, vision: bool) -> Row:
    """Add `images` to the example: one for each image part and marker in its messages, in order."""
    messages = example.get("messages", [])
    for key in _OTHER_MEDIA:
        if row.peek(key) and (vision or any(f"<{key.removesuffix('s')}>" in x["content"] for x in messages)):
            raise DatumError(f"{key}: video and audio are not supported")
    if not vision:
        if messages and (any(IMAGE_PARTS in message for message in messages) or _take_listed(row)):
            raise DatumError("this model takes no images, only strings and text parts")
        return example
    listed = _take_listed(row)
    if not messages:
        if listed:
            raise DatumError("images need a chat, or a prompt and its completion, and not 'text' or 'input_ids'")
        return example
    messages = _with_markers_read(messages, len(listed))
    if listed and not _parts(messages) and not any(map(row.peek, spellings.CHATS)):
        messages = _with_leading_images(messages, len(listed))
    if not listed and not _parts(messages):
        return example
    return {"messages": messages, "tools": example["tools"], "images": _resolve(_parts(messages), listed)}


def _parts(messages: list[Message]) -> list[Any]:
    return [part for message in messages for part in message.get(IMAGE_PARTS, ())]


def _with_markers_read(messages: list[Message], listed: int) -> list[Message]:
    """Make image parts of the markers that stand for listed images. The others are text, as in a chat about SVG."""
    unplaced = listed - sum(isinstance(part, int | None) for part in _parts(messages))
    questions = [x["content"].strip() for x in messages if x["role"] != "assistant"]
    # A marker that opens or closes a question shows that the row has lost its image, and so leads to an error.
    lacks_image = not _parts(messages) and any(x.startswith(MARKER) or x.endswith(MARKER) for x in questions)
    if not unplaced and not lacks_image:
        return messages
    also_in_replies = unplaced > sum(text.count(MARKER) for text in questions)
    return [_marked(x) if also_in_replies or x["role"] != "assistant" else x for x in messages]


def _marked(message: Message) -> Message:
    own = iter(message.get(IMAGE_PARTS, ()))
    parts = [next(own, None) if x == IMAGE else None for x in re.findall(f"{IMAGE}|{MARKER}", message["content"])]
    return message | {"content": message["content"].replace(MARKER, IMAGE), IMAGE_PARTS: parts}


def _take_listed(row: Fields) -> list[Any]:
    given = [key for key in spellings.IMAGES if row.peek(key)]
    if len(given) > 1:
        raise DatumError("either 'images' or 'image' could hold the images; say which as data.columns.images")
    key, value = (given[0], row.take(given[0])) if given else ("images", [])
    if isinstance(value, str) and value.startswith("['"):  # A list, as pandas writes it into CSV.
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(value)
    if isinstance(value, str) and value.rstrip().endswith(("]", "}")):  # A file's name may begin with a bracket.
        value = parse_json_text(value, key)
    return value if isinstance(value, list) else [value]


def _with_leading_images(messages: list[Message], count: int) -> list[Message]:
    """Put the images at the start of the first user turn. A question beside an image column seldom has markers."""
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    with_parts = first | {"content": IMAGE * count + first["content"], IMAGE_PARTS: [None] * count}
    return [with_parts if message is first else message for message in messages]


def _resolve(parts: list[Any], listed: list[Any]) -> list[Any]:
    """Each part is an image, an index into `listed`, or None for the next one of `listed`."""
    empty = [part for part in parts if isinstance(part, int | None)]
    if len(empty) != len(listed):
        names = [x.get("path") if isinstance(x, dict) else x for x in listed]
        shown = f" ({names!r:.200})" if names and all(isinstance(name, str) for name in names) else ""
        raise DatumError(
            f"{len(empty)} {MARKER} marker(s) or empty image part(s) in the text, but {len(listed)} image(s) under "
            f"'images'{shown}; give one for each"
        )
    order = [index if part is None else part for index, part in enumerate(empty)]
    if sorted(order) != list(range(len(listed))):
        raise DatumError(f"expected the image parts to index each of the {len(listed)} image(s) once, got {order}")
    images = (listed[index] for index in order)
    return [next(images) if isinstance(part, int | None) else part for part in parts]
