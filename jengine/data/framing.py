"""Recognise text that already has what the chat template would put around it."""

from typing import Any

from jengine.data.messages import Message
from jengine.data.template import Template


class Framing:
    def __init__(self, template: Template, tokenizer: Any) -> None:
        self.end_tokens: tuple[str, ...] = tuple(filter(None, (template.closer, tokenizer.eos_token)))
        self._bos = tokenizer.bos_token or ""
        self._adds_bos = template.opening.startswith(self._bos) and self._bos not in template.header
        # Only its first characters, since a default system prompt may follow them.
        self._opening = template.opening.removeprefix(self._bos).lstrip()[:4]
        self._header = template.header
        own_header = template.header.removeprefix(template.closer or "").lstrip()
        # A header of plain words, such as "Answer:", may well be how a reply begins.
        self._reply_header = own_header if own_header.startswith(template.added_tokens) else ""

    def is_rendered(self, text: str) -> bool:
        """Whether the text begins as a rendered chat does, and has the header of a reply."""
        opens = text.lstrip().removeprefix(self._bos).lstrip().startswith(self._opening)
        return bool(self._header and self._opening) and opens and self._header in text

    def rendered_exchange(self, messages: list[Message]) -> tuple[str, str] | None:
        """The prompt and the reply, if these are one exchange of text that has been through the template."""
        if [x["role"] for x in messages] != ["user", "assistant"] or messages[1].keys() & {"tool_calls", "reasoning"}:
            return None
        prompt, reply = (message["content"] for message in messages)
        if self._reply_header and reply.startswith(self._reply_header):
            text = reply.removeprefix(self._reply_header).lstrip("\n")
            prompt, reply = prompt + reply[: len(reply) - len(text)], text
        return (prompt, reply) if self.is_rendered(prompt) else None

    def unframed(self, message: Message) -> Message:
        """Without the BOS, the header and the end token that the template is about to add."""
        content = message["content"]
        if self._adds_bos:
            content = content.removeprefix(self._bos)
        if message["role"] == "assistant":
            if self._reply_header and content.startswith(self._reply_header):
                content = content.removeprefix(self._reply_header).lstrip("\n")
            if end_token := next(filter(content.rstrip().endswith, self.end_tokens), None):
                content = content.rstrip().removesuffix(end_token)
        return message | {"content": content}
