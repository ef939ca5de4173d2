"""Find a model's files, in a folder, in a bucket or on the Hugging Face Hub."""

import glob
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from tqdm.auto import tqdm

from jengine.errors import ConfigError
from jengine.io.buckets import BucketPath
from jengine.io.downloads import local_copy
from jengine.io.locations import Location, location

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# A processor's template in its older form, which transformers prefers to chat_template.jinja.
PROCESSOR_TEMPLATE = "chat_template.json"
TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
# The tokenizer, processor, chat template and generation settings. An export carries them along.
COMPANION_FILES = (
    *PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    *TOKENIZER_FILES,
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "generation_config.json",
)
QUANTISATION = "hf_quant_config.json"  # Where NVIDIA's Model Optimizer says what config.json may not.
# In a folder of its own, because vLLM reads every safetensors file beside a model.
HEADS = "heads/heads.safetensors"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# The names that transformers and an export give a model's weights.
WEIGHT_FILES = (WEIGHTS, INDEX, f"model-{'[0-9]' * 5}-of-{'[0-9]' * 5}.safetensors")
_LFS_POINTER = b"version https://git-lfs."
_ADVICE = {
    **dict.fromkeys(
        (401, 403, 404), "; check the name, and log in with `hf auth login` if the model is private or gated"
    ),
    429: "; the Hub limits requests. Try later; for many processes, run `hf download` once and name its folder",
}


class _Progress(tqdm):
    """Shown only on a terminal, and only for a download that takes a while."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        settings.pop("name", None)
        settings.update(disable=None, delay=2, leave=False)
        super().__init__(*args, **settings)


def locate(
    name_or_folder: Any,
    patterns: Sequence[str] = ("config.json", QUANTISATION, *COMPANION_FILES),
    revision: str | None = None,
) -> Path:
    """A local folder that holds the model's files that match `patterns`."""
    if not isinstance(name_or_folder, str | os.PathLike | BucketPath) or not str(name_or_folder):
        raise ConfigError(f"model: expected a Hub name or a folder, got {name_or_folder!r}")
    name, path = str(name_or_folder), location(name_or_folder)
    if revision is not None and (not isinstance(revision, str) or not revision):
        raise ConfigError(f"revision: expected a branch, a tag or a commit, got {revision!r}")
    if isinstance(path, BucketPath) or os.path.isdir(path):
        if revision is not None:
            raise ConfigError(f"revision: {name!r} is a folder, and only a model on the Hub has revisions")
        return local_copy(path.resolve(), patterns)
    if (
        not isinstance(name_or_folder, str)
        or name.startswith((".", "/", "~"))
        or name.count("/") > 1
        or os.path.exists(path)
    ):
        raise ConfigError(f"model {name!r}: no such folder")
    try:
        settings: dict[str, Any] = {"revision": revision, "allow_patterns": list(patterns), "tqdm_class": _Progress}
        return Path(huggingface_hub.snapshot_download(name, **settings))
    except Exception as error:  # The client raises the errors of whichever HTTP library its version uses.
        at = "" if revision is None else f" at revision {revision!r}"
        raise ConfigError(f"model {name!r} is not a folder and cannot be downloaded{at}: {_cause(error)}") from None


def locate_weights(name_or_folder: Any, revision: str | None) -> Path:
    """As `locate`, for the one file of weights or the shards that the index names."""
    folder = locate(name_or_folder, (WEIGHTS, INDEX), revision)
    shards = [glob.escape(file.name) for file in weight_files(folder) if file.name != WEIGHTS]
    return locate(name_or_folder, shards, revision) if shards else folder


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / WEIGHTS, folder / INDEX
    if single.exists():
        return [single]
    if not index.exists():
        raise ConfigError(
            f"{folder}: found no {single.name} or {index.name}; only safetensors are read, "
            "and pretrained=False gives random weights"
        )
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in names.values()
    ):
        raise ConfigError(f"{index}: expected a 'weight_map' from tensors to files in the same folder")
    return [folder / name for name in sorted(set(names.values()))]


def refuse_lfs_pointer(path: Location, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise ConfigError(f"{path} is a Git LFS pointer, and not the file itself; run `git lfs pull` in its folder")


def read_json(path: Location) -> dict[str, Any]:
    try:
        refuse_lfs_pointer(path, text := path.read_bytes())
        content = json.loads(text)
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
            return f"HTTP {response.status_code} {response.reason_phrase}{_ADVICE.get(response.status_code, '')}"
        error, link = link, link.__cause__
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
