"""A row of `prompt`, `chosen` and `rejected` as two chats."""

from jengine.data.messages import CHAT_COLUMNS, as_chat, check_messages
from jengine.data.readers.rows import Row
from jengine.errors import DatumError

SIDES = ("chosen", "rejected")
_OTHER_FORMS = (*CHAT_COLUMNS, "text", "completion", "output", "response", "answer")


def is_pair(row: Row) -> bool:
    """In a row that also has another format's columns, `rejected` may be just a label."""
    if any(row.get(key) is not None for key in _OTHER_FORMS):
        return all(isinstance(row.get(side), str | list | dict) for side in SIDES)
    return any(row.get(side) is not None for side in SIDES)


def as_chats(row: Row) -> list[Row]:
    """Only the replies are weighted. The prompt and the turns that both sides share are not."""
    sides = [_messages(row, side, "assistant") for side in SIDES]
    if not any(message["role"] == "user" for side in sides for message in side):  # Otherwise they hold the prompt.
        given = next((key for key in ("prompt", *CHAT_COLUMNS) if row.get(key) is not None), "prompt")
        prompt = _messages(row, given, "user")
        sides = [prompt + side for side in sides]
    shared = 0
    while shared < min(map(len, sides)) - 1 and sides[0][shared] == sides[1][shared]:
        shared += 1
    if not shared or any(side[shared]["role"] != "assistant" for side in sides):
        raise DatumError("expected 'chosen' and 'rejected' to be replies, or chats that begin with the same prompt")
    history = [{**message, "weight": 0} for message in sides[0][:shared]]
    if row.get("system") and history[0]["role"] != "system":
        history = _messages(row, "system", "system") + history
    return [as_chat(history + side[shared:], row.get("tools")) for side in sides]


def _messages(row: Row, key: str, role: str) -> list[Row]:
    value = row.get(key)
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list | dict) or not value:
        raise DatumError(f"{key}: expected a string or a list of messages, got {value!r:.80}")
    return check_messages([value] if isinstance(value, dict) else value, key)
