"""Collate rollouts into batches of one shape, so that lengths which drift during a run compile nothing."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jengine.batching.batch import Batch
from jengine.batching.shared import SharedDatums
from jengine.datum import Datum
from jengine.engine.engine import Engine
from jengine.errors import DatumError


class OneShape:
    """The shape depends on the settings alone, never on earlier steps, so that a resumed run rounds alike."""

    def __init__(self, engine: Engine, count: int, shortest: int, longest: int) -> None:
        """For about `count` Datums at a time, with lengths between these two."""
        self._engine = engine
        # The short ones make room for many Datums in a micro-batch.
        self._lengths = [*np.linspace(longest, shortest, count).astype(int).tolist(), *[shortest] * count]
        self._like: dict[frozenset[str], Batch] = {}  # By the model's inputs, since a blank Datum has no routes.

    def __call__(self, datums: list[Datum]) -> list[Batch]:
        """One batch, or several if they overfill it. All processes pass the same Datums."""
        lengths = [_length(datum) for datum in datums]
        media = self._engine.model.architecture.vision.media
        found = [media.read(x.model_inputs["input_ids"], x.model_inputs) if media else None for x in datums]
        image_tokens = [0 if x is None else len(x.places) for x in found]
        shared = SharedDatums(lengths, lambda numbers: [datums[n] for n in numbers], datums[0], image_tokens)
        if any(image_tokens) or max(lengths) > self._lengths[0]:  # These take the engine's own few shapes.
            return [self._engine.collate(shared)]
        if (names := frozenset(datums[0].model_inputs)) not in self._like:
            self._like[names] = self._engine.collate(_stand_ins(datums[0], self._lengths))
        try:
            return [self._engine.collate(shared, self._like[names])]
        except DatumError:
            if len(datums) == 1:
                raise
        return [*self(datums[: len(datums) // 2]), *self(datums[len(datums) // 2 :])]


def _length(datum: Datum) -> int:
    return len(datum.model_inputs["input_ids"])


def _stand_ins(example: Datum, lengths: Sequence[int]) -> SharedDatums:
    """Datums with the example's inputs, all of which have a value for each token."""

    def resized(number: int) -> Datum:
        model_inputs, loss_fn_inputs = (
            {name: np.resize(x, (lengths[number], *x.shape[1:])) for name, x in inputs.items()}
            for inputs in (example.model_inputs, example.loss_fn_inputs)
        )
        return dataclasses.replace(example, model_inputs=model_inputs, loss_fn_inputs=loss_fn_inputs)

    return SharedDatums(lengths, lambda numbers: list(map(resized, numbers)), example)
