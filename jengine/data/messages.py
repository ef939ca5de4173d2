"""Check the messages of a chat, and bring them into the form that templates expect."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from jengine.data import spellings
from jengine.data.content import Content, is_content, read_content
from jengine.data.fields import Fields, as_weight, parse_json_text, plain_name
from jengine.data.tools import check_calls, check_tools, drop_filled_nulls
from jengine.errors import DatumError, suggest

# A checked message has a `role`, and a string as `content`. Keys that jengine does not know go to the template.
Message = dict[str, Any]
IMAGE_PARTS = "image parts"  # Lists a checked message's image parts, if it had any.
UNREAD = "unread keys"  # Names the keys of its parts that nothing reads, if there are any.
OWN_KEYS = frozenset({"role", "content", "weight", "tool_calls", *spellings.REASONING, IMAGE_PARTS, UNREAD})
_ROLE_OF = {name: role for role, others in spellings.ROLES.items() for name in (role, *others)}
_LIST_OF_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def check_messages(given: Any, key: str = "messages") -> list[Message]:
    if not isinstance(given := parse_json_text(given, key), list) or not given:
        raise DatumError(f"{key}: expected a list of at least one message, got {given!r:.80}")
    messages: list[Message] = []
    for index, item in enumerate(given):
        where = f"{key}[{index}]"
        if not isinstance(item, dict):
            raise DatumError(f"{where}: expected an object with 'role' and 'content', got {item!r:.80}")
        for turn in _turns(Fields({plain_name(name): value for name, value in item.items()})):
            message = _check(turn, where)
            if messages and plain_name(turn.peek(*spellings.ROLE)) == "tool_call" and _can_join(messages[-1], message):
                messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
            else:
                messages.append(message)
    return messages


def as_chat(messages: list[Message], tools: Any) -> dict[str, Any]:
    """Checked messages, with their tools."""
    tools = check_tools(tools)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        drop_filled_nulls(call, tools or [])
    return {"messages": messages, "tools": tools}


def decode_messages(value: Any) -> Any:
    """Text that is a list of messages, in JSON or in Python's syntax as pandas writes it, becomes that list."""
    if isinstance(value, str) and _LIST_OF_MESSAGES.match(value):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                messages = parse(value)
                if all(isinstance(message, dict) and message.keys() & spellings.ROLE for message in messages):
                    return messages
    return value


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))


def _turns(item: Fields) -> Iterator[Fields]:
    """The message itself, or the turns of an object that holds a whole exchange."""
    names = next((pair for pair in spellings.EXCHANGES if all(map(item.find, pair))), None)
    if names is None or item.find(*spellings.ROLE):
        yield item
        return
    if system := item.take("system"):
        yield Fields({"role": "system", "content": system})
    question, reply = map(item.take, names)
    yield Fields({"role": "user", "content": question})
    yield Fields(item.unread() | {"role": "assistant", "content": reply})


def _can_join(before: Message, call: Message) -> bool:
    """ms-swift writes a reply's text and each of its calls as a message apart."""
    same_weight = before.get("weight", 1) == call.get("weight", 1)
    return before["role"] == "assistant" and same_weight and "tool_calls" in call and "reasoning" not in call


def _check(given: Fields, where: str) -> Message:
    if not isinstance(name := given.take(*spellings.ROLE), str):
        raise DatumError(f"{where}: expected an object with 'role' and 'content', got {given.values!r:.80}")
    if (name := plain_name(name)) not in _ROLE_OF:
        raise DatumError(f"{where}.role: {name!r:.80} is not a role; {suggest(name[:80], spellings.ROLES)}")
    if given.take("images"):
        raise DatumError(f"{where}.images: give images as parts of the content, or in the row's 'images' with markers")
    content = _content(given, name, where)
    message: Message = {"role": _ROLE_OF[name], "content": content.text}
    if (weight := _weight(given, where)) is not None:
        message["weight"] = weight
    if content.reasoning:
        message |= dict.fromkeys(spellings.REASONING, content.reasoning)
    optional = {"tool_calls": content.calls, IMAGE_PARTS: content.images, UNREAD: sorted(content.unread)}
    return message | {key: value for key, value in optional.items() if value} | given.unread()


def _content(given: Fields, role_name: str, where: str) -> Content:
    """The message's text, reasoning, calls and images, from wherever each is written."""
    value = given.take(*spellings.CONTENT)
    calls = next(filter(None, [given.take(key) for key in spellings.CALLS]), None)
    reasoning = next(filter(None, [given.take(key) for key in spellings.REASONING]), None)
    if role_name in spellings.CALL_ROLES and value is not None:
        calls, value = value, None
        if isinstance(calls, str) and (thought := _THOUGHT.match(calls)):
            reasoning, calls = thought[1].strip("\n"), calls[thought.end() :]
    if _ROLE_OF[role_name] == "tool" and value is not None and not is_content(value):
        value = json.dumps(value, ensure_ascii=False, default=str)
    content = read_content("" if value is None and (calls or reasoning) else value, f"{where}.content")
    if calls:
        content.calls += check_calls(calls, f"{where}.tool_calls")
    if reasoning:
        content.reasoning = read_content(reasoning, f"{where}.reasoning_content").text
    return content


def _weight(given: Fields, where: str) -> float | None:
    """The product of what the message's keys say about training it. None if they say nothing."""
    for name in filter(given.take, spellings.SPAN_WEIGHTS):
        raise DatumError(f"{where}.{name}: weights for stretches of a turn are not supported; give it a 'weight'")
    product = None
    for name in filter(given.find, (*spellings.WEIGHTS, *spellings.MASKS)):
        value = given.take(name)
        if (weight := as_weight(value)) is None:
            raise DatumError(f"{where}.{name}: expected true, false or a number of 0 or more, got {value!r:.80}")
        factor = float(not weight) if name in spellings.MASKS else weight
        product = factor if product is None else product * factor
    return product
