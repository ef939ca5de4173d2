"""Data files as numbered rows, which are rendered when they are asked for."""

import bisect
import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from jengine.data.chat import Renderer
from jengine.data.formats import examples_of, names_in
from jengine.data.images import find_image
from jengine.data.placeholders import ImageSpan
from jengine.data.readers.records import Row, Rows, Spool
from jengine.data.samples import Note, Sample, SampleSettings
from jengine.data.skip_counts import RowLocation
from jengine.data.sources import HUB, find_files, open_rows
from jengine.datum import Datum
from jengine.errors import DatumError

_ADVICE = " (data.skip_broken=true skips such rows)"


class Source(NamedTuple):
    """A file, a glob or a Hub data set."""

    path: Path
    columns: Mapping[str, str] = MappingProxyType({})


class RowResult(NamedTuple):
    sample: Sample | None
    notes: list[Note]
    images: Sequence[Sequence[ImageSpan]] = ()  # Those of each Datum.


class Dataset:
    """Holds only an index. The rows of all sources are numbered together, from 0."""

    def __init__(self, sources: Sequence[Source], renderer: Renderer, rules: SampleSettings) -> None:
        self.sources, self.settings, self._renderer = sources, rules, renderer
        self.vision, spool = renderer.processor is not None, Spool()
        files = [[open_rows(path, spool) for path in find_files(source.path)] for source in sources]
        self._files = [(rows, source) for source, own in zip(sources, files, strict=True) for rows in own]
        self.file_spans = _spans([len(rows) for rows, _ in self._files])
        self.source_spans = _spans([sum(map(len, own)) for own in files])
        self.size = sum(rows.size for rows, _ in self._files)
        self.checksum = zlib.crc32(np.array([rows.checksum for rows, _ in self._files], np.uint32).tobytes())
        # The first row that can be read decides whether all are pairs.
        self._first: tuple[int, bool] | None = None

    def __len__(self) -> int:
        return self.source_spans[-1].stop

    def __getitem__(self, number: int) -> RowResult:
        outcome = self.without_pixels(number)
        if outcome.sample is None or not any(outcome.images):
            return outcome
        with self._blaming(number):
            try:
                return outcome._replace(sample=tuple(map(self._with_pixels, outcome.sample, outcome.images)))
            except DatumError as error:
                return self._broken(error)

    def without_pixels(self, number: int) -> RowResult:
        """The row without its pixels, which would take most of the time and the memory. Its images are checked."""
        with self._blaming(number):
            try:
                parts = [self._renderer(example) for example in self._examples(number)]
                self.settings.check_ids(parts)
            except DatumError as error:
                return self._broken(error)
            sample, notes = self.settings.apply(parts)
        ends = [len(datum.model_inputs["input_ids"]) for datum in sample or ()]
        images = [[x for x in part.images if x.span.stop <= end] for part, end in zip(parts, ends, strict=False)]
        return RowResult(sample, notes, images)

    def check_form(self, number: int) -> None:
        """Finds most of what can be wrong with a row, in a small share of the time that rendering takes."""
        with self._blaming(number, _ADVICE):
            for example in self._examples(number):
                for picture in example.get("images", ()):
                    picture.check_header()

    def columns(self, number: int) -> set[str]:
        rows, _, index = self._locate(number)
        with contextlib.suppress(DatumError):
            return names_in(rows[index])
        return set()

    def location(self, number: int) -> RowLocation:
        rows, _, index = self._locate(number)
        return RowLocation(rows.name, *rows.location(index))

    def _broken(self, error: DatumError) -> RowResult:
        if not self.settings.skip_broken:
            raise DatumError(f"{error}{_ADVICE}") from None
        # A note may be sent to other processes, as UTF-8.
        return RowResult(None, [Note("skipped as broken", 0, str(error).encode(errors="replace").decode())])

    def _with_pixels(self, datum: Datum, images: Sequence[ImageSpan]) -> Datum:
        if (processor := self._renderer.processor) is None or not images:
            return datum
        pixels = processor.inputs([image.file.load() for image in images])
        return dataclasses.replace(datum, model_inputs={**datum.model_inputs, **pixels})

    def _examples(self, number: int) -> list[Row]:
        rows, source, index = self._locate(number)
        try:
            examples = examples_of(rows[index], source.columns, vision=self.vision)
        except RecursionError:
            raise DatumError("nested too deeply") from None
        first, pairs = self._first = self._first or (number, len(examples) == 2)
        if pairs != (len(examples) == 2):
            paired, single = map(self.location, (first, number) if pairs else (number, first))
            names = [f"{x.unit} {x.number}" if paired.file == single.file else str(x) for x in (paired, single)]
            raise DatumError(f"the data holds preference pairs, as {names[0]}, or not, as {names[1]}")
        for example in (example for example in examples if "images" in example):
            folder = Path() if rows.name.startswith(HUB) else Path(rows.name).parent
            example["images"] = [find_image(x, at, folder) for at, x in enumerate(example["images"], 1)]
        return examples

    def _locate(self, number: int) -> tuple[Rows, Source, int]:
        at = bisect.bisect_right(self.file_spans, number, key=lambda span: span.stop)
        return *self._files[at], number - self.file_spans[at].start

    @contextlib.contextmanager
    def _blaming(self, number: int, advice: str = "") -> Iterator[None]:
        try:
            yield
        except DatumError as error:
            raise DatumError(f"{self.location(number)}: {error}{advice}") from None


def _spans(sizes: list[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
