"""`jengine init`: write a starter config and its sample data."""

import contextlib
import os
import shlex
from importlib import resources
from pathlib import Path

from jengine.cli import starter
from jengine.cli.terminal import plain
from jengine.errors import ConfigError

_CONFIG = "config.yaml"
_FILES = (_CONFIG, "train.jsonl", "eval.jsonl")


def init(folder: Path) -> None:
    if taken := [str(folder / name) for name in _FILES if os.path.lexists(folder / name)]:
        raise ConfigError(f"init would overwrite {', '.join(taken)}; name another folder: jengine init FOLDER")
    try:
        _write(folder)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}") from None
    # The leading dot keeps cd from reading an option, or from searching CDPATH.
    enter = "" if folder.samefile(".") else f"cd {plain(shlex.quote(os.path.join('.', folder)))} && "
    print(f"Wrote {', '.join(_FILES)}. The sample chats are generated from model-written patterns. To train:")
    print(f"\n{enter}jengine train {_CONFIG}")


def _write(folder: Path) -> None:
    """All of the files or none."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as undo:
        for name in _FILES:
            with (folder / name).open("xb") as file:
                undo.callback((folder / name).unlink)
                file.write(resources.files(starter).joinpath(name).read_bytes())
        undo.pop_all()
