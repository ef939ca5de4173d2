"""Check the messages of a chat, and bring them into the form that templates expect."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from jengine.data import spellings
from jengine.data.content import Content, is_content, read_content
from jengine.data.fields import Fields, as_weight, parse_json_text, plain_cells, plain_name
from jengine.data.tools import check_calls, check_tools, drop_filled_nulls
from jengine.errors import DatumError, suggest

# A checked message has a `role`, and a string as `content`. Keys that jengine does not know go to the template.
Message = dict[str, Any]
# These two are in capitals, as no key from a file is.
IMAGE_PARTS = "IMAGE PARTS"  # Lists a checked message's image parts, if it had any.
UNREAD = "UNREAD"  # Names what it held that reaches neither jengine nor the template, if anything.
OWN_KEYS = frozenset({"role", "content", "weight", "tool_calls", *spellings.REASONING, IMAGE_PARTS, UNREAD})
_ROLE_OF = {name: role for role, others in spellings.ROLES.items() for name in (role, *others)}
LIST_OF_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def check_messages(given: Any, key: str = "messages") -> list[Message]:
    if not isinstance(given := parse_json_text(given, key), list) or not given:
        raise DatumError(f"{key}: expected a list of at least one message, got {given!r:.80}")
    messages: list[Message] = []
    for index, item in enumerate(given):
        where = f"{key}[{index}]"
        if not isinstance(item, dict):
            raise DatumError(f"{where}: expected an object with 'role' and 'content', got {item!r:.80}")
        for turn in _turns(Fields(plain_cells(item))):
            message = _check(turn, where)
            if messages and plain_name(turn.peek(*spellings.ROLE)) == "tool_call" and _can_join(messages[-1], message):
                calls = messages[-1].get("tool_calls", []) + message["tool_calls"]
                messages[-1] = message | messages[-1] | {"tool_calls": calls}
            else:
                messages.append(message)
    return messages


def as_chat(messages: list[Message], tools: Any) -> dict[str, Any]:
    """Checked messages, with their tools."""
    tools = check_tools(tools)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        drop_filled_nulls(call, tools or [])
    return {"messages": messages, "tools": tools}


def decode_messages(value: Any, fits: Callable[[list[str]], bool]) -> Any:
    """JSON text of a list of messages becomes that list, if their roles `fit`. Otherwise the text is about a chat."""
    if isinstance(value, str) and LIST_OF_MESSAGES.match(value):
        with contextlib.suppress(DatumError):
            if fits([message["role"] for message in check_messages(value)]):
                return json.loads(value)
    return value


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))


def _turns(item: Fields) -> Iterator[Fields]:
    """The message itself, or the turns of an object that holds a whole exchange or, as Anthropic's, tools' results."""
    parts = item.peek("content")
    if isinstance(parts, list) and (
        results := [x for x in parts if isinstance(x, dict) and x.get("type") == "tool_result"]
    ):
        for result in results:
            yield Fields(
                {"role": "tool", "content": result.get("content", ""), "tool_call_id": result.get("tool_use_id")}
            )
        if rest := [part for part in parts if part not in results]:
            yield Fields({**item.values, "content": rest})
        return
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
    calls, other_calls = _first_of(given, spellings.CALLS)
    reasoning, other_reasoning = _first_of(given, spellings.REASONING)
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
    content.unread |= {f"a message's {key}" for key in (*other_calls, *other_reasoning)}
    return content


def _first_of(given: Fields, names: tuple[str, ...]) -> tuple[Any, list[str]]:
    """The first value under these names that is not empty, and the names of those that differ from it."""
    values = {name: value for name in names if (value := given.take(name))}
    first = next(iter(values.values()), None)
    return first, [name for name, value in values.items() if value != first]


def _weight(given: Fields, where: str) -> float | None:
    """The product of what the message's keys say about training it. None if they say nothing."""
    for name in filter(given.take, spellings.SPAN_WEIGHTS):
        raise DatumError(f"{where}.{name}: weights for stretches of a turn are not supported; give it a 'weight'")
    product = float(given.take("label")) if isinstance(given.peek("label"), bool) else None
    for name in filter(given.find, (*spellings.WEIGHTS, *spellings.MASKS)):
        value = given.take(name)
        if (weight := as_weight(value)) is None:
            raise DatumError(f"{where}.{name}: expected true, false or a number of 0 or more, got {value!r:.80}")
        factor = float(not weight) if name in spellings.MASKS else weight
        product = factor if product is None else product * factor
    return product
