"""The arguments of `jengine inspect`."""

import argparse
from pathlib import Path
from typing import Any

from jengine.errors import ConfigError

_LEAST = {"limit": 0, "max_length": 2, "max_pixels": 1, "batch_size": 1, "microbatch_tokens": 1}


def add_inspect(commands: Any) -> None:
    inspect = commands.add_parser("inspect", help="check data, and show what it would train on")
    inspect.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a file, a glob or hub:OWNER/NAME")
    inspect.add_argument("--model", required=True, help="a Hub name or a folder; its weights are not loaded")
    inspect.add_argument("--json", action="store_true", help="print a JSON line for each Datum")
    inspect.add_argument("--limit", type=int, help="samples to show (default: 5, or all with --json)")
    inspect.add_argument("--columns", action="append", default=[], metavar="NAME=COLUMN,...", help="as data.columns")
    inspect.add_argument("--max-length", type=int, help="as data.max_length")
    inspect.add_argument("--max-pixels", type=int, help="as data.max_pixels")
    inspect.add_argument("--overlong", choices=("cut", "skip", "error"), default="cut", help="as data.overlong")
    inspect.add_argument("--skip-broken", action="store_true", help="as data.skip_broken")
    inspect.add_argument("--chat-template", type=Path, help="as data.chat_template")
    inspect.add_argument("--batch-size", type=int, default=8, help="as train.batch_size, for the packing figure")
    inspect.add_argument("--microbatch-tokens", type=int, help="as train.microbatch_tokens, for the packing figure")
    inspect.set_defaults(run=_inspect)


def _inspect(args: argparse.Namespace) -> None:
    from jengine.cli.inspect import inspect
    from jengine.data.chat import Renderer
    from jengine.data.dataset import Dataset, Source
    from jengine.data.rows import find
    from jengine.data.samples import DEFAULT_MAX_LENGTH, Rules
    from jengine.io.hub import locate
    from jengine.io.tokenizer import load_tokenizer

    for name, least in _LEAST.items():
        if (value := getattr(args, name)) is not None and value < least:
            raise ConfigError(f"--{name.replace('_', '-')}: expected at least {least}, got {value}")
    sources = [Source(path, _columns(args.columns)) for path in args.files]
    for path in args.files:  # Before a download.
        find(path)
    folder = locate(args.model)
    rules = Rules(
        args.max_length or DEFAULT_MAX_LENGTH,
        args.overlong,
        args.skip_broken,
        vocab_size=_vocab_size(folder),
        microbatch_tokens=args.microbatch_tokens,
    )
    tokenizer = load_tokenizer(folder, args.chat_template)
    dataset = Dataset(sources, Renderer(tokenizer, _processor(folder, tokenizer, args.max_pixels)), rules)
    inspect(dataset, tokenizer, as_json=args.json, limit=args.limit, batch_size=args.batch_size)


def _columns(words: list[str]) -> dict[str, str]:
    from jengine.data.forms import COLUMNS
    from jengine.errors import suggest

    columns = {}
    for pair in (pair for word in words for pair in word.split(",")):
        name, _, columns[name] = pair.partition("=")
        if name not in COLUMNS or not columns[name]:
            raise ConfigError(f"--columns: expected NAME=YOUR_COLUMN, got {pair!r}; for NAME, {suggest(name, COLUMNS)}")
    return columns


def _processor(folder: Path, tokenizer: Any, max_pixels: int | None) -> Any:
    """Only a model with images has its family looked up, which takes the time to import JAX."""
    from jengine.io.tokenizer import has_processor, load_processor

    if not has_processor(folder):
        return None
    from jengine.io.load import load_model

    architecture = load_model(folder, dtype="float32", pretrained=False).architecture
    return load_processor(architecture.processor, folder, tokenizer, max_pixels)


def _vocab_size(folder: Path) -> int | None:
    from jengine.io.hub import read_json

    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    size = (text if isinstance(text := config.get("text_config"), dict) else config).get("vocab_size")
    return size if isinstance(size, int) else None
