"""The `data` section of a config."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, SerializeAsAny, TypeAdapter

from jengine.data.formats import COLUMNS
from jengine.data.samples import Overlong, SampleSettings, Turns
from jengine.datum import Weighting
from jengine.errors import suggest
from jengine.recipes.config.fields import Count, Integer, Location, Positive, Section
from jengine.recipes.config.parse import parse_assignments


def _known(columns: dict[str, str | None]) -> dict[str, str | None]:
    for name in columns:
        if name not in COLUMNS:
            raise ValueError(f"write NAME: YOUR_COLUMN, where {name!r} is not a name ({suggest(name, COLUMNS)})")
    return columns


Columns = Annotated[dict[str, str | None], AfterValidator(_known)]


class SourceConfig(Section):
    path: Location
    weight: Positive | None = None
    columns: Columns | None = None


def _sources(value: Any) -> Path | list[SourceConfig]:
    """A path or a list of sources. pydantic's own union would report an error for each of the two."""
    # The command line passes data.train as text, even if it is a list.
    if isinstance(value, str) and value.startswith("[") and value.endswith("]") and not os.path.exists(value):
        [value] = parse_assignments([f"a list of files={value}"]).values()
    if not isinstance(value, list | tuple | dict):
        return TypeAdapter(Location).validate_python(value)
    items = [value] if isinstance(value, dict) else value
    entries = [dict(item) if isinstance(item, dict | SourceConfig) else {"path": item} for item in items]
    if unknown := [key for entry in entries for key in entry if key not in SourceConfig.model_fields]:
        raise ValueError(f"a source has no key {unknown[0]!r} ({suggest(unknown[0], SourceConfig.model_fields)})")
    sources = TypeAdapter(list[SourceConfig]).validate_python(entries)
    if len({source.weight is None for source in sources}) != 1:
        raise ValueError("expected one or more files, with a weight for each or for none")
    return sources


Sources = SerializeAsAny[Annotated[Path | list[SourceConfig], PlainValidator(_sources)]]


class RowConfig(Section):
    """How rows become Datums."""

    columns: Columns = Field(default_factory=dict)
    max_length: Annotated[Integer, Field(ge=2)] = SampleSettings.max_length
    max_pixels: Count | None = None
    overlong: Overlong = SampleSettings.overlong
    skip_broken: bool = SampleSettings.skip_broken
    weighting: Weighting = SampleSettings.weighting
    chat_template: Location | None = None
    template_args: dict[str, Any] = Field(default_factory=dict)
    turns: Turns = SampleSettings.turns

    def sample_settings(self, vocab_size: int | None, microbatch_tokens: int | None = None) -> SampleSettings:
        own = self.model_dump(include={"max_length", "overlong", "skip_broken", "weighting", "turns"})
        return SampleSettings(**own, vocab_size=vocab_size, microbatch_tokens=microbatch_tokens)


class DataConfig(RowConfig):
    train: Sources
    eval: Sources | None = None
    eval_share: Annotated[Positive, Field(lt=1)] | None = None


def listed(sources: Path | list[SourceConfig] | None) -> list[SourceConfig]:
    return [SourceConfig(path=sources)] if isinstance(sources, Path) else sources or []
