"""A model's tokenizer, image processor and chat template."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from jengine.errors import ConfigError
from jengine.io.hub import PROCESSOR_FILES, PROCESSOR_TEMPLATE, read_json
from jengine.io.template_check import check_template, syntax_error

_PROBE = "jengine probe"
_PARTS = [{"type": "text", "text": _PROBE}]
_OTHER_TOKENIZER = (
    "jengine runs no code from a model's repository; set model.tokenizer, or load_model's tokenizer, "
    "to a folder or a Hub name that has this model's tokenizer as a tokenizer.json"
)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def load_tokenizer(folder: Path, chat_template: Path | None = None) -> Any:
    """The folder's tokenizer, with its processor's template if there is one. `chat_template`, a file, replaces that."""
    if not has_tokenizer(folder):
        raise ConfigError(f"{folder}: found no tokenizer.json; {_OTHER_TOKENIZER}")
    # Otherwise the import warns that PyTorch is missing, which only its models need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        reason = f"it needs its own code; {_OTHER_TOKENIZER}" if "trust_remote_code" in str(error) else error
        raise ConfigError(f"{folder}: the tokenizer cannot be loaded: {reason}") from None
    for file in (folder / PROCESSOR_TEMPLATE, folder / "processor_config.json"):
        if file.exists():
            tokenizer.chat_template = read_json(file).get("chat_template") or tokenizer.chat_template
    if chat_template is not None:
        try:
            tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"the chat template {chat_template} cannot be read: {error}") from None
    name = f"the chat template {chat_template or f'of {folder}'}"
    check_template(tokenizer, name)
    if chat_template is not None:
        _check_syntax(tokenizer, name)
    _check_spaces(tokenizer, folder)
    return tokenizer


def _check_syntax(tokenizer: Any, name: str) -> None:
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
    except Exception as error:  # A template may refuse this chat, and still take the user's.
        if isinstance(error, jinja2.TemplateSyntaxError):
            raise syntax_error(name, error) from None


def _check_spaces(tokenizer: Any, folder: Path) -> None:
    """Before 5.22, transformers rebuilds a byte-level tokenizer that calls itself Llama's as one that drops spaces."""
    from transformers import __version__

    is_old = tuple(map(int, __version__.split(".")[:2])) < (5, 22)
    if is_old and tokenizer.encode("a b") == tokenizer.encode("ab"):
        raise ConfigError(f"{folder}: transformers {__version__} drops this tokenizer's spaces; install 5.22 or later")


def has_processor(folder: Path) -> bool:
    return any((folder / name).exists() for name in PROCESSOR_FILES)


def load_processor(build: Callable[..., Any] | None, folder: Path, tokenizer: Any, max_pixels: int | None) -> Any:
    """`build` is an architecture's `processor`. A text model has none."""
    if build is None:
        return None
    if not has_processor(folder):
        raise ConfigError(f"{folder}: found no preprocessor_config.json, which says how the model takes its images")
    try:
        processor = build(folder, tokenizer, max_pixels)
    except Exception as error:  # transformers passes on whatever a wrong setting causes.
        raise ConfigError(f"{folder}: the image processor cannot be loaded: {error}") from None
    if lacking := {processor.token, processor.filler} - tokenizer.get_added_vocab().keys():
        raise ConfigError(f"{folder}: the tokenizer lacks the image token {min(lacking)}")
    return processor


def needs_parts(tokenizer: Any) -> bool:
    """Whether the chat template takes a message's content only as a list, and would lose a string."""
    return _after_reply(tokenizer, _PROBE) is None and _after_reply(tokenizer, _PARTS) is not None


def end_of_turn(tokenizer: Any) -> int | None:
    """The special token with which the chat template closes an assistant turn, if it has one."""
    text = _after_reply(tokenizer, _PARTS if needs_parts(tokenizer) else _PROBE) or ""
    after = tokenizer.encode(text, add_special_tokens=False)
    return next((token for token in after if token in tokenizer.added_tokens_decoder), None)


def _after_reply(tokenizer: Any, content: Any) -> str | None:
    """What the template writes after a reply, if it shows the reply."""
    question = "?" if isinstance(content, str) else [{"type": "text", "text": "?"}]
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": content}]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except Exception:  # A template is a program, and may refuse this chat in any way.
        return None
    return text.partition(_PROBE)[2] if _PROBE in text else None
