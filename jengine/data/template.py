"""Find an assistant turn in a rendered chat, by rendering the chat again with small changes."""

import bisect
import datetime
import functools
import json
import re
from typing import Any

from jengine.data.messages import IMAGE, Message
from jengine.errors import DatumError
from jengine.io.tokenizer import end_of_turn, needs_parts

_MARK = "\ue000jengine\ue000"
_NOW = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_STAND_IN = {"role": "assistant", "content": _MARK}


class Template:
    """A tokenizer's chat template, and how it closes an assistant turn."""

    def __init__(self, tokenizer: Any, date: datetime.date, *, vision: bool = False) -> None:
        self._tokenizer = tokenizer
        self._vision = vision
        self._needs_parts = needs_parts(tokenizer)
        self.added_tokens = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        # Some templates write the date. It is fixed, so that a row's tokens do not change at midnight.
        self.date = date
        self.shows_date = "strftime_now" in str(tokenizer.chat_template)
        self.end_of_turn = end_of_turn(tokenizer)
        self.closer = None if self.end_of_turn is None else tokenizer.convert_ids_to_tokens(self.end_of_turn)
        question = {"role": "user", "content": "?"}
        # What the template writes after a reply that ends the chat, and after one that another turn follows.
        self.ending = (self.try_render([question, _STAND_IN], None) or "").partition(_MARK)[2]
        gap = (self.try_render([question, _STAND_IN, question], None) or "").partition(_MARK)[2]
        if self.closer and tokenizer.eos_token and gap.startswith(self.closer + tokenizer.eos_token):
            self.closer += tokenizer.eos_token
        # Some templates close the last turn with one token, and earlier turns with another.
        self.closers = [self.closer] if self.closer else []
        if self.closer and (inner_closer := _first_in(gap, self.added_tokens)):
            self.closers.append(inner_closer)

    def render(self, messages: list[Message], tools: Any, *, prompt: bool = False) -> str:
        messages = list(map(self._with_parts, messages))
        try:
            dated = _with_date(self._tokenizer.get_chat_template(tools=tools), self.date) if self.shows_date else None
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=dated, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # A template is a program, and may refuse a chat in any way.
            raise DatumError(f"the chat template refuses these messages: {error}") from None

    def try_render(self, messages: list[Message], tools: Any) -> str | None:
        try:
            return self.render(messages, tools)
        except DatumError:
            return None

    def _with_parts(self, message: Message) -> Message:
        """Make the content a list of parts, but only where needed: many templates refuse a list in some turns."""
        first, *others = message["content"].split(IMAGE) if self._vision else [message["content"]]
        if not others and not self._needs_parts:
            return message
        parts = [{"type": "text", "text": first}] if first or not others else []
        for text in others:
            parts.append({"type": "image"})
            if text:
                parts.append({"type": "text", "text": text})
        return message | {"content": parts}


class Chat:
    """A chat that is rendered whole, as a server renders it, because a turn's text may depend on the other turns."""

    def __init__(self, template: Template, messages: list[Message], tools: Any) -> None:
        self._template = template
        self._messages = messages
        self._tools = tools
        try:
            self.text = template.render(messages, tools)
        except DatumError:
            # A few templates need a tool call's arguments as JSON text.
            self._messages = list(map(_with_arguments_as_text, messages))
            if self._messages == messages or (text := template.try_render(self._messages, tools)) is None:
                raise
            self.text = text

    def trained_spans(self) -> list[tuple[int, int]]:
        """Where each trained assistant turn starts and ends in `text`."""
        spans = []
        for index, message in enumerate(self._messages):
            if message["role"] == "assistant" and message.get("weight", 1):
                start = self._start(index)
                spans.append((start, self._end(index, start)))
        return spans

    def dropped(self) -> set[str]:
        """What the template leaves out. A lost tool call is an error, because it would teach the model to skip it."""
        messages = self._messages
        dropped = {"tools"} if self._tools and self._template.try_render(messages, None) == self.text else set()
        for index, message in enumerate(messages):
            if not (calls := message.get("tool_calls")):
                continue
            without = {key: value for key, value in message.items() if key != "tool_calls"}
            if self._with(index, without) == self.text:
                raise DatumError(f"messages[{index}].tool_calls: the chat template does not render tool calls")
            if len(calls) > 1 and self._with(index, message | {"tool_calls": calls[:-1]}) == self.text:
                raise DatumError(f"messages[{index}].tool_calls: the chat template does not render parallel calls")
        squeezed = "".join(self.text.split())  # Templates may change whitespace, and may quote a tool's result.
        return dropped | {
            f"{message['role']} {key}"
            for message in messages
            for key in ("content", "reasoning_content")
            for piece in str(message.get(key, "")).split(IMAGE)
            if message["role"] != "tool" and "".join(piece.split()) not in squeezed
        }

    def _start(self, index: int) -> int:
        """A turn starts after the prompt that a server would send, or failing that after its header."""
        render = self._template.render
        history = self._messages[:index]
        if index:
            prompt = render(history, self._tools, prompt=True)
            if self.text.startswith(prompt) and prompt != render(history, self._tools):
                return len(prompt)
        before, found, _ = render([*history, _STAND_IN, *self._messages[index + 1 :]], self._tools).partition(_MARK)
        if not found:
            raise DatumError(f"messages[{index}]: the chat template leaves this assistant turn out")
        return _shared_length(before, self.text)

    def _end(self, index: int, start: int) -> int:
        """A turn ends after its closing token, and before the whitespace that follows."""
        template = self._template
        is_last = index + 1 == len(self._messages)
        as_last = self.text if is_last else template.render(self._messages[: index + 1], self._tools)
        if not self.text.startswith(as_last):
            return self._end_of_rewritten(index, start, as_last)
        if template.closer is None:
            return len(as_last)
        at = as_last.rfind(template.closer, start)
        return len(as_last.rstrip()) if at < 0 else at + len(template.closer)

    def _end_of_rewritten(self, index: int, start: int, as_last: str) -> int:
        """The end of a turn that the template writes differently once another turn follows it.

        Mark the end of its text and the start of the next turn's, and look for a closing token between the two.
        """
        message, following = self._messages[index : index + 2]
        changes: list[Message] = [{"content": message["content"] + _MARK}]
        closers = list(self._template.closers)
        if calls := message.get("tool_calls"):
            last = calls[-1] | {"function": calls[-1]["function"] | {"name": calls[-1]["function"]["name"] + _MARK}}
            changes.append({"tool_calls": [*calls[:-1], last]})
            closers += filter(as_last.rstrip().endswith, self._template.added_tokens)  # A call may have its own.
        high = self._first_change(index + 1, following | {"content": _MARK + following["content"]})
        high = high if high >= start else len(self.text)
        low = max(at for at in (start, *(self._first_change(index, message | x) for x in changes)) if at <= high)
        between = self.text[low:high]
        if closer := _first_in(between, closers):
            return low + between.index(closer) + len(closer)
        if calls or (low == start and message["content"].strip()):
            raise DatumError(f"messages[{index}]: cannot tell where the chat template ends this assistant turn")
        return low + len(self._template.ending) if between.startswith(self._template.ending) else low

    def _with(self, index: int, message: Message) -> str | None:
        """The chat's text with one message replaced."""
        return self._template.try_render([*self._messages[:index], message, *self._messages[index + 1 :]], self._tools)

    def _first_change(self, index: int, message: Message) -> int:
        """Where the text changes with this message in place, or -1 if that cannot be seen."""
        changed = self._with(index, message)
        return -1 if changed is None or changed == self.text else _shared_length(changed, self.text)


@functools.lru_cache(maxsize=8)
def _with_date(template: str, date: datetime.date) -> str:
    """Replace the template's calls of `strftime_now` with text, because transformers has no way to set the date."""
    return _NOW.sub(lambda call: call[1] + date.strftime(call[2]) + call[1], template)


def _shared_length(one: str, other: str) -> int:
    """The length of the common prefix. A loop over a long chat's characters would take longer than rendering it."""
    return bisect.bisect_left(range(len(one)), True, key=lambda index: not other.startswith(one[: index + 1]))


def _first_in(text: str, tokens: list[str]) -> str | None:
    return min((token for token in tokens if token in text), key=text.index, default=None)


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
