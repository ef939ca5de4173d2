"""A tokenizer's chat template, and what it writes around a reply."""

import bisect
import datetime
import functools
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2

from jengine.data.content import IMAGE
from jengine.data.messages import Message
from jengine.data.spellings import REASONING
from jengine.errors import DatumError, JengineError
from jengine.io.template_check import syntax_error
from jengine.io.tokenizer import end_of_turn, needs_parts

MARK = "\ue000jengine\ue000"
STAND_IN = {"role": "assistant", "content": MARK}
_ASKED, _THOUGHT = "\ue000question\ue000", "\ue000thought\ue000"
_WITHOUT_SPACES = dict.fromkeys(code for code in range(0x3001) if chr(code).isspace())
_NOW = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


class Template:
    def __init__(self, tokenizer: Any, date: datetime.date, arguments: Mapping[str, Any]) -> None:
        """`arguments` go to the template with every chat."""
        self._tokenizer = tokenizer
        self._needs_parts = needs_parts(tokenizer)
        self.source = str(tokenizer.chat_template or "")
        self.words = frozenset(re.findall(r"\w+", self.source))
        # A row must not reach transformers' own arguments, of which one replaces the template.
        reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        self.argument_names = self.words - (reserved - {"documents"})
        self._arguments = arguments
        self.added_tokens = tuple(sorted(tokenizer.get_added_vocab(), key=len, reverse=True))
        # Some templates write the date. It is fixed, so that a row's tokens do not change at midnight.
        self.date = date
        self.shows_date = "strftime_now" in self.words
        self.end_of_turn = end_of_turn(tokenizer)
        self.closer = None if self.end_of_turn is None else tokenizer.convert_ids_to_tokens(self.end_of_turn)

        question = {"role": "user", "content": _ASKED}
        exchange, prompt = self._probe([question, STAND_IN]), self._probe([question], prompt=True)
        # What the template writes before a question, from there to the reply, and after a reply that ends the chat.
        self.opening, _, rest = exchange.partition(_ASKED)
        between, _, self.ending = rest.partition(MARK)
        asking = prompt.partition(_ASKED)[2]
        # Some templates have no generation prompt, and so do not tell what a server sends.
        self.has_prompt = prompt != self._probe([question]) or asking.strip() == between.strip()
        self.header = (between[: shared_length(between, asking)] if self.has_prompt else between).strip()

        gap = self._probe([question, STAND_IN, question]).partition(MARK)[2]
        if self.closer and tokenizer.eos_token and gap.startswith(self.closer + tokenizer.eos_token):
            self.closer += tokenizer.eos_token
        # Some templates close the last turn with one token, and earlier turns with another.
        self.closers = [self.closer] if self.closer else []
        if self.closer and (inner_closer := first_in(gap, self.added_tokens)):
            self.closers.append(inner_closer)

    def render(
        self, messages: list[Message], tools: Any, arguments: Mapping[str, Any] | None = None, *, prompt: bool = False
    ) -> str:
        """A row's `arguments` win over the run's."""
        given = {**self._arguments, **(arguments or {})}
        known = {name: value for name, value in given.items() if name in self.argument_names}
        messages = list(map(self._with_parts, messages))
        try:
            dated = _with_date(self._tokenizer.get_chat_template(tools=tools), self.date) if self.shows_date else None
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=dated, tokenize=False, add_generation_prompt=prompt, **known
            )
        except jinja2.TemplateSyntaxError as error:
            raise syntax_error(f"the chat template of {self._tokenizer.name_or_path}", error) from None
        except Exception as error:  # A template is a program, and may refuse a chat in any way.
            raise DatumError(f"the chat template refuses these messages: {error}") from None

    def answer_start(self, reply: Sequence[int]) -> int:
        """The place in a sampled reply after the special token, if any, with which the template ends reasoning."""
        return max((at + 1 for at, token in enumerate(reply) if token in self._reasoning_marks[-1:]), default=0)

    def is_past_reasoning(self, reply: Sequence[int]) -> bool:
        """Whether an unfinished reply has all the special tokens, if any, that the template ends reasoning with."""
        tokens = iter(reply)
        return all(mark in tokens for mark in self._reasoning_marks)

    @functools.cached_property
    def _reasoning_marks(self) -> list[int]:
        text = self._probe([{"role": "user", "content": _ASKED}, STAND_IN | dict.fromkeys(REASONING, _THOUGHT)])
        between = text.partition(_THOUGHT)[2].rpartition(MARK)[0]
        special = {token for token, added in self._tokenizer.added_tokens_decoder.items() if added.special}
        return [token for token in self._tokenizer.encode(between, add_special_tokens=False) if token in special]

    def opener(self, role: str) -> str | None:
        """The added token that stands right after a reply, when a message of this role follows."""
        asked = {"role": "user", "content": _ASKED}
        gap = self._probe([asked, STAND_IN, asked | {"role": role}]).partition(MARK)[2]
        return next(filter(gap.startswith, self.added_tokens), None)

    def _probe(self, messages: list[Message], *, prompt: bool = False) -> str:
        """A template that fails here may still take the user's chats, and rows of plain text need none."""
        try:
            return self.render(messages, None, prompt=prompt)
        except JengineError:
            return ""

    def _with_parts(self, message: Message) -> Message:
        """Make the content a list of parts, but only where needed: many templates refuse a list in some turns."""
        first, *others = message["content"].split(IMAGE)
        if not others and not self._needs_parts:
            return message
        parts = [{"type": "text", "text": first}] if first or not others else []
        for text in others:
            parts.append({"type": "image"})
            if text:
                parts.append({"type": "text", "text": text})
        return message | {"content": parts}


def shared_length(one: str, other: str) -> int:
    """The length of the common prefix. A loop over a long chat's characters would take longer than rendering it."""
    return bisect.bisect_left(range(len(one)), True, key=lambda index: not other.startswith(one[: index + 1]))


def first_in(text: str, tokens: Iterable[str]) -> str | None:
    return min((token for token in tokens if token in text), key=text.index, default=None)


def squeezed(text: str) -> str:
    """Without whitespace, which templates are free to change."""
    return text.translate(_WITHOUT_SPACES)


@functools.lru_cache(maxsize=8)
def _with_date(template: str, date: datetime.date) -> str:
    """Replace the template's calls of `strftime_now` with text, because transformers has no way to set the date."""
    return _NOW.sub(lambda call: call[1] + date.strftime(call[2]) + call[1], template)
