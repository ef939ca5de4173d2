"""A preference pair as two examples."""

import re

from jengine.data import spellings
from jengine.data.fields import Fields
from jengine.data.messages import Message, check_messages, decode_messages
from jengine.data.prompts import PROMPT_COLUMNS, as_messages, take_chat, take_prompt, take_turns_before, untrained
from jengine.data.readers.rows import Row
from jengine.data.template import shared_length
from jengine.errors import DatumError

SIDES = ("chosen", "rejected")
_SUPERVISED = (*spellings.CHATS, *spellings.REPLIES)
Side = str | list[Message]


def is_pair(row: Fields) -> bool:
    """In a row that also has another form's columns, `rejected` may be just a label."""
    chosen, rejected = row.peek(*spellings.CHOSEN), row.peek(*spellings.REJECTED)
    if not row.find(*_SUPERVISED, "text"):
        return chosen is not None or rejected is not None
    if chosen is None and not row.find("rejected"):  # In ms-swift's form, the usual columns hold the chosen side.
        chosen, rejected = row.peek(*_SUPERVISED), rejected or None
    return all(isinstance(side, str | list | dict) for side in (chosen, rejected))


def as_pair(row: Fields) -> list[Row]:
    """Only the replies are weighted. The prompt and the turns that both sides share are not."""
    chosen_key = row.find(*spellings.CHOSEN, *_SUPERVISED) or "chosen"
    chosen, rejected = _take_side(row, chosen_key), _take_side(row, row.find(*spellings.REJECTED) or "rejected")
    replies = [[{"role": "assistant", "content": x}] if isinstance(x, str) else x for x in (chosen, rejected)]
    if chosen_key in spellings.CHATS and len(replies[1]) == 1:  # It takes the place of the chat's last reply.
        replies[1] = replies[0][:-1] + replies[1]
    prompt = _take_missing_prompt(row, replies)
    if prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        return _after_common_start(chosen, rejected)
    before = [] if prompt is None else take_turns_before(row, prompt)
    sides = [before + reply for reply in replies]
    shared = 0
    while shared < min(map(len, sides)) - 1 and sides[0][shared] == sides[1][shared]:
        shared += 1
    if not shared or any(side[shared]["role"] != "assistant" for side in sides):
        raise DatumError("expected 'chosen' and 'rejected' to be replies, or chats that begin with the same prompt")
    return [take_chat(row, untrained(side[:shared]) + side[shared:]) for side in sides]


def _take_side(row: Fields, key: str) -> Side:
    value = decode_messages(row.take(key), lambda roles: roles[-1] == "assistant")
    if isinstance(value, str):
        return value
    if not isinstance(value, list | dict) or not value:
        raise DatumError(f"{key}: expected a string or a list of messages, got {value!r:.80}")
    return as_messages(value, key)


def _take_missing_prompt(row: Fields, sides: list[list[Message]]) -> Side | None:
    """The row's prompt, or None if it has none or the sides hold it themselves."""
    already_read = set(row.read)
    prompt = take_prompt(row)
    if prompt is None and (key := row.find(*spellings.CHATS)) and key not in already_read:
        prompt = check_messages(row.take(key), key)
    if prompt is None or not any(message["role"] == "user" for side in sides for message in side):
        return prompt
    last = {"role": "user", "content": prompt} if isinstance(prompt, str) else prompt[-1]
    if any((x["role"], x["content"].strip()) == (last["role"], last["content"].strip()) for x in sides[0][:-1]):
        return None
    if (sides[0][0]["role"] == "assistant") == (last["role"] in ("user", "tool")):  # The sides go on from it.
        return prompt
    row.read -= {*PROMPT_COLUMNS, *spellings.CHATS} - already_read
    return None


def _after_common_start(chosen: str, rejected: str) -> list[Row]:
    """Two texts that begin with their prompt, as TRL takes them. They get no template."""
    common = chosen[: shared_length(chosen, rejected)]
    words = re.match(r"(.*\S)\s", common, re.DOTALL)
    prompt = words[1] if words else "" if common.isascii() else common  # Chinese has no spaces between its words.
    if not prompt:
        raise DatumError("prompt: expected a string or a list of messages, got None")
    return [{"plain": (prompt, text[len(prompt) :])} for text in (chosen, rejected)]
