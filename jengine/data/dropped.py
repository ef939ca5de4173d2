"""What a chat template leaves out of a chat."""

import contextlib
import re

from jengine.data.content import IMAGE
from jengine.data.messages import is_trained
from jengine.data.template import MARK, squeezed
from jengine.data.turns import Chat, renamed
from jengine.errors import DatumError


def dropped(chat: Chat, text: str, count: int) -> set[str]:
    """What `text` lacks of the tools and of the first `count` messages."""
    _check_calls(chat, count)
    names = set()
    with contextlib.suppress(DatumError):
        if chat.tools and chat.template.render(chat.messages, None, chat.arguments) == chat.text:
            names.add("tools")
    text, position = squeezed(text), 0
    for message in chat.messages[:count]:
        # Templates may quote a tool's result. A reply that is only context stands as a server would show it.
        if message["role"] == "tool" or (message["role"] == "assistant" and not is_trained(message)):
            continue
        for key in ("reasoning_content", "content"):
            for piece in map(squeezed, message.get(key, "").split(IMAGE)):
                # Most pieces follow the one before, which keeps a long chat's search short.
                if (found := text.find(piece, position)) >= 0:
                    position = found
                elif piece not in text:
                    names.add(f"{message['role']} {key}")
    return names


def _check_calls(chat: Chat, count: int) -> None:
    """A lost tool call is an error, because it would teach the model to skip it."""
    calling = {index: x["tool_calls"] for index, x in enumerate(chat.messages[:count]) if x.get("tool_calls")}
    if not calling:
        return
    # One rendering shows the turns whose last call is there. Only the others need a closer look.
    marked = [
        x | {"tool_calls": [*calling[at][:-1], renamed(calling[at][-1], f"{MARK}{at}{MARK}")]} if at in calling else x
        for at, x in enumerate(chat.messages)
    ]
    shown = set(map(int, re.findall(rf"{MARK}(\d+){MARK}", chat.try_render(marked) or "")))
    for index in sorted(calling.keys() - shown):
        message, calls = chat.messages[index], calling[index]
        without = {key: value for key, value in message.items() if key != "tool_calls"}
        if chat.with_message(index, without) == chat.text:
            raise DatumError(f"messages[{index}].tool_calls: the chat template does not render tool calls")
        if len(calls) > 1 and chat.with_message(index, message | {"tool_calls": calls[:-1]}) == chat.text:
            raise DatumError(f"messages[{index}].tool_calls: the chat template does not render parallel calls")
