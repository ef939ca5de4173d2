"""Recognise a row's form, and convert it to messages, text or token ids. This needs no tokenizer."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from jengine.data import spellings
from jengine.data.fields import Fields, as_flag, as_weight, parse_json_text, plain_cells, plain_name
from jengine.data.image_markers import with_images
from jengine.data.messages import check_messages, decode_messages
from jengine.data.pairs import SIDES, as_pair, is_pair
from jengine.data.prompts import as_messages, only, take_chat, take_prompt, take_string, take_turns_before
from jengine.data.readers.rows import Row
from jengine.data.spellings import CHATS, CHOSEN, IMAGES, INPUTS, PROMPTS, REJECTED, REPLIES
from jengine.data.token_rows import TOKEN_COLUMNS, as_tokens
from jengine.errors import DatumError

# The columns that decide a row's form. If data.columns maps one form's, those of the other forms are ignored.
_FORMS = (CHATS, REPLIES, (*CHOSEN, *REJECTED), ("input_ids",), ("text",))
_SYNONYMS = (CHATS, PROMPTS, REPLIES, INPUTS, IMAGES)
COLUMNS = (
    *itertools.chain(*_SYNONYMS),
    *SIDES,
    *TOKEN_COLUMNS,
    *("text", "system", "tools", "history", "reasoning_content", "template_args", "weight", "label"),
)


class ParsedRow(NamedTuple):
    """An example has `messages`, `plain` (a prompt and a completion without a template), `text` or `tokens`."""

    examples: list[Row]  # One, or a chosen and a rejected one.
    read: set[str]
    passed_over: set[str]


def parse_row(given: Row, columns: Mapping[str, str], *, vision: bool = False, labelled: bool = False) -> ParsedRow:
    cells = checked_cells(given)
    if isinstance(request := cells.get("input"), dict) and "messages" in request:  # OpenAI's preference rows.
        cells = cells | request | {"input": None}
    mapped = {name: plain_name(column) for name, column in columns.items() if plain_name(column) in cells}
    row = Fields(renamed(cells, mapped))
    examples = [with_images(example, row, vision=vision) for example in _examples(row, given, columns)]
    settings = _take_weight(row, examples, labelled) | take_template_args(row, examples)
    read = {mapped.get(name, name) for name in row.read}
    filled = {name for name, value in cells.items() if value is not None and not _is_empty(value)}
    return ParsedRow([example | settings for example in examples], read & filled, filled - read)


def checked_cells(given: Row) -> Row:
    if len(cells := plain_cells(given)) < len(given):
        raise DatumError(f"some of the names {list(given)!r:.200} differ only in case or spaces")
    return cells


def _examples(row: Fields, given: Row, columns: Mapping[str, str]) -> list[Row]:
    if is_pair(row):
        return as_pair(row)
    if row.find("input_ids"):
        return [as_tokens(row)]
    if key := only(row, CHATS):
        return [take_chat(row, check_messages(row.take(key), key))]
    # Test for the column and not its value, so that an empty reply is an error and does not fall through to `text`.
    has_reply = row.values.keys() & REPLIES
    if has_reply and (prompt := take_prompt(row)) is not None:
        return [_exchange(row, prompt)]
    if "text" in row.values:
        return [{"text": take_string(row, "text")}]
    if has_reply and (empty := [key for key in PROMPTS if key in row.values]):
        raise DatumError(f"{empty[0]}: expected a string or a list of messages, got None")
    names = set(map(plain_name, given))
    absent = "".join(f"; there is no column {x!r}" for x in columns.values() if plain_name(x) not in names)
    raise DatumError(
        "expected a value under 'messages', 'conversations', 'prompt' and 'completion', 'instruction' and 'output', "
        f"'chosen' and 'rejected', 'input_ids' or 'text', got {given!r:.200}; data.columns maps other names{absent}"
    )


def renamed(cells: Row, mapped: Mapping[str, str]) -> Row:
    """The row under jengine's column names."""
    hidden = set(mapped.values())
    hidden.update(*(synonyms for synonyms in _SYNONYMS if mapped.keys() & synonyms))
    if any(mapped.keys() & names for names in _FORMS):
        hidden.update(*(names for names in _FORMS if not mapped.keys() & names))
    return {k: v for k, v in cells.items() if k not in hidden} | {
        name: cells[column] for name, column in mapped.items()
    }


def _exchange(row: Fields, prompt: Any) -> Row:
    key = only(row, REPLIES) or next(name for name in REPLIES if name in row.values)
    if isinstance(reply := decode_messages(row.take(key), lambda roles: roles[0] == "assistant"), list | dict):
        replies = as_messages(reply, key)
    else:
        reply = take_string(row, key)
        replies = as_messages({"role": "assistant", "content": reply, "reasoning": row.take("reasoning_content")}, key)
    chat = take_chat(row, take_turns_before(row, prompt) + replies)
    if isinstance(prompt, str) and isinstance(reply, str) and len(chat["messages"]) == 2:
        # For a model without a template. A reply follows `prompt` directly, and other columns after a line break.
        chat["plain"] = (prompt if row.peek("prompt") else f"{prompt}\n", reply)
    return chat


def _take_weight(row: Fields, examples: list[Row], labelled: bool) -> Row:
    """A factor on the row's targets, and the column that labels its reply as bad. A pair has neither."""
    settings: Row = {}
    if len(examples) == 2:
        return settings
    # KTO sums a row's targets inside its sigmoid, where a factor would scale beta and not the loss.
    if not labelled and (key := row.find(*spellings.ROW_WEIGHTS)):
        if (weight := as_weight(value := row.peek(key))) is not None:
            row.take(key)
            settings |= {"weight": weight, "weight column": key}
        elif key != "weight" or isinstance(value, int | float):  # Words under that name mean something else.
            raise DatumError(f"{key}: expected a number of 0 or more, got {value!r:.80}")
    flags = {key: as_weight(row.peek(key)) for key in spellings.ROW_FLAGS}
    # A number as `label`, or any beside a text, is more likely a class than a verdict on a reply.
    if "messages" in examples[0] and isinstance(label := as_flag(row.peek("label")), bool):
        flags["label"] = label
    for key, flag in flags.items():
        if flag in (0, 1):
            row.take(key)
            settings |= {} if flag else {"labelled false": key}
    return settings


def take_template_args(row: Fields, examples: list[Row]) -> Row:
    if "messages" not in examples[0]:
        return {}
    given = {key: row.take(key) for key in filter(row.find, spellings.TEMPLATE_COLUMNS)}
    if key := row.find(*spellings.TEMPLATE_ARGS):
        if not isinstance(several := parse_json_text(row.take(key), key) or {}, dict):
            raise DatumError(f"{key}: expected an object of arguments for the chat template, got {several!r:.80}")
        given |= several
    arguments = {name: _template_value(name, value) for name, value in given.items() if value is not None}
    return {"template_args": arguments} if arguments else {}


def _template_value(name: str, value: Any) -> Any:
    """Templates test a switch with `is false`, which neither 0 nor the text of a table's cell passes."""
    if name == "enable_thinking" and (number := as_weight(value)) is not None:
        return bool(number)
    if name == "documents":
        with contextlib.suppress(DatumError):
            return parse_json_text(value, name)
    return as_flag(value)


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list | dict) and not value
