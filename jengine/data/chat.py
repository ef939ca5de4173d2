"""Turn an example into tokens, and find those that the assistant wrote."""

import datetime
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jengine.data.images import ImageFile, Processor
from jengine.data.messages import IMAGE, Message
from jengine.data.placeholders import ExpandedText, ImageSpan, reserved_token_error
from jengine.data.template import Chat, Template
from jengine.errors import ConfigError, DatumError


class Rendered(NamedTuple):
    tokens: np.ndarray
    trained: np.ndarray  # A flag or a weight for each token.
    dropped: Collection[str] = ()  # What the chat template left out.
    images: Sequence[ImageSpan] = ()


class Renderer:
    def __init__(self, tokenizer: Any, processor: Processor | None = None, date: datetime.date | None = None) -> None:
        self.tokenizer = tokenizer
        self.processor = processor
        self.template = Template(tokenizer, date or datetime.date.today(), vision=processor is not None)
        self.end_of_turn = self.template.end_of_turn
        tokens = (processor.token, processor.video_token) if processor else ()
        vocabulary = tokenizer.get_added_vocab()
        self._placeholders = {token: vocabulary[token] for token in filter(None, tokens) if token in vocabulary}

    def __call__(self, example: dict[str, Any]) -> Rendered:
        """`example` comes from `formats.examples_of`, with an `ImageFile` for each of its `images`."""
        rendered = self._render(example)
        is_text = np.ones(len(rendered.tokens), bool)
        for image in rendered.images:
            is_text[image.span] = False
        for token, token_id in self._placeholders.items():
            if token_id in rendered.tokens[is_text]:
                raise reserved_token_error(token)
        return rendered._replace(trained=rendered.trained * is_text)

    def _render(self, example: dict[str, Any]) -> Rendered:
        if "tokens" in example:
            return Rendered(example["tokens"], example["weights"])
        if "text" in example:
            return self._text(example["text"])
        if "plain" in example and not self.tokenizer.chat_template:
            return self._continuation(*example["plain"])
        return self._chat(example["messages"], example.get("tools"), example.get("images", ()))

    def prompt(self, messages: list[Message]) -> list[int]:
        """The ids that a server would give the model to write the next turn."""
        text = self.template.render(messages, None, prompt=True)
        return self._encode(text, add_special_tokens=False)["input_ids"]

    def _text(self, text: str) -> Rendered:
        ids = self._with_eos(self._encode(text, add_special_tokens=True)["input_ids"])
        return Rendered(ids, np.full(len(ids), bool(text.strip())))

    def _continuation(self, prompt: str, completion: str) -> Rendered:
        encoded = self._encode(prompt + completion, add_special_tokens=True, return_offsets_mapping=True)
        ids, offsets = self._with_eos(encoded["input_ids"]), encoded["offset_mapping"]
        first_trained = next((index for index, (_, end) in enumerate(offsets) if end > len(prompt)), len(offsets))
        return Rendered(ids, np.arange(len(ids)) >= first_trained)

    def _with_eos(self, ids: list[int]) -> np.ndarray:
        eos = self.tokenizer.eos_token_id
        return np.array(ids if eos is None or ids[-1:] == [eos] else [*ids, eos], np.int32)

    def _chat(self, messages: list[Message], tools: Any, images: Sequence[ImageFile]) -> Rendered:
        if not self.tokenizer.chat_template:
            raise ConfigError("the model has no chat template; give one as data.chat_template, or use 'text' rows")
        chat = Chat(self.template, messages, tools)
        spans = chat.trained_spans()
        expanded = self._expand_images(chat.text, messages, images)
        if expanded:
            spans = [(expanded.shift(start), expanded.shift(end)) for start, end in spans]
        encoded = self._encode((expanded or chat).text, add_special_tokens=False, return_offsets_mapping=True)
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for start, end in spans:
            trained |= (ends > start) & (starts < end)
        image_spans = expanded.image_spans(starts, ends) if expanded else ()
        return Rendered(np.array(encoded["input_ids"], np.int32), trained, chat.dropped(), image_spans)

    def _expand_images(self, text: str, messages: list[Message], images: Sequence[ImageFile]) -> ExpandedText | None:
        if self.processor is None or not images:
            return None
        # A placeholder in a message's text could be mistaken for an image that the template left out.
        if any(self.processor.token in piece for x in messages for piece in x["content"].split(IMAGE)):
            raise reserved_token_error(self.processor.token)
        return ExpandedText(text, images, self.processor)

    def _encode(self, text: str, **settings: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DatumError(f"the text holds half of a surrogate pair, {text[error.start]!r}") from None
        return self.tokenizer(text, verbose=False, **settings)
