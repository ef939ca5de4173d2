"""Find a model's files, in a folder or on the Hugging Face Hub."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from tqdm.auto import tqdm

from jengine.errors import ConfigError

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# A processor's template in its older form, which transformers prefers to chat_template.jinja.
PROCESSOR_TEMPLATE = "chat_template.json"
# The tokenizer, processor, chat template and generation settings. An export carries them along.
COMPANION_FILES = (
    *PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")


class _Progress(tqdm):
    """Shown only on a terminal, and only for a download that takes a while."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        settings.pop("name", None)
        settings.update(disable=None, delay=2, leave=False)
        super().__init__(*args, **settings)


def locate(name_or_folder: Any, patterns: Sequence[str] = ("config.json", *COMPANION_FILES)) -> Path:
    """A local folder that holds the model's files that match `patterns`."""
    if not isinstance(name_or_folder, str | os.PathLike) or not str(name_or_folder):
        raise ConfigError(f"model: expected a Hub name or a folder, got {name_or_folder!r}")
    name, path = str(name_or_folder), Path(os.path.expanduser(name_or_folder))
    if os.path.isdir(path):
        return path.resolve()
    if (
        not isinstance(name_or_folder, str)
        or name.startswith((".", "/", "~"))
        or name.count("/") > 1
        or os.path.exists(path)
    ):
        raise ConfigError(f"model {name!r}: no such folder")
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), tqdm_class=_Progress))
    except Exception as error:  # The client raises the errors of whichever HTTP library its version uses.
        raise ConfigError(f"model {name!r} is not a folder and cannot be downloaded: {_cause(error)}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path}: expected a JSON object, got {type(content).__name__}")
    return content


def _cause(error: BaseException) -> str:
    """The HTTP status if there was one: the client wraps a refusal in advice to check the connection."""
    link: BaseException | None = error
    while link is not None:
        if (response := getattr(link, "response", None)) is not None:
            hint = "; check the name, and log in with `hf auth login` if the model is private or gated"
            return f"HTTP {response.status_code} {response.reason_phrase}{hint if response.status_code < 500 else ''}"
        error, link = link, link.__cause__
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
