"""Rows that hold only a prompt, for the model to answer in RL."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jengine.data import spellings
from jengine.data.chat import Renderer
from jengine.data.dataset import Dataset, Source
from jengine.data.fields import Fields, plain_name
from jengine.data.formats import ParsedRow, checked_cells, renamed, take_template_args
from jengine.data.image_markers import with_images
from jengine.data.messages import Message, check_messages
from jengine.data.prompts import only, take_chat, take_prompt, take_turns_before, untrained
from jengine.data.readers.rows import Row
from jengine.data.samples import Overlong, SampleSettings
from jengine.data.tools import check_tools
from jengine.errors import DatumError

_SYSTEM_ROLES = ("system", "developer")


class PromptDataset(Dataset):
    """A row's sample is its prompt, and then an end token as the only target: the reply is still empty.

    So whatever checks, counts or shows samples also takes prompts.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        renderer: Renderer,
        settings: SampleSettings,
        system_prompt: str | None = None,
        tools: Any = None,
        check: Callable[[Row], object] | None = None,
    ) -> None:
        """`system_prompt` and `tools` are for the rows that have none. A row for which `check` raises is broken."""
        # A prompt that is cut asks something else.
        overlong: Overlong = "error" if settings.overlong == "error" else "skip"
        super().__init__(sources, renderer, dataclasses.replace(settings, overlong=overlong, turns="all"))
        self._system_prompt = system_prompt
        self._tools = check_tools(tools)
        self._check = check

    def row(self, number: int) -> Row:
        """As the file has it, and also under the names of `data.columns`."""
        rows, source, index = self._locate(number)
        row = rows[index]
        cells = {plain_name(key): value for key, value in row.items()}
        return row | {name: cells[plain_name(x)] for name, x in source.columns.items() if plain_name(x) in cells}

    def example(self, number: int) -> Row:
        """Its `messages`, `tools` and any `template_args`."""
        return self._examples(number)[0]

    def _examples(self, number: int) -> list[Row]:
        examples = super()._examples(number)
        if self._check is not None:
            self._check(self.row(number))
        return examples

    def _parse(self, given: Row, columns: Mapping[str, str]) -> ParsedRow:
        cells = checked_cells(given)
        # A reply's column is only for the reward, so mapping it must not hide the chat.
        mapped = {name: plain_name(x) for name, x in columns.items() if name not in spellings.REPLIES}
        row = Fields(renamed(cells, {name: column for name, column in mapped.items() if column in cells}))
        example = take_chat(row, untrained(_take_messages(row, given)))
        if self._system_prompt and example["messages"][0]["role"] not in _SYSTEM_ROLES:
            example["messages"].insert(0, {"role": "system", "content": self._system_prompt})
        example["tools"] = example["tools"] or self._tools
        example = with_images(example, row, vision=self.vision)
        # The reward may read any column, so none is reported as passed over.
        return ParsedRow([example | take_template_args(row, [example]) | {"unanswered": True}], set(), set())


def _take_messages(row: Fields, given: Row) -> list[Message]:
    key = only(row, spellings.CHATS)
    messages = check_messages(row.take(key), key) if key else []
    if (not messages or messages[-1]["role"] == "assistant") and (prompt := take_prompt(row)) is not None:
        key, messages = "prompt", _in_context(take_turns_before(row, prompt), messages)
    if not messages:
        raise DatumError(
            f"expected a 'prompt', or 'messages' that end with the user, got {given!r:.200}; "
            "data.columns maps other names"
        )
    if (role := messages[-1]["role"]) not in ("user", "tool"):
        raise DatumError(f"{key}: with rl.reward the model writes the reply, so expected the user last, got the {role}")
    return messages


def _in_context(prompt: list[Message], chat: list[Message]) -> list[Message]:
    """A row may also have its prompt as an answered chat. The prompt keeps what comes before it there."""
    turns = [(x["role"], x["content"]) for x in chat]
    if len(prompt) == 1 and (turn := (prompt[0]["role"], prompt[0]["content"])) in turns:
        return chat[: len(turns) - turns[::-1].index(turn)]
    if not prompt or prompt[0]["role"] in _SYSTEM_ROLES:
        return prompt
    return [*itertools.takewhile(lambda x: x["role"] in _SYSTEM_ROLES, chat), *prompt]
