"""Bring tools and their calls into OpenAI's form, which servers give to templates."""

import contextlib
import json
from typing import Any

from jengine.data import spellings
from jengine.data.fields import Fields, parse_json_text
from jengine.errors import DatumError

Call = dict[str, Any]


def check_tools(tools: Any) -> list[Any] | None:
    if not (tools := parse_json_text(tools, "tools")):
        return None
    if isinstance(tools, list):
        tools = [parse_json_text(tool, "tools") for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise DatumError(f"tools: expected a list of objects, got {tools!r:.80}")
    return list(map(_wrapped, _without_nulls(tools)))


def check_calls(calls: Any, where: str) -> list[Call]:
    calls = parse_json_text(calls, where)
    calls = [parse_json_text(call, where) for call in calls] if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) for call in calls):
        raise DatumError(f"{where}: expected a list of objects, got {calls!r:.80}")
    return [_call(Fields(call), where) for call in calls]


def drop_filled_nulls(call: Call, tools: list[Any]) -> None:
    """Drop the null arguments that the call's tool does not declare. Tables fill those in."""
    function = call["function"]
    with contextlib.suppress(LookupError, TypeError, AttributeError, StopIteration):  # Tools have no fixed form.
        schemas = (tool.get("function", tool) for tool in tools)
        declared = next(schema for schema in schemas if schema["name"] == function["name"])
        known = declared["parameters"].get("properties", ())
        function["arguments"] = {k: v for k, v in function["arguments"].items() if v is not None or k in known}


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    schema = {"parameters" if key in spellings.PARAMETERS else key: x for key, x in tool.items() if key != "type"}
    return {"type": "function", "function": schema}


def _call(call: Fields, where: str) -> Call:
    inner = call.take("function")
    function = Fields(inner) if isinstance(inner, dict) else call
    if not isinstance(name := function.take("name"), str):
        raise DatumError(f"{where}: expected an object with a 'name' as 'function', got {inner or call.values!r:.80}")
    arguments = function.take(*spellings.ARGUMENTS)
    if arguments is None:
        arguments = call.take(*spellings.ARGUMENTS)
    others = function.unread() | call.unread()
    if arguments is None and (unknown := [key for key, value in others.items() if str(value).lstrip().startswith("{")]):
        raise DatumError(f"{where}: expected the call's arguments under 'arguments', got them under {unknown[0]!r:.80}")
    if call.peek("type") in spellings.CALL_PARTS:
        call.take("type")
    return {"type": "function", **call.unread(), "function": {"name": name, "arguments": _decoded(arguments, where)}}


def _decoded(arguments: Any, where: str) -> Any:
    """Templates encode the arguments, so a string would be quoted twice. Some files have encoded it twice already."""
    if not isinstance(arguments := arguments or {}, str):
        return arguments
    try:
        return parse_json_text(json.loads(arguments), where)
    except (ValueError, RecursionError):
        raise DatumError(f"{where}: expected JSON arguments, got {arguments!r:.80}") from None


def _without_nulls(schema: Any) -> Any:
    """A file that was once a table gives each tool the keys of all others, as null."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if isinstance(schema, dict):
        return {k: _without_nulls(v) for k, v in schema.items() if v is not None or k in ("default", "const")}
    return schema
