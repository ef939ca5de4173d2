"""The arguments of `jengine inspect`."""

import argparse
from pathlib import Path
from typing import Any


def add_inspect(commands: Any) -> None:
    inspect = commands.add_parser("inspect", help="show what a data file would train on")
    inspect.add_argument("file", type=Path, help="a JSONL file of `messages`, `text` or preference rows")
    inspect.add_argument("--model", required=True, help="a Hub name or a folder; its weights are not loaded")
    inspect.add_argument("--json", action="store_true", help="print a JSON line for each Datum")
    inspect.add_argument("--max-length", type=int, help="as data.max_length")
    inspect.add_argument("--chat-template", type=Path, help="as data.chat_template")
    inspect.add_argument("--limit", type=int, help="samples to show (default: 5, or all with --json)")
    inspect.set_defaults(run=_inspect)


def _inspect(args: argparse.Namespace) -> None:
    from jengine.cli.inspect import inspect
    from jengine.data.dataset import DEFAULT_MAX_LENGTH

    max_length = DEFAULT_MAX_LENGTH if args.max_length is None else args.max_length
    inspect(
        args.file,
        args.model,
        as_json=args.json,
        max_length=max_length,
        limit=args.limit,
        chat_template=args.chat_template,
    )
