"""Recognise a row's format, and convert it to messages, text or token ids. This needs no tokenizer."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from jengine.data.image_markers import IMAGE_COLUMNS, with_images
from jengine.data.messages import CHAT_COLUMNS, Message, as_chat, check_messages, parse_json_text
from jengine.data.pairs import SIDES, as_chats, is_pair
from jengine.data.readers.rows import Row
from jengine.data.token_rows import TOKEN_COLUMNS, as_tokens
from jengine.errors import DatumError

_PROMPTS = ("prompt", "instruction", "question")
_REPLIES = ("completion", "output", "response", "answer")
_INPUTS = ("input", "context")
_ALIASES = {"system_prompt": "system", "functions": "tools"}
# The columns that decide a row's format. If data.columns maps one format's, those of the other formats are ignored.
_FORMS = (CHAT_COLUMNS, _REPLIES, SIDES, ("input_ids",), ("text",))
_SYNONYMS = (CHAT_COLUMNS, _PROMPTS, _REPLIES, _INPUTS, IMAGE_COLUMNS)
COLUMNS = (*itertools.chain(*_SYNONYMS), *SIDES, *TOKEN_COLUMNS, "text", "system", "tools", "history")


def examples_of(given: Row, columns: Mapping[str, str], *, vision: bool = False) -> list[Row]:
    """One example, or a chosen and a rejected one. Each has `messages`, `text` or `tokens`, and may have `images`."""
    row = _renamed(given, columns)
    return [with_images(example, row, vision=vision) for example in _examples(row, given, columns)]


def _examples(row: Row, given: Row, columns: Mapping[str, str]) -> list[Row]:
    if is_pair(row):
        if isinstance(prompt := _prompt(row), str):
            prompt = [*_history(row), {"role": "user", "content": prompt}]
        return as_chats(row | {"prompt": prompt})
    if row.get("input_ids") is not None:
        return [as_tokens(row)]
    if key := _only(row, CHAT_COLUMNS, "messages"):
        return [_chat(row, check_messages(row[key], key))]
    # Test for the column and not its value, so that an empty reply is an error and does not fall through to `text`.
    if row.keys() & _REPLIES and (prompt := _prompt(row)) is not None:
        return [_exchange(row, prompt)]
    if "text" in row:
        return [{"text": _string(row, "text")}]
    if row.keys() & _REPLIES and (empty := [key for key in _PROMPTS if key in row]):
        raise DatumError(f"{empty[0]}: expected a string or a list of messages, got None")
    names = set(map(column_name, given))
    absent = "".join(f"; there is no column {x!r}" for x in columns.values() if column_name(x) not in names)
    raise DatumError(
        "expected a value under 'messages', 'conversations', 'prompt' and 'completion', 'instruction' and 'output', "
        f"'chosen' and 'rejected', 'input_ids' or 'text', got {given!r:.200}; data.columns maps other names{absent}"
    )


def column_name(key: str) -> str:
    return key.strip().lower()


def _renamed(given: Row, columns: Mapping[str, str]) -> Row:
    """The row under jengine's column names, with `data.columns` applied."""
    # pandas writes NaN for an empty cell.
    row = {column_name(k): None if isinstance(v, float) and math.isnan(v) else v for k, v in given.items()}
    if len(row) < len(given):
        raise DatumError(f"some of the names {list(given)!r:.200} differ only in case or spaces")
    if mapped := {name: column_name(column) for name, column in columns.items() if column_name(column) in row}:
        hidden = set(mapped.values())
        hidden.update(*(synonyms for synonyms in _SYNONYMS if mapped.keys() & synonyms))
        if any(mapped.keys() & names for names in _FORMS):
            hidden.update(*(names for names in _FORMS if not mapped.keys() & names))
        row = {k: v for k, v in row.items() if k not in hidden} | {name: row[column] for name, column in mapped.items()}
    for alias, name in _ALIASES.items():
        if alias in row and row.get(name) is None:
            row[name] = row[alias]
    return row


def _only(row: Row, names: tuple[str, ...], usual: str) -> str | None:
    """The one of `names` that has a value. If several have, `usual` must be among them."""
    found = [name for name in names if row.get(name) is not None]
    if len(found) > 1 and usual not in found:
        raise DatumError(f"either {found[0]!r} or {found[1]!r} could be the {usual}; say which as data.columns.{usual}")
    return found[0] if found else None


def _prompt(row: Row) -> Any:
    """A list of messages, or a string. Alpaca's `input` is added to a string after a blank line."""
    key = _only(row, _PROMPTS, "prompt")
    if key and isinstance(row[key], list | dict):
        return row[key]
    parts = [_string(row, name) for name in (key, *_INPUTS) if name and row.get(name) is not None]
    return "\n\n".join(filter(None, parts)) if parts else None


def _exchange(row: Row, prompt: Any) -> Row:
    key = _only(row, _REPLIES, "completion") or next(name for name in _REPLIES if name in row)
    if isinstance(reply := row[key], list | dict):
        replies = check_messages([reply] if isinstance(reply, dict) else reply, key)
    else:
        reply = _string(row, key)
        replies = [{"role": "assistant", "content": reply}]
    if isinstance(prompt, str):
        before = [*_history(row), {"role": "user", "content": prompt}]
    else:
        before = [x | {"weight": 0} for x in check_messages([prompt] if isinstance(prompt, dict) else prompt, "prompt")]
    chat = _chat(row, before + replies)
    if isinstance(prompt, str) and isinstance(reply, str) and len(chat["messages"]) == 2:
        # For a model without a template. A reply follows `prompt` directly, and other columns after a line break.
        chat["plain"] = (prompt if row.get("prompt") else f"{prompt}\n", reply)
    return chat


def _history(row: Row) -> list[Message]:
    turns = parse_json_text(row.get("history"), "history") or []
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise DatumError(f"history: expected a list of [prompt, reply] pairs, got {turns!r:.80}")
    messages = []
    for prompt, reply in turns:
        messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    return check_messages(messages, "history") if messages else []


def _chat(row: Row, messages: list[Message]) -> Row:
    if row.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _string(row, "system")}, *messages]
    return as_chat(messages, row.get("tools"))


def _string(row: Row, key: str) -> str:
    """Integers count as text, because answers often are integers. Floats do not: their spelling has been lost."""
    if isinstance(value := row[key], str) or (type(value) is int and key != "text"):
        return str(value)
    raise DatumError(f"{key}: expected a string, got {value!r:.80}")
