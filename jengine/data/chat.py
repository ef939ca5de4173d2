"""Turn an example into tokens, and find those that the assistant wrote."""

import datetime
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jengine.data.content import IMAGE
from jengine.data.dropped import dropped
from jengine.data.encoding import encode
from jengine.data.framing import Framing
from jengine.data.images import ImageFile, Processor
from jengine.data.messages import OWN_KEYS, UNREAD, Message
from jengine.data.placeholders import ExpandedText, reserved_token_error
from jengine.data.plain_text import PlainText
from jengine.data.rendered import EMPTY_REPLY, Rendered
from jengine.data.served import Served, as_served
from jengine.data.template import Template
from jengine.data.turns import Chat
from jengine.errors import ConfigError

logger = logging.getLogger(__name__)
_LONG_CHAT = 2**14  # In characters. The turns of a longer chat are found only as far as they are wanted.
_TEMPLATE_INPUTS = ("tools", "template_args")
_NO_END_TOKEN = (
    "the chat template closes earlier replies with no special token, so they do not teach the model to stop; "
    "set data.turns=each, or a data.chat_template that closes them"
)


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        processor: Processor | None = None,
        date: datetime.date | None = None,
        arguments: Mapping[str, Any] | None = None,
        stop_tokens: Sequence[int] = (),
    ) -> None:
        """`arguments` are the run's for the chat template, and `stop_tokens` are the model's."""
        self.tokenizer = tokenizer
        self.processor = processor
        self.template = Template(tokenizer, date or datetime.date.today(), arguments or {})
        self.end_of_turn = self.template.end_of_turn
        for name in sorted((arguments or {}).keys() - self.template.argument_names):
            logger.warning("data.template_args: the chat template has no argument %r", name)
        tokens = (processor.token, processor.filler, *processor.reserved) if processor else ()
        vocabulary = tokenizer.get_added_vocab()
        self.placeholders = {token: vocabulary[token] for token in tokens if token in vocabulary}
        # Some models end a reply by opening the next message, and their templates have no closing token.
        openers = {} if self.template.closer else {role: self.template.opener(role) for role in ("user", "tool")}
        self._stopping = {role: token for role, token in openers.items() if token and vocabulary[token] in stop_tokens}
        self._shown_keys: dict[tuple[str, str], bool] = {}
        self._framing = Framing(self.template, tokenizer)
        self._plain = PlainText(tokenizer, self._framing.end_tokens)

    def __call__(self, example: dict[str, Any], wanted: int | None = None) -> Rendered:
        """`example` comes from `formats.parse_row`, with an `ImageFile` for each of its `images`.

        Of a very long example, it may give only the first tokens, but then more than `wanted`.
        """
        rendered = self._render(example, wanted)
        is_text = np.ones(len(rendered.tokens), bool)
        for image in rendered.images:
            is_text[image.span] = False
        for token, token_id in self.placeholders.items():
            if token_id in rendered.tokens[is_text]:
                raise reserved_token_error(token)
        return rendered._replace(trained=rendered.trained * is_text)

    def prompt(self, messages: list[Message]) -> list[int]:
        """The ids that a server would give the model to write the next turn."""
        return encode(self.tokenizer, self.template.render(messages, None, prompt=True)).ids.tolist()

    def unread(self, example: dict[str, Any]) -> Iterator[str]:
        """The keys of the example's messages, and its template arguments, that the template does not use."""
        yield from example.get("template_args", {}).keys() - self.template.argument_names
        for index, message in enumerate(example.get("messages", ())):
            for key in message.keys() - OWN_KEYS:
                if key not in self.template.words or not self._shows(example, index, key):
                    yield f"a message's {key}"
            yield from message.get(UNREAD, ())

    def _shows(self, example: dict[str, Any], index: int, key: str) -> bool:
        """Whether the text changes without this key of a message. The first such message decides for all."""
        message = example["messages"][index]
        if (message["role"], key) not in self._shown_keys:
            chat = Chat(self.template, example["messages"], example.get("tools"), example.get("template_args", {}))
            without = {name: value for name, value in chat.messages[index].items() if name != key}
            self._shown_keys[message["role"], key] = chat.with_message(index, without) != chat.text
        return self._shown_keys[message["role"], key]

    def _render(self, example: dict[str, Any], wanted: int | None) -> Rendered:
        if "tokens" in example:
            return Rendered(example["tokens"], example["weights"], lead=())
        if "text" in example:
            return self._plain.document(example["text"], wanted)
        if "unanswered" in example:
            return self._unanswered(example, wanted)
        eos = self.tokenizer.eos_token_id
        if "messages" not in example or ("plain" in example and not self.tokenizer.chat_template):
            prompt, completion = example["plain"]
            return self._plain.continuation(prompt, completion, eos, wanted)
        if not self.tokenizer.chat_template:
            raise ConfigError("the model has no chat template; give one as data.chat_template, or use 'text' rows")
        if "images" not in example and (exchange := self._framing.rendered_exchange(example["messages"])):
            end_token = eos if self.end_of_turn is None else self.end_of_turn
            rendered = self._plain.continuation(*exchange, end_token, wanted)
            weight = np.float32(example["messages"][1].get("weight", 1))
            unused = [
                f"its {key} are not used, as its prompt is already rendered"
                for key in _TEMPLATE_INPUTS
                if example.get(key)
            ]
            return rendered._replace(trained=rendered.trained * weight, notes=[*rendered.notes, *unused])
        return self._chat(example, wanted)

    def _unanswered(self, example: dict[str, Any], wanted: int | None) -> Rendered:
        """The prompt that a server would give the model, and an end token that stands for the reply."""
        messages, images = example["messages"], example.get("images", ())
        end_token = (self.tokenizer.eos_token_id if self.end_of_turn is None else self.end_of_turn) or 0
        has_template = bool(self.tokenizer.chat_template)
        if not has_template and images:
            raise ConfigError("the model has no chat template; give one as data.chat_template")
        if not has_template or (not images and self._framing.is_rendered(messages[-1]["content"])):
            text = messages[-1]["content"] if has_template else "\n\n".join(x["content"] for x in messages)
            ids, complete = self._plain.prompt(text, wanted)
            return Rendered(*_with_empty_reply(ids, end_token), complete=complete)
        unframed = list(map(self._framing.unframed, messages))
        chat = Chat(self.template, unframed, example.get("tools"), example.get("template_args", {}))
        text = self.template.render(chat.messages, chat.tools, chat.arguments, prompt=True)
        expanded = self._expand_images(text, unframed, images)
        ids, starts, ends, read = encode(self.tokenizer, *((expanded.text, None) if expanded else (text, wanted)))
        image_spans = expanded.image_spans(starts, ends) if expanded else ()
        lost, notes = dropped(chat, text, len(messages)), list(self._notes(unframed))
        return Rendered(*_with_empty_reply(ids, end_token), lost, image_spans, notes, complete=read >= len(text))

    def _chat(self, example: dict[str, Any], wanted: int | None) -> Rendered:
        messages = list(map(self._framing.unframed, example["messages"]))
        chat = Chat(self.template, messages, example.get("tools"), example.get("template_args", {}))
        images = example.get("images", ())
        read, encoded = len(chat.text), None
        if read > _LONG_CHAT and wanted is not None and not images:
            encoded = encode(self.tokenizer, chat.text, wanted)
            read = int(encoded.starts[wanted]) if len(encoded.ids) > wanted else read
        turns = list(itertools.takewhile(lambda turn: turn.start <= read, chat.trained_turns()))
        served = self._with_end_token(self._with_next_opener(as_served(chat, turns), messages), len(messages))
        whole = read == len(chat.text)
        count = len(messages) if whole else max((turn.message + 1 for turn in turns), default=0)
        notes = [*served.notes, *self._notes(messages[:count])]

        expanded = self._expand_images(served.text, messages, images)
        text, shift = (expanded.text, expanded.shift) if expanded else (served.text, int)
        if encoded is None or text != chat.text:
            encoded = encode(self.tokenizer, text, None if whole else wanted)
        ids, starts, ends, _ = encoded
        trained = np.zeros(len(ids), np.float32)
        for turn in served.turns:
            first, stop = np.searchsorted(ends, shift(turn.start), "right"), np.searchsorted(starts, shift(turn.end))
            trained[first:stop] = messages[turn.message].get("weight", 1)
        image_spans = expanded.image_spans(starts, ends) if expanded else ()
        return Rendered(ids, trained, dropped(chat, served.text, count), image_spans, notes, complete=whole)

    def _with_next_opener(self, served: Served, messages: list[Message]) -> Served:
        """A reply takes the next message's first token, if the model stops at that. The last reply is given one."""
        if not self._stopping:
            return served
        text, turns = served.text, []
        for turn in served.turns:
            next_role = "tool" if messages[turn.message].get("tool_calls") else "user"
            if turn.message + 1 == len(messages) and next_role in self._stopping:
                text = text[: turn.end] + self._stopping[next_role]
            opener = next((token for token in self._stopping.values() if text.startswith(token, turn.end)), "")
            turns.append(turn._replace(end=turn.end + len(opener)))
        return Served(text, turns, served.notes)

    def _with_end_token(self, served: Served, message_count: int) -> Served:
        """Where the template closes a reply with no special token, nothing would teach the model to stop."""
        text, turns, notes = served
        special = self.template.added_tokens
        unended = [turn for turn in turns if not text[turn.start : turn.end].rstrip().endswith(special)]
        if not unended:
            return served
        if tag := re.fullmatch(r"<\|?\w+\|?>", self.template.ending.strip()):
            notes = [*notes, f"the chat template ends a reply with {tag[0]}, which is no token; see model.new_tokens"]
        if (eos := self.tokenizer.eos_token) and (last := unended[-1]).message + 1 == message_count:
            text, turns = text[: last.end] + eos, [*turns[:-1], last._replace(end=last.end + len(eos))]
            unended.pop()
        return Served(text, turns, [*notes, _NO_END_TOKEN] if unended else notes)

    def _notes(self, messages: list[Message]) -> Iterator[str]:
        for message in messages:
            role, content, weight = message["role"], message["content"], message.get("weight")
            is_empty = not content.strip() and not message.keys() & {"tool_calls", "reasoning_content"}
            if is_empty and role == "assistant" and weight != 0:
                yield EMPTY_REPLY
            elif is_empty and role == "user":
                yield "a prompt is empty"
            if weight and role != "assistant":
                yield f"a {role} turn is marked to be trained, but only the assistant's are"
            if role != "assistant" and self._framing.is_rendered(content):
                yield "a message already has the chat template's headers, and gets them again"

    def _expand_images(self, text: str, messages: list[Message], images: Sequence[ImageFile]) -> ExpandedText | None:
        if self.processor is None or not images:
            return None
        # A placeholder in a message's text could be mistaken for an image that the template left out.
        if any(self.processor.token in piece for x in messages for piece in x["content"].split(IMAGE)):
            raise reserved_token_error(self.processor.token)
        return ExpandedText(text, images, self.processor)


def _with_empty_reply(prompt: np.ndarray, end_token: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and which of them are targets."""
    return np.append(prompt, np.int32(end_token)), np.arange(len(prompt) + 1) == len(prompt)
