"""Turn an example into tokens, and find those that the assistant wrote."""

import datetime
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jengine.data.images import ImageFile, Processor
from jengine.data.messages import IMAGE, Message
from jengine.data.placeholders import Expanded, ImageSpan, reserved
from jengine.data.template import Chat, Template
from jengine.errors import ConfigError, DatumError


class Rendered(NamedTuple):
    tokens: np.ndarray
    trained: np.ndarray  # Whether each token is, or its weight.
    dropped: Collection[str] = ()
    images: Sequence[ImageSpan] = ()


class Renderer:
    def __init__(self, tokenizer: Any, processor: Processor | None = None, date: datetime.date | None = None) -> None:
        self.tokenizer, self.processor = tokenizer, processor
        self.template = Template(tokenizer, date or datetime.date.today(), vision=processor is not None)
        self.end_of_turn = self.template.end_of_turn
        tokens = (processor.token, processor.video_token) if processor else ()
        vocabulary = tokenizer.get_added_vocab()
        self._placeholders = {token: vocabulary[token] for token in filter(None, tokens) if token in vocabulary}

    def __call__(self, example: dict[str, Any]) -> Rendered:
        """`example` comes from `forms.examples_of`, with a `ImageFile` for each of its `images`."""
        rendered = self._render(example)
        outside = np.ones(len(rendered.tokens), bool)
        for image in rendered.images:
            outside[image.span] = False
        for token, number in self._placeholders.items():
            if np.any(outside & (rendered.tokens == number)):
                raise reserved(token)
        return rendered._replace(trained=rendered.trained * outside)

    def _render(self, example: dict[str, Any]) -> Rendered:
        if "tokens" in example:
            return Rendered(example["tokens"], example["weights"])
        if "text" in example:
            return self._text(example["text"])
        if "plain" in example and not self.tokenizer.chat_template:
            return self._continuation(*example["plain"])
        return self._chat(example["messages"], example.get("tools"), example.get("images", ()))

    def prompt(self, messages: list[Message]) -> list[int]:
        """What a server gives the model, for it to write the next turn."""
        text = self.template.render(messages, None, prompt=True)
        return self._encode(text, add_special_tokens=False)["input_ids"]

    def _text(self, text: str) -> Rendered:
        ids = self._ended(self._encode(text, add_special_tokens=True)["input_ids"])
        return Rendered(ids, np.full(len(ids), bool(text.strip())))

    def _continuation(self, prompt: str, completion: str) -> Rendered:
        encoded = self._encode(prompt + completion, add_special_tokens=True, return_offsets_mapping=True)
        ids, in_completion = self._ended(encoded["input_ids"]), [x[1] > len(prompt) for x in encoded["offset_mapping"]]
        return Rendered(ids, np.arange(len(ids)) >= [*in_completion, True].index(True))

    def _ended(self, ids: list[int]) -> np.ndarray:
        end = self.tokenizer.eos_token_id
        return np.array(ids if end is None or ids[-1:] == [end] else [*ids, end], np.int32)

    def _chat(self, messages: list[Message], tools: Any, pictures: Sequence[ImageFile]) -> Rendered:
        if not self.tokenizer.chat_template:
            raise ConfigError("the model has no chat template; give one as data.chat_template, or use 'text' rows")
        chat = Chat(self.template, messages, tools)
        spans, expanded = chat.trained_spans(), self._expanded(chat.text, messages, pictures)
        if expanded:
            spans = [(expanded.moved(start), expanded.moved(end)) for start, end in spans]
        encoded = self._encode((expanded or chat).text, add_special_tokens=False, return_offsets_mapping=True)
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for start, end in spans:
            trained |= (ends > start) & (starts < end)
        images = expanded.placed(starts, ends) if expanded else ()
        return Rendered(np.array(encoded["input_ids"], np.int32), trained, chat.dropped(), images)

    def _expanded(self, text: str, messages: list[Message], pictures: Sequence[ImageFile]) -> Expanded | None:
        if self.processor is None or not pictures:
            return None
        # It would pass for an image that the template has left out.
        if any(self.processor.token in piece for x in messages for piece in x["content"].split(IMAGE)):
            raise reserved(self.processor.token)
        return Expanded(text, pictures, self.processor)

    def _encode(self, text: str, **settings: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DatumError(f"the text holds half of a surrogate pair, {text[error.start]!r}") from None
        return self.tokenizer(text, verbose=False, **settings)
