"""The text of a sampled reply, in pieces as its tokens come."""

from collections.abc import Sequence

from jengine.data.chat import Renderer


class Reply:
    """The pieces add up to the answer, which leaves out the stop token or string."""

    def __init__(self, renderer: Renderer, stop_strings: Sequence[str] = ()) -> None:
        self._renderer, self._stop_strings = renderer, stop_strings
        self.shown = ""

    def so_far(self, tokens: Sequence[int]) -> str:
        """What is now certain of an unfinished reply, after the earlier pieces."""
        if not self._renderer.template.is_past_reasoning(tokens):
            return ""
        # The last character may lack bytes, and a tokenizer may still join a space to what follows.
        text = self._before_stop(self._answer(tokens)).rstrip("\ufffd ")
        # The end may yet become a stop string.
        begun = (size for stop in self._stop_strings for size in range(len(stop)) if text.endswith(stop[:size]))
        text = text[: len(text) - max(begun, default=0)]
        return self._show(text) if text.startswith(self.shown) else ""

    def rest(self, tokens: Sequence[int], *, stopped: bool) -> str:
        """The last piece of a finished reply."""
        text = self._answer(tokens)
        if stopped and text == self._before_stop(text):
            text = self._answer(tokens[:-1])
        return self._show(self._before_stop(text))

    def _before_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self._stop_strings if stop in text), default=len(text))]

    def _answer(self, tokens: Sequence[int]) -> str:
        # Some models mark off their reasoning with special tokens alone, and it would run into the answer.
        start = self._renderer.template.answer_start(tokens)
        return self._renderer.tokenizer.decode(tokens[start:], skip_special_tokens=True)

    def _show(self, text: str) -> str:
        piece, self.shown = text.removeprefix(self.shown), text
        return piece
