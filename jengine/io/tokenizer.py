"""A model's tokenizer and chat template. The only file that imports transformers."""

import os
from pathlib import Path
from typing import Any

from jengine.errors import ConfigError

_PROBE = "jengine probe"


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def load_tokenizer(folder: Path, chat_template: Path | None = None) -> Any:
    """The folder's tokenizer; `chat_template` is a Jinja file that replaces its template."""
    if not has_tokenizer(folder):
        raise ConfigError(f"{folder}: found no tokenizer.json")
    # Otherwise the import warns that PyTorch is missing, which only its models need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ConfigError(f"{folder}: the tokenizer cannot be loaded: {error}") from None
    if chat_template is not None:
        try:
            tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"the chat template {chat_template} cannot be read: {error}") from None
    return tokenizer


def end_of_turn(tokenizer: Any) -> int | None:
    """The special token with which the chat template closes an assistant turn, if it has one."""
    if not tokenizer.chat_template:
        return None
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except Exception:  # A template is a program, and may refuse this chat in any way.
        return None
    after = tokenizer.encode(text.partition(_PROBE)[2], add_special_tokens=False)
    return next((token for token in after if token in tokenizer.added_tokens_decoder), None)
