"""Choose a model's tensors by patterns of their names."""

import fnmatch
from typing import Any

from jengine.errors import ConfigError, suggest
from jengine.model.architecture import Architecture


def matching(setting: str, pattern: Any, architecture: Architecture) -> set[str]:
    """The tensors with a name, or a run of its dotted words, that fits a shell pattern such as "layers.[0-3].mlp".

    A tensor answers to its own name and to any under which a checkpoint may hold it, so a tied head has two.
    """
    if not isinstance(pattern, str):
        raise ConfigError(f"{setting}: expected a pattern of tensor names such as 'layers.0', got {pattern!r}")

    def fits(name: str) -> bool:
        return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")

    added = architecture.adapter_tensors | architecture.head_tensors
    found = {name for alias, name in architecture.checkpoint.aliases.items() if fits(alias)}
    words = {word for alias in architecture.checkpoint.aliases for word in alias.split(".")}
    for name, spec in architecture.tensors.items():
        if spec.derived:
            continue
        spellings = [[name], *(() if name in added else architecture.checkpoint.spellings(name, spec.shape))]
        words.update(name.split("."))
        if any(all(map(fits, pieces)) for pieces in spellings):
            found.add(name)
        elif any(fits(piece) for pieces in spellings for piece in pieces):
            raise ConfigError(f"{setting}: {pattern!r} matches only a part of {name!r}, which is one tensor here")
    if not found:
        hint = suggest(pattern, (word for word in words if not word.isdigit()))
        raise ConfigError(f"{setting}: {pattern!r} matches no tensor; {hint}")
    return found
