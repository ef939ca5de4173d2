"""A model's generation settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jengine.io.hub import read_json
from jengine.io.tokenizer import end_of_turn

if TYPE_CHECKING:  # Reading data needs no JAX.
    from jengine.model import Model

GENERATION_FILE = "generation_config.json"


def stored_settings(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the model's own file, or else of its config. They always have the key `eos_token_id`."""
    text = config.get("text_config") or {}
    keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    from_config = {key: text.get(key) if config.get(key) is None else config[key] for key in keys}
    file = folder / GENERATION_FILE
    settings = read_json(file) if file.exists() else from_config
    settings.setdefault("eos_token_id", from_config["eos_token_id"])
    return settings


def generation_settings(model: "Model", tokenizer: Any = None) -> dict[str, Any]:
    """With a tokenizer, the token that closes a turn is a stop token: a tuned model would otherwise run on for ever."""
    settings = stored_settings(model.folder, model.config)
    stops = listed(settings["eos_token_id"])
    stop = None if tokenizer is None else end_of_turn(tokenizer)
    if stop is None and tokenizer is not None:  # Training then ends a reply with the tokenizer's own end token.
        stop = tokenizer.eos_token_id
    if stop not in (None, *stops):
        settings["eos_token_id"] = [*stops, stop]
        settings.pop("_from_model_config", None)  # It would let config.json override the list.
    return {key: value for key, value in settings.items() if value is not None}


def stop_tokens_of(model: "Model", tokenizer: Any = None) -> list[int]:
    """The ids that end a sample. A config may name one that the model cannot write."""
    stops = listed(generation_settings(model, tokenizer).get("eos_token_id"))
    return [token for token in stops if 0 <= token < model.architecture.sizes.vocab_size]


def listed(tokens: int | list[int] | None) -> list[int]:
    return [] if tokens is None else tokens if isinstance(tokens, list) else [tokens]
