"""A message's content, which may be a list of parts, as one string."""

import dataclasses
from typing import Any

from jengine.data import spellings
from jengine.data.fields import Fields, as_weight
from jengine.data.tools import Call, check_calls
from jengine.errors import DatumError

IMAGE = "\ud800image"  # Marks an image in a checked message. No valid text holds half of a surrogate pair.


@dataclasses.dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = dataclasses.field(default_factory=list)
    images: list[Any] = dataclasses.field(default_factory=list)  # Each part's image, or its `index`, or None.
    unread: set[str] = dataclasses.field(default_factory=set)


def read_content(given: Any, where: str) -> Content:
    if isinstance(given, str):
        return Content(given)
    if not isinstance(given, list):
        raise _not_content(given, where)
    content, texts, thoughts = Content(), list[str](), list[str]()
    for item in given:
        part = Fields(item if isinstance(item, dict) else {"text": item})
        kind = _kind(part)
        _refuse_own_weight(part, where)
        if "video" in kind or "audio" in kind:
            raise DatumError(f"{where}: video and audio are not supported, got a part of type {kind!r:.80}")
        if kind in spellings.CALL_PARTS:
            content.calls += check_calls(part.take("value", "tool_call", "text") or item, where)
            continue
        if "image" in kind:
            texts.append(IMAGE)
            content.images.append(part.take(*filter(part.peek, spellings.PART_IMAGE), "index"))
        elif kind not in (*spellings.TEXT_PARTS, *spellings.REASONING_PARTS):
            raise DatumError(f"{where}: expected text parts and image parts, got a part of type {kind!r:.80}")
        elif isinstance(text := part.take(*spellings.PART_TEXT), str):
            (thoughts if kind in spellings.REASONING_PARTS else texts).append(text)
        else:
            raise _not_content(given, where)
        content.unread |= {f"a part's {key}" for key in part.unread().keys() - {"type"}}
    return dataclasses.replace(content, text="".join(texts), reasoning="".join(thoughts))


def is_content(value: Any) -> bool:
    """Whether a tool's result is a string or a list of parts. Records that have a `text` or a `type` are not parts."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict):
            return False
        part = Fields(item)
        if _kind(part) in spellings.TEXT_PARTS:
            has_text = isinstance(part.take("text", "value") if part.find("type") else part.take("text"), str)
            return has_text and part.unread().keys() <= {"type", "annotations", "cache_control"}
        return bool(part.find("type")) and any(medium in _kind(part) for medium in ("image", "video", "audio"))

    return isinstance(value, str) or (isinstance(value, list) and bool(value) and all(map(is_part, value)))


def _kind(part: Fields) -> str:
    """A part's `type`. Without one, the media key that it has."""
    return str(part.peek("type") or part.find("image", "image_url", "video", "audio") or "").lower()


def _refuse_own_weight(part: Fields, where: str) -> None:
    for names, usual in ((spellings.WEIGHTS, 1), (spellings.MASKS, 0)):
        for name in filter(part.find, names):
            if as_weight(part.take(name)) != usual:
                raise DatumError(f"{where}: a part's own {name!r} is not supported; give the message a 'weight'")


def _not_content(given: Any, where: str) -> DatumError:
    return DatumError(f"{where}: expected a string or a list of text parts and image parts, got {given!r:.80}")
