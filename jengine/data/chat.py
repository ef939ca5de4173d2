"""Turn an example into tokens, and find those that the assistant wrote."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from jengine.errors import ConfigError, DatumError
from jengine.io.tokenizer import end_of_turn

Messages = list[dict[str, Any]]
_STAND_IN = {"role": "assistant", "content": "\ue000jengine\ue000"}


class Rendered(NamedTuple):
    tokens: np.ndarray
    trained: np.ndarray  # Whether each token is, or its weight.
    dropped: Collection[str] = ()


class Renderer:
    """A chat is rendered whole, as a server would render it, because a template may depend on the history."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.end_of_turn = end_of_turn(tokenizer)
        self._closer = None if self.end_of_turn is None else tokenizer.convert_ids_to_tokens(self.end_of_turn)

    def __call__(self, example: dict[str, Any]) -> Rendered:
        """`example` comes from `forms.examples_of`."""
        if "tokens" in example:
            return Rendered(example["tokens"], example["weights"])
        if "text" in example:
            return self._text(example["text"])
        if "plain" in example and not self.tokenizer.chat_template:
            return self._continuation(*example["plain"])
        return self._chat(example["messages"], example.get("tools"))

    def prompt(self, messages: Messages) -> list[int]:
        """What a server gives the model, for it to write the next turn."""
        return self._encode(self._render(messages, None, prompt=True), add_special_tokens=False)["input_ids"]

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

    def _chat(self, messages: Messages, tools: Any) -> Rendered:
        if not self.tokenizer.chat_template:
            raise ConfigError("the model has no chat template; give one as data.chat_template, or use 'text' rows")
        text = self._render(messages, tools)
        encoded = self._encode(text, add_special_tokens=False, return_offsets_mapping=True)
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or not message.get("weight", 1):
                continue
            start = self._start(messages, tools, index, text)
            end = self._end(messages, tools, index, text, start)
            trained |= (ends > start) & (starts < end)
        return Rendered(np.array(encoded["input_ids"], np.int32), trained, self._dropped(messages, tools, text))

    def _dropped(self, messages: Messages, tools: Any, text: str) -> set[str]:
        """What the template leaves out. Losing a tool call is an error, as the turn would teach not to make it."""
        dropped = {"tools"} if tools and self._same_without(text, messages, None) else set()
        for index, message in enumerate(messages):
            without = [
                *messages[:index],
                {k: v for k, v in message.items() if k != "tool_calls"},
                *messages[index + 1 :],
            ]
            if message.get("tool_calls") and self._same_without(text, without, tools):
                raise DatumError(f"messages[{index}].tool_calls: the chat template does not render tool calls")
        squeezed = "".join(text.split())  # Templates may change whitespace, and may quote a tool's result.
        return dropped | {
            f"{message['role']} {key}"
            for message in messages
            for key in ("content", "reasoning_content")
            if message["role"] != "tool" and "".join(str(message.get(key, "")).split()) not in squeezed
        }

    def _same_without(self, text: str, messages: Messages, tools: Any) -> bool:
        try:
            return self._render(messages, tools) == text
        except DatumError:  # The template needs what was taken out, so it reads it.
            return False

    def _start(self, messages: Messages, tools: Any, index: int, text: str) -> int:
        """Where an assistant turn begins: after the prompt that a server would send, or failing that its header."""
        if index:
            prompt = self._render(messages[:index], tools, prompt=True)
            if text.startswith(prompt) and prompt != self._render(messages[:index], tools):
                return len(prompt)
        replaced = self._render([*messages[:index], _STAND_IN, *messages[index + 1 :]], tools)
        before, found, _ = replaced.partition(_STAND_IN["content"])
        if not found:
            raise DatumError(f"messages[{index}]: the chat template leaves this assistant turn out")
        return next((at for at, (a, b) in enumerate(zip(before, text, strict=False)) if a != b), len(before))

    def _end(self, messages: Messages, tools: Any, index: int, text: str, start: int) -> int:
        """Where an assistant turn ends: after its closing token, and before the whitespace that follows."""
        as_last = self._render(messages[: index + 1], tools)
        if text.startswith(as_last):
            if self._closer is None:
                return len(as_last)
            at = as_last.rfind(self._closer, start)
            return len(as_last.rstrip()) if at < 0 else at + len(self._closer)
        # The template rewrites a turn once others follow it, so only the closing token can tell.
        closer, end = self._closer_of(as_last, messages[:index], tools), start
        for _ in range(1 + messages[index]["content"].count(closer) if closer else 1):
            if closer is None or (at := text.find(closer, end)) < 0:
                raise DatumError(f"messages[{index}]: cannot tell where the chat template ends this assistant turn")
            end = at + len(closer)
        return end

    def _closer_of(self, as_last: str, history: Messages, tools: Any) -> str | None:
        """The token that closes the last turn of `as_last`. A tool call may have one of its own."""
        if as_last.endswith(self._render([*history, _STAND_IN], tools).partition(_STAND_IN["content"])[2]):
            return self._closer
        return next(filter(as_last.rstrip().endswith, self.tokenizer.get_added_vocab()), None)

    def _render(self, messages: Messages, tools: Any, *, prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # A template is a program, and may refuse a chat in any way.
            raise DatumError(f"the chat template refuses these messages: {error}") from None

    def _encode(self, text: str, **settings: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DatumError(f"the text holds half of a surrogate pair, {text[error.start]!r}") from None
        return self.tokenizer(text, verbose=False, **settings)
