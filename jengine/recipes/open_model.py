"""The model and the tokenizer that a config names."""

from pathlib import Path
from typing import Any

from jengine.errors import ConfigError
from jengine.io import peft
from jengine.io.companions import model_tokenizer
from jengine.io.load import load_model
from jengine.io.tokenizer import has_tokenizer
from jengine.model import Model
from jengine.recipes.config.model import ModelConfig
from jengine.recipes.config.schema import Config
from jengine.transforms.lora import Lora

_SETTINGS = {"dtype", "fp8", "fp8_experts", "quantize", "kernels", "freeze", "new_tokens", "revision", "tokenizer"}
_NOT_OVERRIDES = {"pretrained", "name_or_folder", "lora", "heads", *_SETTINGS}


def open_model(section: ModelConfig, *, pretrained: bool) -> Model:
    if reserved := section.overrides.keys() & _NOT_OVERRIDES:
        raise ConfigError(f"model.overrides: {min(reserved)!r} is not a key of the model's config")
    if section.lora is not None and section.adapter is not None:
        raise ConfigError("model.lora starts a new adapter and model.adapter goes on with one; set only one of them")
    lora = section.adapter if section.lora is None else Lora(**section.lora.model_dump())
    settings = section.model_dump(include=_SETTINGS)
    return load_model(section.name, pretrained=pretrained, lora=lora, **settings, **section.overrides)


def open_tokenizer(config: Config, model: Model) -> Any:
    return model_tokenizer(model, chat_template(config))


def changes_tokenizer(config: Config) -> bool:
    """Whether the run's tokenizer or template is not that of the base's folder."""
    adapter = config.model.adapter
    adapters_own = adapter is not None and has_tokenizer(peft.locate_adapter(adapter))
    return bool(config.model.new_tokens or config.model.tokenizer) or adapters_own or chat_template(config) is not None


def chat_template(config: Config) -> Path | None:
    """The file that takes the place of the model's own template."""
    adapter = config.model.adapter
    return config.data.chat_template or (None if adapter is None else peft.own_template(adapter))
