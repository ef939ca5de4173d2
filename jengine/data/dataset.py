"""Data files as numbered rows, which are rendered when they are asked for.

A row goes through `readers` (a dict), `formats` (messages, text or ids), `chat` (tokens) and `samples` (Datums).
"""

import bisect
import contextlib
import copy
import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from jengine.data.chat import Renderer
from jengine.data.column_report import ColumnReport
from jengine.data.fields import plain_name
from jengine.data.formats import ParsedRow, parse_row
from jengine.data.images import find_image
from jengine.data.labels import take_label
from jengine.data.placeholders import ImageSpan
from jengine.data.readers.rows import ChosenRows, Row, RowLocation, Rows, Spool
from jengine.data.rendered import Rendered
from jengine.data.samples import Note, Sample, SampleSettings, with_label
from jengine.data.sources import find_files, is_hub, open_rows
from jengine.datum import Datum
from jengine.errors import ConfigError, DatumError


class Source(NamedTuple):
    """A file, a glob or a Hub data set."""

    path: Path
    columns: Mapping[str, str] = MappingProxyType({})
    hidden: frozenset[str] = frozenset()  # Columns that no sample is made from.

    @classmethod
    def of(cls, path: Path, columns: Mapping[str, str | None]) -> "Source":
        """From `data.columns`, where a null hides the column of that name, unless another name maps it."""
        mapped = {name: column for name, column in columns.items() if column is not None}
        return cls(path, mapped, frozenset(columns.keys() - mapped.keys() - set(map(plain_name, mapped.values()))))


class RowResult(NamedTuple):
    sample: Sample | None  # None if it is skipped.
    notes: list[Note]
    images: Sequence[Sequence[ImageSpan]] = ()  # A list for each Datum.


class Dataset:
    """Holds only an index. The rows of all sources are numbered together, from 0."""

    def __init__(
        self,
        sources: Sequence[Source],
        renderer: Renderer,
        settings: SampleSettings,
        files: Sequence[Sequence[Rows]] | None = None,
    ) -> None:
        """`files` has the open files of each source. By default, the sources' paths are opened."""
        self.sources = sources
        self.settings = settings
        self.vision = renderer.processor is not None
        self.tokenizer = renderer.tokenizer
        self._renderer = renderer
        if files is None:
            spool = Spool()
            files = [[open_rows(path, spool) for path in find_files(source.path)] for source in sources]
        self._reports = {source.path: ColumnReport(str(source.path)) for source in sources}
        self._index(files)

    def _index(self, files: Sequence[Sequence[Rows]]) -> None:
        self._by_source = files
        self._files = [(rows, source) for source, own in zip(self.sources, files, strict=True) for rows in own]
        self.file_names = [rows.name for rows, _ in self._files]
        self.file_spans = _spans(len(rows) for rows, _ in self._files)
        self.source_spans = _spans(sum(map(len, own)) for own in files)
        self.size = sum(rows.size for rows, _ in self._files)
        self.checksum = zlib.crc32(np.array([rows.checksum for rows, _ in self._files], np.uint32).tobytes())
        # The number of the first row that was read, and whether it is a preference pair. All others must match it.
        self._first: tuple[int, bool] | None = None

    def __len__(self) -> int:
        return self.source_spans[-1].stop

    def __getitem__(self, number: int) -> RowResult:
        return self.piece(number, 0)

    def piece(self, number: int, piece: int, *, pixels: bool = True) -> RowResult:
        """One of the samples of a row."""
        results = self.without_pixels(number)
        result = results[min(piece, len(results) - 1)]
        return self.with_pixels(number, result) if pixels else result

    def with_pixels(self, number: int, result: RowResult) -> RowResult:
        if result.sample is None:
            return result
        try:
            return result._replace(sample=tuple(map(self._with_pixels, result.sample, result.images)))
        except DatumError as error:
            return self._skip_or_raise(number, error)

    def without_pixels(self, number: int) -> list[RowResult]:
        """One result, or several if the row is split. Images are checked and measured, but their pixels left out."""
        settings = self.settings
        try:
            examples = self._examples(number)
            if reason := _reason_not_to_train(examples[0]):
                return [RowResult(None, [Note(f"skipped, as {reason}")])]
            rendered, unread = self._render(examples)
        except DatumError as error:
            return [self._skip_or_raise(number, error)]
        weight = examples[0].get("weight", 1.0)
        try:
            results = [self._result(piece, weight) for parts in rendered for piece in settings.by_length(parts)]
        except DatumError as error:
            raise DatumError(f"{self.location(number)}: {error}") from None
        if settings.labelled:
            results = [_with_label(result, examples[0]["desirable"]) for result in results]
        if weight != 1 and examples[0]["weight column"] == "weight":  # That name may mean something else.
            results[0].notes.append(Note("its targets are scaled by its column 'weight'"))
        if unread:
            note = Note(f"its last turns are skipped, as they lie past max_length={settings.max_length}")
            results.append(RowResult(None, [note]))
        return results

    def _render(self, examples: list[Row]) -> tuple[list[list[Rendered]], bool]:
        """The parts of each sample, and whether later ones were left out."""
        settings, rendered = self.settings, list[list[Rendered]]()
        for group in settings.by_turns(examples):
            # A turn's prompt holds all earlier turns. If one starts far past the limit, so do the rest.
            if rendered and _first_target(rendered[-1][0]) > 2 * settings.max_length:
                return rendered, True
            rendered.append([self._renderer(example, settings.wanted_tokens(example)) for example in group])
            settings.check_ids(rendered[-1])
        return rendered, False

    def _result(self, parts: list[Rendered], weight: float) -> RowResult:
        sample, notes = self.settings.apply(parts, weight)
        if sample is None:
            return RowResult(None, notes)
        # A cut may have dropped some images.
        images = [
            [image for image in part.images if image.span.stop <= len(datum.model_inputs["input_ids"])]
            for part, datum in zip(parts, sample, strict=True)
        ]
        return RowResult(sample, notes, images)

    def log_columns(self) -> None:
        """Name what the rows that were read so far hold and nothing reads, unless it has been named."""
        for report in self._reports.values():
            report.log()

    def hold_out(self, share: float) -> tuple["Dataset", "Dataset"]:
        """The rows that remain, and this share of each source's rows, drawn with a fixed seed."""
        held = np.zeros(len(self), bool)
        for source, span in zip(self.sources, self.source_spans, strict=True):
            count = max(round(share * len(span)), 1)
            if count >= len(span):
                raise ConfigError(f"data.eval_share={share} leaves none of the {len(span)} row(s) of {source.path}")
            # NumPy promises that RandomState's stream never changes, and a resumed run must hold out the same rows.
            held[span.start + np.random.RandomState(0).permutation(len(span))[:count]] = True
        return self._only(~held), self._only(held)

    def _only(self, wanted: np.ndarray) -> "Dataset":
        by_file = (np.flatnonzero(wanted[span.start : span.stop]) for span in self.file_spans)
        files = [[ChosenRows(rows, next(by_file)) for rows in own] for own in self._by_source]
        dataset = copy.copy(self)
        dataset._index(files)  # noqa: SLF001
        return dataset

    def check_format(self, number: int) -> None:
        """Finds most of what can be wrong with a row, much faster than rendering it."""
        try:
            for example in self._examples(number):
                for image in example.get("images", ()):
                    image.check_header()
        except DatumError as error:
            self._skip_or_raise(number, error)

    def columns(self, number: int) -> set[str]:
        rows, _, index = self._locate(number)
        with contextlib.suppress(DatumError):
            return set(map(plain_name, rows[index]))
        return set()

    def location(self, number: int) -> RowLocation:
        rows, _, index = self._locate(number)
        return rows.location(index)

    def _skip_or_raise(self, number: int, error: DatumError) -> RowResult:
        if not self.settings.skip_broken:
            raise DatumError(f"{self.location(number)}: {error} (data.skip_broken=true skips such rows)") from None
        # The note must be valid UTF-8, because it may be sent to other processes.
        return RowResult(None, [Note("skipped as broken", cause=str(error).encode(errors="replace").decode())])

    def _with_pixels(self, datum: Datum, images: Sequence[ImageSpan]) -> Datum:
        if self._renderer.processor is None or not images:
            return datum
        pixels = self._renderer.processor.inputs([image.file.load() for image in images])
        return dataclasses.replace(datum, model_inputs={**datum.model_inputs, **pixels})

    def _examples(self, number: int) -> list[Row]:
        rows, source, index = self._locate(number)
        try:
            given = rows[index]
            if source.hidden:
                given = {key: x for key, x in given.items() if plain_name(key) not in source.hidden}
            examples, read, passed_over = self._parse(given, source.columns)
        except RecursionError:
            raise DatumError("nested too deeply") from None
        self._check_like_first(number, is_pair=len(examples) == 2)
        for example in examples:
            self._reports[source.path].add(read, [*passed_over, *self._renderer.unread(example)])
            if "images" in example:
                folder = Path() if is_hub(rows.name) else Path(rows.name).parent
                example["images"] = [find_image(image, n, folder) for n, image in enumerate(example["images"], 1)]
        return examples

    def _parse(self, given: Row, columns: Mapping[str, str]) -> ParsedRow:
        if not self.settings.labelled:
            return parse_row(given, columns, vision=self.vision)
        rest, desirable = take_label(given, columns)
        examples, read, passed_over = parse_row(rest, columns, vision=self.vision, labelled=True)
        read |= {plain_name(key) for key in given.keys() - rest.keys()}
        return ParsedRow([example | {"desirable": desirable} for example in examples], read, passed_over)

    def _check_like_first(self, number: int, *, is_pair: bool) -> None:
        self._first = self._first or (number, is_pair)
        first, first_is_pair = self._first
        if is_pair != first_is_pair:
            pair, single = map(self.location, (number, first) if is_pair else (first, number))
            names = [f"{x.unit} {x.number}" if pair.file == single.file else str(x) for x in (pair, single)]
            raise DatumError(f"the data holds preference pairs, as {names[0]}, or not, as {names[1]}")

    def _locate(self, number: int) -> tuple[Rows, Source, int]:
        file = bisect.bisect_right(self.file_spans, number, key=lambda span: span.stop)
        return *self._files[file], number - self.file_spans[file].start


def _reason_not_to_train(example: Row) -> str | None:
    if column := example.get("labelled false"):
        return f"its column {column!r} is false; loss.name=kto learns from such rows, or rename the column"
    return "its weight is 0" if example.get("weight") == 0 else None


def _with_label(result: RowResult, desirable: bool) -> RowResult:
    return result._replace(sample=result.sample and tuple(with_label(datum, desirable) for datum in result.sample))


def _first_target(part: Rendered) -> int:
    return int(np.argmax(part.trained > 0)) if part.complete or part.trained.any() else len(part.tokens)


def _spans(sizes: Iterable[int]) -> list[range]:
    """Consecutive ranges of these sizes."""
    return [range(start, stop) for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
