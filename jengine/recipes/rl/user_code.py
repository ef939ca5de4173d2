"""Load the user's rewards and environment, and name the row on which one fails."""

import contextlib
import functools
import importlib
import inspect
import operator
import os
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jengine.errors import ConfigError, DatumError, JengineError, suggest
from jengine.io.locations import local_path


def load_code(key: str, code: str | Callable[..., Any]) -> Callable[..., Any]:
    """The function or class that `FILE.py:NAME` or `MODULE:NAME` names. `key` is the config's, for errors."""
    if not isinstance(code, str):
        return code
    source, _, name = code.rpartition(":")
    try:
        module = _from_file(local_path(source)) if source.endswith(".py") else _imported(source)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{key}: cannot load {source}: {_described(error)}") from error
    try:
        found = operator.attrgetter(name)(module)
    except AttributeError:
        names = [x for x, value in vars(module).items() if callable(value) and not x.startswith("_")]
        raise ConfigError(f"{key}: {source} has no {name!r}; {suggest(name, names)}") from None
    if not callable(found):
        raise ConfigError(f"{key}: expected {code} to be a function or a class, got {found!r:.80}")
    return found


def source_checksum(code: str | Callable[..., Any]) -> str | None:
    """Of the file that loaded code names, or of the own lines of a function that was given in Python."""
    try:
        if not isinstance(code, str):
            text = inspect.getsource(code).encode()
        else:
            source = code.rpartition(":")[0]
            path = local_path(source) if source.endswith(".py") else Path(inspect.getfile(_imported(source)))
            text = path.read_bytes()
    except (OSError, TypeError):  # It has no source, like a built-in function or one that was typed at a prompt.
        return None
    return f"{zlib.crc32(text):08x}"


@contextlib.contextmanager
def reported(location: object, what: str) -> Iterator[None]:
    """Whatever the block raises becomes an error that names the row. Code under test may well call `exit`."""
    try:
        yield
    except JengineError as error:
        raise DatumError(f"{location}: {what}: {error}") from error
    except (Exception, SystemExit) as error:
        raise DatumError(f"{location}: {what} raised {_described(error)}") from error


def _described(error: BaseException) -> str:
    """With the innermost line of the file that jengine called into, since the command shows no traceback."""
    own = f"{Path(__file__).parents[2]}{os.sep}"
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith((own, "<"))]
    frames = [x for x in frames if not x.filename.startswith(os.path.dirname(os.__file__)) or "-packages" in x.filename]
    lines = [x for x in frames if x.filename == frames[0].filename]
    place = f" ({lines[-1].filename}, line {lines[-1].lineno})" if lines else ""
    return f"{type(error).__name__}: {error!s:.1000}{place}"


def _imported(name: str) -> types.ModuleType:
    _let_import_from(Path.cwd())
    return importlib.import_module(name)


def _from_file(path: Path) -> types.ModuleType:
    return _executed(path.resolve(), path.read_bytes())


@functools.lru_cache(maxsize=16)
def _executed(path: Path, source: bytes) -> types.ModuleType:
    """A file runs once, so that its rewards and its environment share their globals, and again once it has changed."""
    module = types.ModuleType(f"jengine_user_{zlib.crc32(bytes(path)):08x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses and pickle look it up there.
    _let_import_from(path.parent)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _let_import_from(folder: Path) -> None:
    """Last on the path, so that a user's file never takes the place of a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
