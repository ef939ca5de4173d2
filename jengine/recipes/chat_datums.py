"""Rows to Datums, for a training loop of one's own."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic

from jengine.data.dataset import Dataset, RowResult, Source
from jengine.data.preflight import preflight
from jengine.data.readers.rows import GivenRows
from jengine.datum import Datum
from jengine.errors import ConfigError, DatumError, suggest
from jengine.io.companions import model_tokenizer
from jengine.model import Model
from jengine.recipes.config.data import RowConfig
from jengine.recipes.renderer import folder_renderer, model_renderer


def chat_datums(
    model: Model | str | os.PathLike[str], rows: Iterable[Mapping[str, Any]], **data_settings: Any
) -> list[Datum]:
    """The Datums that `jengine train` would make of these rows, with a weight on what the assistant wrote.

    Args:
        model: What `load_model` returned, or a Hub name or a folder, whose weights are not read.
        rows: Dicts in any form that a data file may have. The path of an image is relative to the working folder.
        **data_settings: Keys of a config's `data` section: `max_length`, `overlong`, `turns`, `template_args`,
            `chat_template`, `columns`, `weighting`, `max_pixels` and `skip_broken`.

    Returns:
        The Datums, in the rows' order. A skipped row gives none, and the log names it. A preference pair gives its
        chosen and then its rejected side.

    Raises:
        DatumError: If a row is broken, or none can be trained on.
        ConfigError: If a setting is unknown or wrong.
    """
    config = _checked(data_settings)
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise DatumError(f"rows: expected a list of dicts, got {rows!r:.80}")
    vocab_size: int | None
    if isinstance(model, Model):
        renderer = model_renderer(model, config, model_tokenizer(model, config.chat_template))
        vocab_size = model.architecture.sizes.vocab_size
    else:
        renderer, vocab_size = folder_renderer(model, config)
    if not (given := GivenRows(list(rows))):
        return []
    dataset = Dataset(
        [Source.of(Path(given.name), config.columns)], renderer, config.sample_settings(vocab_size), [[given]]
    )
    found = preflight(dataset, render_all=True)
    found.counts.log()
    samples = (dataset.with_pixels(x.row, RowResult(x.sample, [], x.images)).sample for x in found.checked)
    return [datum for sample in samples for datum in sample or ()]


def _checked(settings: Mapping[str, Any]) -> RowConfig:
    for name in settings.keys() - RowConfig.model_fields.keys():
        raise ConfigError(f"chat_datums: {name!r} is not a setting; {suggest(name, RowConfig.model_fields)}")
    try:
        return RowConfig(**settings)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(f"chat_datums: {first['loc'][0]}: {first['msg']}, got {first['input']!r:.80}") from None
