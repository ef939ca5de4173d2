"""The columns that hold a prompt or a reply, as messages."""

from typing import Any

from jengine.data import spellings
from jengine.data.fields import Fields, parse_json_text
from jengine.data.messages import Message, as_chat, check_messages, decode_messages
from jengine.data.readers.rows import Row
from jengine.errors import DatumError

PROMPT_COLUMNS = (*spellings.PROMPTS, *spellings.SPARE_PROMPTS, *spellings.INPUTS)


def only(row: Fields, names: tuple[str, ...]) -> str | None:
    """The one of `names` that has a value. If several have, the first of `names` must be among them."""
    found, usual = list(filter(row.find, names)), names[0]
    if len(found) > 1 and usual not in found:
        raise DatumError(f"either {found[0]!r} or {found[1]!r} could be the {usual}; say which as data.columns.{usual}")
    return found[0] if found else None


def take_prompt(row: Fields) -> str | list[Message] | None:
    """Messages, or a string. Alpaca's `input` is added to a string after a blank line."""
    key = only(row, spellings.PROMPTS) or _spare_prompt(row)
    if key and isinstance(value := decode_messages(row.peek(key), lambda roles: roles[-1] != "assistant"), list | dict):
        row.take(key)
        return as_messages(value, key)
    if not key and isinstance(row.peek("input"), list):
        return as_messages(row.take("input"), "input")
    parts = [take_string(row, name) for name in (key, *spellings.INPUTS) if name and row.find(name)]
    return "\n\n".join(filter(None, parts)) if parts else None


def _spare_prompt(row: Fields) -> str | None:
    """Beside `text` alone, or with a number in it, such a column is a note about the row."""
    if row.find("text") and not row.find(*spellings.INPUTS):
        return None
    return next((name for name in spellings.SPARE_PROMPTS if isinstance(row.peek(name), str | list)), None)


def take_turns_before(row: Fields, prompt: str | list[Message]) -> list[Message]:
    """The turns up to a reply. The replies in `history` are trained, and those in a prompt's messages are not."""
    if not isinstance(prompt, str):
        return untrained(prompt)
    turns = parse_json_text(row.take("history"), "history") or []
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise DatumError(f"history: expected a list of [prompt, reply] pairs, got {turns!r:.80}")
    history = [
        {"role": role, "content": x} for turn in turns for role, x in zip(("user", "assistant"), turn, strict=True)
    ]
    return [*(check_messages(history, "history") if history else ()), {"role": "user", "content": prompt}]


def take_chat(row: Fields, messages: list[Message]) -> Row:
    """The example of these messages, with the row's system prompt and tools."""
    system = row.find(*spellings.SYSTEMS)
    if system and row.peek(system) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": take_string(row, system)}, *messages]
    elif system and row.peek(system) == messages[0]["content"]:
        row.take(system)
    return as_chat(messages, row.take(*spellings.TOOLS))


def take_string(row: Fields, key: str) -> str:
    """Integers count as text, because answers often are integers. Floats do not: their spelling has been lost."""
    if isinstance(value := row.take(key), str) or (type(value) is int and key != "text"):
        return str(value)
    raise DatumError(f"{key}: expected a string, got {value!r:.80}")


def as_messages(value: Any, key: str) -> list[Message]:
    return check_messages([value] if isinstance(value, dict) else value, key)


def untrained(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]
