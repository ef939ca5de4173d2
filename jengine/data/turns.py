"""Find the assistant's turns in a rendered chat, by rendering the chat again with small changes."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jengine.data.messages import Message, is_trained
from jengine.data.template import MARK, STAND_IN, Template, first_in, shared_length
from jengine.errors import DatumError

# Finding a turn renders all before it. So a longer chat is searched in excerpts, each with this many trained turns.
_TURNS_AT_ONCE = 12


class Turn(NamedTuple):
    message: int  # Its index in the chat.
    start: int
    end: int
    as_served: bool  # Whether the chat's text up to here is a server's prompt, and the reply as a model would write it.


class Chat:
    """A chat that is rendered whole, as a server renders it, because a turn's text may depend on the other turns."""

    def __init__(self, template: Template, messages: list[Message], tools: Any, arguments: Mapping[str, Any]) -> None:
        self.template = template
        self.messages = messages
        self.tools = tools
        self.arguments = arguments
        try:
            self.text = template.render(messages, tools, arguments)
        except DatumError:
            # A few templates need a tool call's arguments as JSON text.
            self.messages = list(map(_with_arguments_as_text, messages))
            if self.messages == messages or (text := self.try_render(self.messages)) is None:
                raise
            self.text = text

    def try_render(self, messages: list[Message], *, prompt: bool = False) -> str | None:
        """Other messages, with this chat's tools and arguments. None if the template refuses them."""
        try:
            return self.template.render(messages, self.tools, self.arguments, prompt=prompt)
        except DatumError:
            return None

    def with_message(self, index: int, message: Message) -> str | None:
        """The chat's text with one message replaced."""
        return self.try_render([*self.messages[:index], message, *self.messages[index + 1 :]])

    def prompt(self, index: int) -> str | None:
        """What a server would send to get this turn, if the template tells."""
        return self.try_render(self.messages[:index], prompt=True) if index else None

    def trained_turns(self) -> Iterator[Turn]:
        """In order, and each only when it is asked for."""
        trained = [index for index, message in enumerate(self.messages) if is_trained(message)]
        previous = None
        for at in range(0, len(trained), _TURNS_AT_ONCE):
            indices = trained[at : at + _TURNS_AT_ONCE]
            turns = self._in_excerpt(indices, previous) if len(trained) > _TURNS_AT_ONCE else None
            for previous in turns or map(self.turn, indices):
                yield previous

    def turn(self, index: int) -> Turn:
        prompt = self.prompt(index)
        as_last = self.text if index + 1 == len(self.messages) else self.try_render(self.messages[: index + 1])
        start = self._start(index, prompt)
        end = self._end(index, start, as_last)
        follows_prompt = prompt is None or not self.template.has_prompt or self.text.startswith(prompt)
        # The last turn of a chat may close in another way, which rewrites nothing.
        closing = max(map(len, (self.template.ending, *self.template.closers)))
        compared = max(end - closing, start + bool(self.messages[index]["content"].strip()))
        is_kept = as_last is None or as_last.startswith(self.text[:compared])
        return Turn(index, start, end, follows_prompt and is_kept)

    @functools.cached_property
    def _roles(self) -> list[str]:
        return [message["role"] for message in self.messages]

    def _in_excerpt(self, indices: list[int], previous: Turn | None) -> list[Turn] | None:
        """Find turns in a chat of the opening, the turns from the previous one on, and the last exchange.

        Returns None unless its text from the previous turn on is the whole chat's.
        """
        messages, roles = self.messages, self._roles
        opening = messages[: roles.index("assistant")] if previous else []
        first = previous.message if previous else 0
        stop = next((at + 1 for at in range(indices[-1] + 1, len(roles)) if roles[at] == "assistant"), len(roles))
        last_question = next((at for at in range(len(roles) - 1, stop - 1, -1) if roles[at] == "user"), len(roles))
        chosen = [*opening, *messages[first:stop], *messages[last_question : last_question + 2]]
        try:
            excerpt = Chat(self.template, chosen, self.tools, self.arguments)
            origin = excerpt.turn(len(opening)).start if previous else 0
            turns = [excerpt.turn(index - first + len(opening)) for index in indices]
        except DatumError:
            return None
        shift = (previous.start if previous else 0) - origin
        if not self.text.startswith(excerpt.text[origin : turns[-1].end], origin + shift):
            return None
        return [Turn(at, x.start + shift, x.end + shift, x.as_served) for at, x in zip(indices, turns, strict=True)]

    def _start(self, index: int, prompt: str | None) -> int:
        """A turn starts after the prompt that a server would send, or failing that after its header."""
        history = self.messages[:index]
        if prompt is not None and self.text.startswith(prompt) and prompt != self.try_render(history):
            return len(prompt)
        if (text := self.with_message(index, STAND_IN)) is None:
            return self._start_after_previous(index)
        before, found, _ = text.partition(MARK)
        if not found:
            raise DatumError(f"messages[{index}]: the chat template leaves this assistant turn out")
        return shared_length(before, self.text)

    def _start_after_previous(self, index: int) -> int:
        """For a template that refuses the stand-in, as one that counts turns does in place of a tool call."""
        if index:
            previous = self.messages[index - 1] | {"content": self.messages[index - 1]["content"] + MARK}
            at = self._first_change(index - 1, previous)
            _, *after = (self.try_render([*self.messages[: index - 1], previous, STAND_IN]) or "").split(MARK)
            if at >= 0 and len(after) == 2:
                return at + shared_length(after[0], self.text[at:])
            if (before := self.try_render(self.messages[:index])) and self.text.startswith(before):
                return len(before)
        raise DatumError(f"messages[{index}]: cannot tell where the chat template starts this assistant turn")

    def _end(self, index: int, start: int, as_last: str | None) -> int:
        """A turn ends after its closing token, and before the whitespace that follows."""
        if as_last is None or not self.text.startswith(as_last):
            return self._end_of_rewritten(index, start, as_last or "")
        if self.template.closer is None:
            return len(as_last)
        at = as_last.rfind(self.template.closer, start)
        return len(as_last.rstrip()) if at < 0 else at + len(self.template.closer)

    def _end_of_rewritten(self, index: int, start: int, as_last: str) -> int:
        """The end of a turn that the template writes differently once another turn follows it.

        Mark the end of its text and the start of the next turn's, and look for a closing token between the two.
        """
        template = self.template
        message, following = self.messages[index : index + 2]
        changes: list[Message] = [{"content": message["content"] + MARK}]
        closers = list(template.closers)
        if calls := message.get("tool_calls"):
            changes.append({"tool_calls": [*calls[:-1], renamed(calls[-1], MARK)]})
            closers += filter(as_last.rstrip().endswith, template.added_tokens)  # A call may have its own.
        high = self._first_change(index + 1, following | {"content": MARK + following["content"]})
        high = high if high >= start else len(self.text)
        low = max(at for at in (start, *(self._first_change(index, message | x) for x in changes)) if at <= high)
        between = self.text[low:high]
        if closer := first_in(between, closers):
            return low + between.index(closer) + len(closer)
        if calls or (low == start and message["content"].strip()):
            raise DatumError(f"messages[{index}]: cannot tell where the chat template ends this assistant turn")
        return low + len(template.ending) if between.startswith(template.ending) else low

    def _first_change(self, index: int, message: Message) -> int:
        """Where the text changes with this message in place, or -1 if that cannot be seen."""
        changed = self.with_message(index, message)
        return -1 if changed is None or changed == self.text else shared_length(changed, self.text)


def renamed(call: dict[str, Any], suffix: str) -> dict[str, Any]:
    return call | {"function": call["function"] | {"name": call["function"]["name"] + suffix}}


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
