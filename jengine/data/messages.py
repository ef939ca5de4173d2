"""Check the messages of a chat, and bring them into the form that templates expect."""

import contextlib
import json
from typing import Any

from jengine.errors import DatumError, suggest

Message = dict[str, Any]
CHAT_COLUMNS = ("messages", "conversations", "conversation")
ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
}
# Templates differ in which of these keys they read, so a message gets all three.
_REASONING = ("reasoning_content", "reasoning", "thinking")
IMAGE = "<image>"  # A checked message's content is always a string, in which this marks each image.
IMAGE_PARTS = "image parts"  # The key under which a checked message lists its image parts, if it had any.
_IMAGE_KEYS = ("image", "image_url", "path", "url")


def check_messages(messages: Any, key: str = "messages") -> list[Message]:
    """Accepts OpenAI's format and ShareGPT's."""
    if not isinstance(messages := parse_json_text(messages, key), list) or not messages:
        raise DatumError(f"{key}: expected a list of at least one message, got {messages!r:.80}")
    return [_check(message, f"{key}[{index}]") for index, message in enumerate(messages)]


def as_chat(messages: list[Message], tools: Any) -> dict[str, Any]:
    """Add tools to checked messages. Drops null arguments that a tool does not declare, which tables fill in."""
    tools = _check_tools(tools)
    schemas = [tool.get("function", tool) for tool in tools or ()]
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        with contextlib.suppress(LookupError, TypeError, AttributeError, StopIteration):  # Tools have no fixed form.
            declared = next(schema for schema in schemas if schema["name"] == function["name"])
            known = declared["parameters"].get("properties", ())
            function["arguments"] = {k: v for k, v in function["arguments"].items() if v is not None or k in known}
    return {"messages": messages, "tools": tools}


def _check_tools(tools: Any) -> list[Any] | None:
    if not (tools := parse_json_text(tools, "tools")):
        return None
    if isinstance(tools, list):
        tools = [parse_json_text(tool, "tools") for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise DatumError(f"tools: expected a list of objects, got {tools!r:.80}")
    return _without_nulls(tools)


def parse_json_text(value: Any, where: str) -> Any:
    """Tables often hold a list or an object as JSON text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise DatumError(f"{where}: expected JSON, got {value!r:.80}: {error}") from None


def _check(given: Any, where: str) -> Message:
    # Tables fill the keys that only other rows have with null, and templates test whether a key is present.
    message = {k.strip().lower(): v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    for usual, other in (("role", "from"), ("content", "value")):
        if usual not in message and other in message:
            message[usual] = message.pop(other)
    if not isinstance(name := message.get("role"), str):
        raise DatumError(f"{where}: expected an object with 'role' and 'content', got {given!r:.80}")
    name = name.strip().lower()
    role = message["role"] = _ROLE_ALIASES.get(name, name)
    if role not in ROLES:
        raise DatumError(f"{where}.role: {role!r:.80} is not a role; {suggest(role[:80], ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise DatumError(f"{where}.weight: expected 0 or 1, got {message['weight']!r:.80}")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if name == "function_call":
        calls = message.pop("content", calls)
    if calls and (calls := _tool_calls(calls, f"{where}.tool_calls")):
        message["tool_calls"] = calls
    if reasoning := next(filter(None, map(message.get, _REASONING)), None):
        message |= dict.fromkeys(_REASONING, _text(reasoning, f"{where}.reasoning_content"))
    if role == "tool" and not isinstance(message.get("content"), str | None) and not _has_parts(message["content"]):
        message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
    if message.get("images"):
        raise DatumError(f"{where}.images: give images as parts of the content, or in the row's 'images' with markers")
    return message | _content(message.get("content", "" if calls or reasoning else None), f"{where}.content")


def _content(content: Any, where: str) -> Message:
    """The content as a string. Each image part is listed as its image, or else its `index`, or else None."""
    parts = content if isinstance(content, list) else []
    kinds = list(map(_kind, parts))
    if unsupported := [kind for kind in kinds if "video" in kind or "audio" in kind]:
        raise DatumError(f"{where}: video and audio are not supported, got a part of type {unsupported[0]!r:.80}")
    if not any("image" in kind for kind in kinds):
        return {"content": _text(content, where)}
    texts, images = [], []
    for part, kind in zip(parts, kinds, strict=True):
        if "image" in kind:
            texts.append(IMAGE)
            images.append(next((part[key] for key in _IMAGE_KEYS if part.get(key)), part.get("index")))
        else:
            texts.append(_text([part], where))
            images += [None] * texts[-1].count(IMAGE)
    return {"content": "".join(texts), IMAGE_PARTS: images}


def _kind(part: Any) -> str:
    """A part's `type`. Without one, the media key that it has."""
    keys = ("image", "image_url", "video", "audio")
    return str(part.get("type") or next(filter(part.get, keys), "")).lower() if isinstance(part, dict) else ""


def _has_parts(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(x, dict) and x.keys() & {"type", "text"} for x in content)


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        texts: Any = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(texts)
    raise DatumError(f"{where}: expected a string or a list of text parts and image parts, got {content!r:.80}")


def _tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    calls = parse_json_text(calls, where)
    calls = [parse_json_text(call, where) for call in calls] if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) for call in calls):
        raise DatumError(f"{where}: expected a list of objects, got {calls!r:.80}")
    return [_tool_call({key: value for key, value in call.items() if value is not None}, where) for call in calls]


def _tool_call(call: dict[str, Any], where: str) -> dict[str, Any]:
    if "function" not in call:
        call["function"] = {key: call.pop(key) for key in ("name", "arguments") if key in call}
    if not isinstance(function := call["function"], dict) or not isinstance(function.get("name"), str):
        raise DatumError(f"{where}: expected an object with a 'name' as 'function', got {function!r:.80}")
    # Templates encode the arguments, so a string would be quoted twice.
    if isinstance(arguments := function.get("arguments") or {}, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise DatumError(f"{where}: expected JSON arguments, got {arguments!r:.80}") from None
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def _without_nulls(schema: Any) -> Any:
    """A file that was once a table gives each tool the keys of all others, as null."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if isinstance(schema, dict):
        return {k: _without_nulls(v) for k, v in schema.items() if v is not None or k in ("default", "const")}
    return schema
