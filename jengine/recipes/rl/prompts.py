"""The prompts of the training data, or of the held-out data, each with its row."""

import contextlib
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import numpy as np

from jengine.data.dataset import RowResult
from jengine.data.prefetch import prefetch_batches
from jengine.data.prompt_rows import PromptDataset
from jengine.data.readers.rows import Row, RowLocation
from jengine.recipes.split import Split, notes_of


class Prompt(NamedTuple):
    number: int  # Of its row, among those of all files.
    location: RowLocation
    row: Row
    example: Row  # Its messages, tools and arguments for the chat template.
    model_inputs: dict[str, np.ndarray]  # `input_ids`, and any images.


class PromptSplit(Split):
    """Every process reads every prompt, since all of them sample together."""

    _dataset: PromptDataset
    _edits_are_refused = False  # A reward may fail on any row, and mending that row must not lose the run.

    def read(self, batches: Iterable[list[int]]) -> Generator[Any, None, None]:
        """A list of Prompts for each batch. It is empty if all the rows are skipped."""
        with contextlib.closing(prefetch_batches(self._rendered, batches, images=self.has_images)) as futures:
            for results in (future.result() for future in futures):
                self._count(notes_of(results))
                yield [self._prompt(number, result) for number, result in results if result.sample is not None]

    def _rendered(self, index: int) -> tuple[int, RowResult]:
        if self._in_memory:
            return self._checked_rows[index][0], RowResult(self.checked[index], [])
        return self._render(index)

    def _prompt(self, number: int, result: RowResult) -> Prompt:
        assert result.sample is not None
        dataset, inputs = self._dataset, dict(result.sample[0].model_inputs)
        return Prompt(number, dataset.location(number), dataset.row(number), dataset.example(number), inputs)
