"""The commands and their arguments. Each imports what it needs, so that --help answers at once."""

import argparse
import glob
import importlib.util
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jengine.cards import CARDS
from jengine.cli.terminal import plain, without_orbax_tracebacks
from jengine.errors import ConfigError
from jengine.io.locations import is_url
from jengine.recipes.gpu_setup import set_up_gpus
from jengine.server.paths import DEFAULT_STATE_DIR, SCHEME, TinkerPath

_SERVE_EXTRA = ("cachetools", "starlette", "tinker", "uvicorn")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line. `args.run(args)` runs the command, and may return an exit status."""
    parser = _parser()
    args, extra = parser.parse_known_args(argv)
    # argparse stops collecting positional arguments at the first option.
    takes_more = "settings" in args or "files" in args
    if extra and (not takes_more or any(word.startswith("-") for word in extra)):
        parser.error(f"unrecognized arguments: {plain(' '.join(extra))}")
    if "files" in args:
        words = args.files + extra
        args.assignments = [word for word in words if _is_assignment(word)]
        args.files = [word for word in words if word not in args.assignments]
        if urls := list(filter(is_url, args.files)):
            parser.error(f"expected a local path, and not a URL: {plain(urls[0])}")
        args.files = list(map(Path, args.files))
    elif extra:
        args.settings += extra
    return args


def _is_assignment(word: str) -> bool:
    """A path may look like one, as `split=train/*.parquet` does."""
    return bool(re.match(r"[A-Za-z_][\w.]*=", word)) and not os.path.exists(word) and not glob.glob(word)


def local_path(text: str) -> Path:
    if is_url(text):
        raise argparse.ArgumentTypeError(f"expected a local path, and not a URL: {plain(text)}")
    return Path(text)


def integer(text: str) -> int:
    """One that a float can hold too. argparse puts this function's name in its message."""
    if abs(number := int(text)) > sys.float_info.max:
        raise ValueError(text)
    return number


def port(text: str) -> int:
    if not 0 <= (number := int(text)) < 2**16:
        raise ValueError(text)
    return number


class _Version(argparse.Action):
    """Looks the version up only when asked, since that is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        import importlib.metadata

        print(f"jengine {importlib.metadata.version('jengine')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jengine", description="Fine-tune language models with JAX.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    init = commands.add_parser("init", help="write a starter config with sample data")
    init.add_argument("folder", nargs="?", type=local_path, default=".", help="default: the working directory")
    init.set_defaults(run=_init)

    train = _add_run_command(commands, "train", "fine-tune a model", _train)
    _add_launch_options(train)

    evaluate = _add_run_command(commands, "eval", "score held-out data with a model, adapter or checkpoint", _eval)
    evaluate.add_argument("--json", action="store_true", help="print the figures as JSON")
    _add_launch_options(evaluate)

    verify = _add_run_command(commands, "verify", "check that the configured mesh matches the plainest one", _verify)
    verify.add_argument("--samples", type=integer, help="default: one for each device, and at least 8")
    verify.add_argument("--tolerance", type=float, help="the largest relative difference that passes")
    _add_launch_options(verify)

    plan = _add_run_command(commands, "plan", "estimate memory and traffic, without weights or GPUs", _plan)
    plan.add_argument("--devices", type=integer, metavar="N", help="the number of GPUs (default: those of the mesh)")
    plan.add_argument("--gpu", type=str.lower, choices=CARDS, default="h100", help="their kind (default: h100)")
    plan.add_argument("--gpu-memory", type=float, metavar="GIB", help="a GPU's memory, in place of that kind's")
    plan.add_argument("--json", action="store_true", help="print the figures as JSON, in bytes")

    _add_inspect(commands)

    export = commands.add_parser("export", help="write a checkpoint as a Hugging Face model, without a GPU")
    export.add_argument(
        "checkpoint", help="a checkpoint, a run's output_dir for its newest, or a server's tinker:// path"
    )
    export.add_argument("folder", help="where to write")
    kind = export.add_mutually_exclusive_group()
    kind.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the run's compute type")
    kind.add_argument("--adapter", action="store_true", help="write the LoRA adapter, and not the merged model")
    export.add_argument("--base", metavar="NAME", help="where the adapter's base model is, if it has moved")
    export.add_argument(
        "--state-dir", type=local_path, default=DEFAULT_STATE_DIR, help="the server's, for a tinker:// path"
    )
    export.set_defaults(run=_export)

    _add_serve(commands)

    chat = commands.add_parser("chat", help="talk to a model: each line of standard input gets a reply")
    chat.add_argument("folder", help="a model or a LoRA adapter, as a folder or a Hub name")
    chat.add_argument("--system", help="a system message")
    chat.add_argument("--max-tokens", type=integer, default=256, help="of a reply (default: 256)")
    chat.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    chat.add_argument("--top-p", type=float, default=1.0)
    chat.add_argument("--seed", type=integer, help="default: a new one")
    chat.set_defaults(run=_chat)

    bench = commands.add_parser("bench", help="time a workload on random weights, and print JSON")
    bench.add_argument("workload", help="dense, dense-fp8, chat, moe, hybrid, lora, vlm, short, long or sample")
    bench.add_argument("settings", nargs="*", help="overrides of the model's config, such as num_hidden_layers=2")
    bench.add_argument(
        "--steps", type=integer, default=6, help="optimizer steps, of which the first two are not counted"
    )
    bench.add_argument("--microbatch-tokens", type=integer)
    bench.add_argument("--recompute", help="none, selective or full")
    bench.add_argument("--own-jit", action="store_true", help="run the whole step in one jax.jit, as a user may")
    bench.add_argument("--max-length", type=integer, help="shorten the samples, for a trial run")
    bench.set_defaults(run=_bench)

    doctor = commands.add_parser("doctor", help="check this machine's kernels, features and links between devices")
    doctor.add_argument("--json", action="store_true", help="print the results as JSON")
    doctor.add_argument("--only", nargs="+", action="extend", metavar="NAME", help="run only these cases")
    doctor.add_argument("--seconds", type=float, metavar="N", help="stop after this time; what is left is not run")
    doctor.set_defaults(run=_doctor)
    return parser


def _add_run_command(commands: Any, name: str, summary: str, run: Callable[..., Any]) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=summary, usage=f"jengine {name} [CONFIG.yaml] [key=value ...] [options]")
    command.add_argument(
        "settings", nargs="*", help="a YAML file, then overrides such as model.name=NAME data.train=FILE"
    )
    command.set_defaults(run=run)
    return command


def _add_inspect(commands: Any) -> None:
    usage = "jengine inspect FILE_OR_CONFIG ... [key=value ...] [options]"
    inspect = commands.add_parser("inspect", help="check data, and show what it would train on", usage=usage)
    inspect.add_argument(
        "files", nargs="+", metavar="FILE", help="a file, a glob or hub:OWNER/NAME, or a run's config; then overrides"
    )
    inspect.add_argument("--model", help="as model.name; its weights are not loaded")
    inspect.add_argument("--json", action="store_true", help="print a JSON line for each Datum")
    inspect.add_argument("--limit", type=integer, help="samples to show (default: 5, or all with --json)")
    inspect.add_argument("--columns", action="append", default=[], metavar="NAME=COLUMN,...", help="as data.columns")
    inspect.add_argument("--max-length", type=integer, help="as data.max_length")
    inspect.add_argument("--max-pixels", type=integer, help="as data.max_pixels")
    inspect.add_argument(
        "--overlong", choices=("cut", "skip", "error", "split"), default="cut", help="as data.overlong"
    )
    inspect.add_argument("--skip-broken", action="store_true", help="as data.skip_broken")
    inspect.add_argument("--chat-template", type=local_path, help="as data.chat_template")
    inspect.add_argument("--batch-size", type=integer, default=8, help="as train.batch_size, for the packing figure")
    inspect.add_argument("--microbatch-tokens", type=integer, help="as train.microbatch_tokens, for the packing figure")
    inspect.set_defaults(run=_inspect)


def _add_serve(commands: Any) -> None:
    usage = "jengine serve MODEL [key=value ...] [options]"
    serve = commands.add_parser("serve", help="serve Tinker's API and chat completions for a model", usage=usage)
    serve.add_argument("model", metavar="MODEL", help="a Hub name or a folder")
    serve.add_argument("settings", nargs="*", help="such as model.quantize=nf4 mesh.tensor=2 serve.max_length=8192")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=port, default=8000, help="0 takes a free one (default: 8000)")
    serve.add_argument(
        "--state-dir", type=local_path, default=DEFAULT_STATE_DIR, help="for checkpoints (default: %(default)s)"
    )
    _add_launch_options(serve)
    serve.set_defaults(run=_serve)


def _add_launch_options(command: argparse.ArgumentParser) -> None:
    options = command.add_argument_group("several processes", "under SLURM and Open MPI 4 these are found for you")
    options.add_argument("--coordinator-address", metavar="HOST:PORT", help="process 0's host, and a free port")
    options.add_argument("--num-processes", type=integer, metavar="N")
    options.add_argument("--process-id", type=integer, metavar="ID", help="counted from 0")


def run_config(args: argparse.Namespace, *first: str) -> Any:
    """The config that the arguments give. The overrides in `first` apply after the file and before the user's own."""
    from jengine.recipes.config.load import load_config

    source, assignments = _file_and_assignments(args.settings)
    return load_config(source, [*first, *assignments])


def _file_and_assignments(words: list[str]) -> tuple[Any, list[str]]:
    has_file = words and ("=" not in words[0] or os.path.isfile(words[0]))
    return (words[0], words[1:]) if has_file else ({}, words)


def _launch(args: argparse.Namespace) -> None:
    set_up_gpus()
    from jengine.parallel.launch import initialize_distributed

    initialize_distributed(args.coordinator_address, args.num_processes, args.process_id)


def _init(args: argparse.Namespace) -> None:
    from jengine.cli.init import init

    init(args.folder)


def _train(args: argparse.Namespace) -> None:
    config = run_config(args)
    _launch(args)

    from jengine.recipes.train import train

    with without_orbax_tracebacks():
        train(config)


def _eval(args: argparse.Namespace) -> None:
    from jengine.recipes.config.load import read_settings

    settings = read_settings(*_file_and_assignments(args.settings))
    _launch(args)

    import jax

    from jengine.cli.eval import eval_config, score, scores_json, scores_text

    scores = score(eval_config(settings))
    if jax.process_index() == 0:
        print(scores_json(scores) if args.json else scores_text(scores))


def _verify(args: argparse.Namespace) -> int:
    config = run_config(args)
    _launch(args)

    import jax

    from jengine.cli.verdict import verdict_text
    from jengine.cli.verify import verify

    verdict = verify(config, samples=args.samples, tolerance=args.tolerance)
    if jax.process_index() == 0:
        print(verdict_text(verdict))
    return 0 if verdict.passed else 1


def _plan(args: argparse.Namespace) -> None:
    config = run_config(args, "data.train=unread")

    import jax

    from jengine.cli.plan import plan
    from jengine.cli.plan_text import plan_text

    jax.config.update("jax_platforms", "cpu")  # A GPU here may be someone else's.
    figures = plan(config, args.devices, args.gpu, args.gpu_memory)
    print(json.dumps(figures) if args.json else plan_text(figures))


def _inspect(args: argparse.Namespace) -> None:
    from jengine.cli.inspect import inspect

    inspect(args)


def _export(args: argparse.Namespace) -> None:
    import jax

    from jengine.io.export import export_checkpoint

    jax.config.update("jax_platforms", "cpu")  # A GPU here may be busy with the run.
    source = args.checkpoint
    if source.startswith(SCHEME):
        source = TinkerPath.parse(source).folder(args.state_dir.expanduser())
        if not source.exists():
            raise ConfigError(f"{args.state_dir} has no checkpoint {args.checkpoint}; give the server's --state-dir")
    found = export_checkpoint(source, args.folder, dtype=args.dtype, adapter=args.adapter, base=args.base)
    logging.getLogger(__name__).info("exported %s to %s", found.folder, args.folder)


def _serve(args: argparse.Namespace) -> None:
    if missing := [name for name in _SERVE_EXTRA if importlib.util.find_spec(name) is None]:
        raise ConfigError(
            f"serve needs {missing[0]}; install jengine with its serve extra, as pip install -e '.[serve]'"
        )

    from jengine.server.config import server_config

    config = server_config(args.model, args.settings)
    _launch(args)

    from jengine.server.run import serve

    with without_orbax_tracebacks():
        serve(config, args.host, args.port, args.state_dir.expanduser())


def _chat(args: argparse.Namespace) -> None:
    set_up_gpus()
    from jengine.cli.chat import chat

    settings = {"max_tokens": args.max_tokens, "temperature": args.temperature, "top_p": args.top_p}
    chat(args.folder, system=args.system, seed=args.seed, **settings)


def _doctor(args: argparse.Namespace) -> int:
    from jengine.cli.doctor import doctor

    set_up_gpus()
    return doctor(args.only, args.seconds, as_json=args.json)


def _bench(args: argparse.Namespace) -> None:
    set_up_gpus()
    from jengine.cli.bench import bench
    from jengine.cli.bench_sample import bench_sample
    from jengine.recipes.config.parse import merge, parse_assignments

    overrides = merge(parse_assignments(args.settings))
    if args.workload == "sample":
        if args.microbatch_tokens is not None or args.recompute is not None or args.own_jit:
            raise ConfigError(
                "bench sample does not train, so it takes no --microbatch-tokens, --recompute or --own-jit"
            )
        print(json.dumps(bench_sample(steps=args.steps, max_length=args.max_length, overrides=overrides)))
        return
    figures = bench(
        args.workload,
        steps=args.steps,
        microbatch_tokens=args.microbatch_tokens,
        recompute=args.recompute,
        own_jit=args.own_jit,
        max_length=args.max_length,
        overrides=overrides,
    )
    print(json.dumps(figures))
