"""The renderer of a model, or of a folder whose weights are not read."""

import datetime
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jengine.data.chat import Renderer
from jengine.io.generation import listed, stored_settings
from jengine.io.hub import locate, read_json
from jengine.io.tokenizer import has_processor, load_processor, load_tokenizer
from jengine.recipes.config.data import RowConfig


def model_renderer(model: Any, config: RowConfig, tokenizer: Any, date: datetime.date | None = None) -> Renderer:
    processor = load_processor(model.architecture.vision.processor, model.folder, tokenizer, config.max_pixels)
    return Renderer(tokenizer, processor, date, config.template_args, _stop_tokens(model.folder, model.config))


def folder_renderer(name: str | os.PathLike[str], config: RowConfig) -> tuple[Renderer, int | None]:
    """With the size of the vocabulary, if the folder tells. Only a model with images takes the time to import JAX."""
    folder = locate(name)
    tokenizer = load_tokenizer(folder, config.chat_template)
    stored = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    if not has_processor(folder):
        stop_tokens = _stop_tokens(folder, stored)
        return Renderer(tokenizer, arguments=config.template_args, stop_tokens=stop_tokens), _vocab_size(stored)
    from jengine.io.load import load_model

    return model_renderer(load_model(folder, dtype="float32", pretrained=False), config, tokenizer), _vocab_size(stored)


def _stop_tokens(folder: Path, config: Mapping[str, Any]) -> list[int]:
    return listed(stored_settings(folder, config)["eos_token_id"])


def _vocab_size(config: Mapping[str, Any]) -> int | None:
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    size = config.get("vocab_size")
    return size if isinstance(size, int) else None
