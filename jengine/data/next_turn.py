"""The tokens between a sampled reply and the next, without rendering or tokenising the reply again."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from jengine.data.chat import Renderer
from jengine.data.content import IMAGE
from jengine.data.encoding import encode
from jengine.data.messages import Message, check_messages
from jengine.data.readers.rows import Row
from jengine.data.template import MARK, STAND_IN, first_in
from jengine.data.turns import Chat
from jengine.errors import DatumError

_RESULT = "\ue000result\ue000"
_NAME = "jengine_stand_in_tool"  # In ASCII, since a template may write a name as JSON.


def as_messages(answer: Any) -> list[Message]:
    """What an environment answers: the text of a tool's result, a message, or a list of messages."""
    if isinstance(answer, str):
        answer = {"role": "tool", "content": answer}
    if not isinstance(answer, dict | list):
        raise DatumError(f"expected a text, a message, a list of messages or None, got {answer!r:.80}")
    messages = check_messages([answer] if isinstance(answer, dict) else answer)
    if any(message["role"] == "assistant" or IMAGE in message["content"] for message in messages):
        raise DatumError("expected messages of a tool or the user, without images")
    return messages


def next_turn(
    renderer: Renderer, example: Row, messages: list[Message], last_token: int, stop_tokens: Collection[int]
) -> np.ndarray:
    """What follows a reply that ended in `last_token`: the rest of its closing, `messages`, and the next header."""
    tokenizer = renderer.tokenizer
    if not tokenizer.chat_template:
        return encode(tokenizer, "".join(message["content"] for message in messages)).ids
    for token in renderer.placeholders:
        if any(token in message["content"] for message in messages):
            raise DatumError(f"it holds {token}, a placeholder that this model keeps for its media")
    ends = {*renderer.template.closers, *filter(None, tokenizer.convert_ids_to_tokens(list(stop_tokens)))}
    messages = [_as_result(x, n) if x["role"] == "tool" else x for n, x in enumerate(messages)]
    # Find the reply's end beside a mark in place of the first message, whose own text may quote an end token.
    marked = [messages[0] | {"content": _RESULT}, *messages[1:]]
    for reply in _stand_ins(messages):
        gap, found, _ = _after(renderer, example, reply, marked).partition(_RESULT)
        end = first_in(gap, ends)
        # Without an end token, the rest of a stand-in call cannot be told from what follows it.
        if (
            not found
            or (end is None and "tool_calls" in reply)
            or not (text := _after(renderer, example, reply, messages))
        ):
            continue
        if end is not None:
            text = text[gap.index(end) :]
            if last_token in stop_tokens:  # The model has closed its reply itself.
                text = text.removeprefix(end)
        return encode(tokenizer, _named(text, messages)).ids
    raise DatumError(
        f"the chat template does not show a {messages[0]['role']} message after a reply; "
        "answer with another role, or set data.chat_template"
    )


def _as_result(message: Message, number: int) -> Message:
    return {"tool_call_id": f"call{number:05}"} | message  # Mistral's templates ask for nine letters or digits.


def _stand_ins(messages: list[Message]) -> Iterator[Message]:
    """For the reply. Some templates show a tool's result only after a call, some take one call, and some show none."""
    if messages[0]["role"] == "tool":
        results = [x for x in messages if x["role"] == "tool"]
        yield _calling(results)
        if len(results) > 1:
            yield _calling([results[0] | {"name": _NAME}])
    yield STAND_IN


def _calling(results: list[Message]) -> Message:
    """A reply with a call for each result. The last call holds the mark."""
    calls = []
    for result in results:
        function = {"name": result.get("name", "tool"), "arguments": {"text": MARK if result is results[-1] else ""}}
        calls.append({"type": "function", "id": result["tool_call_id"], "function": function})
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _named(text: str, messages: list[Message]) -> str:
    """A template that takes one call, as gpt-oss's does, shows that call's name for every result. Give each its own."""
    names = [x.get("name", "tool") for x in messages if x["role"] == "tool"]
    first, *rest = text.split(_NAME) if names else [text]
    return first + "".join(f"{names[n * len(names) // len(rest)]}{piece}" for n, piece in enumerate(rest))


def _after(renderer: Renderer, example: Row, reply: Message, messages: list[Message]) -> str:
    """The text from the mark in `reply` to the next reply. Empty if the template refuses, or leaves the mark out."""
    whole = [{"role": "user", "content": "?"}, reply, *messages]
    try:
        chat = Chat(renderer.template, whole, example["tools"], example.get("template_args", {}))
    except DatumError:
        return ""
    return (chat.try_render(chat.messages, prompt=True) or "").partition(MARK)[2]
