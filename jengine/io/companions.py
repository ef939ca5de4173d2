"""The small files beside a model's weights. They are read once, so that a run outlives its base's folder."""

import contextlib
import fnmatch
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jengine.errors import ConfigError
from jengine.io.hub import COMPANION_FILES, PROCESSOR_TEMPLATE, TOKENIZER_FILES, locate, read_json
from jengine.io.tokenizer import has_tokenizer, load_tokenizer
from jengine.model import Model
from jengine.model.loaded import Companions

_TEMPLATE, _PROCESSOR = "chat_template.jinja", "processor_config.json"


def read_companions(folder: Path) -> Companions:
    return Companions(folder, _read(folder, COMPANION_FILES))


def with_tokenizer_of(folder: Path, companions: Companions) -> Companions:
    """The tokenizer in `folder`, if it has one, takes the place of the model's."""
    if not has_tokenizer(folder):
        return companions
    kept = {name: content for name, content in companions.files.items() if name not in TOKENIZER_FILES}
    return Companions(companions.folder, kept | _read(folder, (*TOKENIZER_FILES, _TEMPLATE)), edited=True)


def with_named_tokenizer(name_or_folder: Any, companions: Companions) -> Companions:
    """It brings its chat template. If it has none, the model's stays."""
    try:
        folder = locate(name_or_folder, (*TOKENIZER_FILES, _TEMPLATE, PROCESSOR_TEMPLATE, _PROCESSOR))
    except ConfigError as error:
        raise ConfigError(f"tokenizer: {str(error).removeprefix('model').lstrip(': ')}") from None
    if not has_tokenizer(folder):
        raise ConfigError(f"tokenizer: {folder} has no tokenizer.json")
    files = dict(with_tokenizer_of(folder, companions).files)
    if template := _template_in(folder) or _template_in(companions.folder):
        files[_TEMPLATE] = template
        # A processor's own template would be read first.
        files.pop(PROCESSOR_TEMPLATE, None)
        if _PROCESSOR in files and (settings := read_json(companions.folder / _PROCESSOR)).pop("chat_template", None):
            files[_PROCESSOR] = json.dumps(settings).encode()
    return Companions(companions.folder, files, edited=True)


def _template_in(folder: Path) -> bytes | None:
    """The one that `load_tokenizer` would take."""

    def within(name: str) -> bytes | None:
        template = read_json(folder / name).get("chat_template") if (folder / name).exists() else None
        return template.encode() if isinstance(template, str) else None

    own_file = _read(folder, [_TEMPLATE]).get(_TEMPLATE)
    return within(_PROCESSOR) or within(PROCESSOR_TEMPLATE) or own_file or within("tokenizer_config.json")


def with_tokenizer(tokenizer: Any, companions: Companions) -> Companions:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return with_tokenizer_of(Path(folder), companions)


def model_tokenizer(model: Model, chat_template: Path | None = None) -> Any:
    """The tokenizer that fits the model: with its new tokens, or its adapter's own."""
    return tokenizer_in(companions_of(model), model.config, chat_template)


def tokenizer_in(companions: Companions, config: Mapping[str, Any], chat_template: Path | None = None) -> Any:
    if not companions.edited and companions.folder.is_dir():  # So that an error names the user's own files.
        return load_tokenizer(companions.folder, chat_template)
    with _unpacked(companions, config) as folder:
        return load_tokenizer(folder, chat_template)


def companions_of(model: Model) -> Companions:
    held = model.companions
    return held if held is not None and held.folder == model.folder else read_companions(model.folder)


def write_companions(folder: Path, companions: Companions, patterns: Sequence[str] = COMPANION_FILES) -> None:
    for name, content in companions.files.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


@contextlib.contextmanager
def _unpacked(companions: Companions, config: Mapping[str, Any]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        write_companions(Path(folder), companions)
        # transformers chooses the tokenizer's class by it too.
        Path(folder, "config.json").write_text(json.dumps({"model_type": config["model_type"]}))
        yield Path(folder)


def _read(folder: Path, patterns: Sequence[str]) -> dict[str, bytes]:
    files = (file for pattern in patterns for file in sorted(folder.glob(pattern)) if file.is_file())
    try:
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None
