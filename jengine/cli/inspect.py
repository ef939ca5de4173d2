"""`jengine inspect`: show what data would train on."""

import argparse
import array
import contextlib
import itertools
import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from jengine.cli.terminal import plain
from jengine.data.dataset import Dataset, RowResult, Source
from jengine.data.formats import COLUMNS
from jengine.data.length_stats import histogram, packing_efficiency
from jengine.data.pairs import SIDES
from jengine.data.placeholders import ImageSpan
from jengine.data.prefetch import prefetch
from jengine.data.preflight import preflight
from jengine.data.samples import LABEL, Sample
from jengine.data.skip_counts import SkipCounts
from jengine.data.sources import find_files
from jengine.datum import Datum
from jengine.errors import ConfigError, suggest
from jengine.recipes.config.data import RowConfig
from jengine.recipes.renderer import folder_renderer

OPEN, CLOSE = "⟦", "⟧"
_SAMPLES_SHOWN = 5
_ROWS_PER_TASK = 64
_BAR_WIDTH = 40
_DEFAULT_BATCH_SIZE = 8
_LEAST = {"limit": 0, "max_length": 2, "max_pixels": 1, "batch_size": 1, "microbatch_tokens": 1}
Images = Sequence[ImageSpan]


def inspect(args: argparse.Namespace) -> None:
    for name, least in _LEAST.items():
        if (value := getattr(args, name)) is not None and value < least:
            raise ConfigError(f"--{name.replace('_', '-')}: expected at least {least}, got {value}")
    has_config = bool(args.files) and args.files[0].suffix.lower() in (".yaml", ".yml")
    dataset, batch_size = _from_config(args, has_config) if has_config or args.assignments else _from_flags(args)
    _show(dataset, as_json=args.json, limit=args.limit, batch_size=batch_size)


def _from_flags(args: argparse.Namespace) -> tuple[Dataset, int]:
    """This needs no JAX, nor a model that jengine can train."""
    if args.model is None:
        raise ConfigError("inspect: expected --model, or a run's config")
    config = RowConfig(**_data_flags(args))
    for path in args.files:  # Before a download.
        find_files(path)
    renderer, vocab_size = folder_renderer(args.model, config)
    sources = [Source.of(path, config.columns) for path in args.files]
    return Dataset(sources, renderer, config.sample_settings(vocab_size, args.microbatch_tokens)), args.batch_size


def _from_config(args: argparse.Namespace, has_config: bool) -> tuple[Dataset, int]:
    """The run's training data, or the files that are named beside its config. A flag wins over the config."""
    from jengine.recipes.config.load import check_settings, read_settings
    from jengine.recipes.config.parse import merge
    from jengine.recipes.loader import check_files, open_dataset
    from jengine.recipes.open_model import open_model
    from jengine.recipes.setup import load_renderer

    flags = {f"data.{name}": value for name, value in _data_flags(args).items()} | {
        "data.train": args.files[has_config:] or None,
        "model.name": args.model,
        "train.batch_size": None if args.batch_size == _DEFAULT_BATCH_SIZE else args.batch_size,
        "train.microbatch_tokens": args.microbatch_tokens,
    }
    settings = read_settings(args.files[0] if has_config else {}, args.assignments)
    config = check_settings(merge(settings, {key: value for key, value in flags.items() if value is not None}))
    check_files(config)
    # The data does not depend on these, which may need a GPU.
    model = open_model(config.model.without_fp8_and_te(), pretrained=False)
    renderer = load_renderer(config, model)
    return open_dataset(
        config, config.data.train, renderer, model.architecture.sizes.vocab_size
    ), config.train.batch_size


def _data_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Those that differ from their defaults."""
    flags = {name: getattr(args, name) for name in ("max_length", "max_pixels", "skip_broken", "chat_template")}
    flags |= {"columns": _columns(args.columns), "overlong": args.overlong != "cut" and args.overlong}
    return {name: value for name, value in flags.items() if value}


def _columns(words: list[str]) -> dict[str, str]:
    columns = {}
    for pair in (pair for word in words for pair in word.split(",")):
        name, _, column = pair.partition("=")
        columns[name] = column
        if name not in COLUMNS or not column:
            raise ConfigError(f"--columns: expected NAME=YOUR_COLUMN, got {pair!r}; for NAME, {suggest(name, COLUMNS)}")
    return columns


def _show(dataset: Dataset, *, as_json: bool, limit: int | None, batch_size: int) -> None:
    found = preflight(dataset)
    counts = found.counts if found.all_rendered else SkipCounts()
    checked = ((x.row, x.sample, x.images) for x in found.checked)
    samples = checked if found.all_rendered else _read_all(dataset, counts)
    if as_json:
        for _, sample, images in itertools.islice(samples, limit):
            print("\n".join(map(_as_json, sample, images, SIDES if len(sample) == 2 else [None])))
        counts.log()
        return
    lengths, targets, image_tokens = array.array("i"), array.array("i"), array.array("i")
    count = desirable = 0
    for count, (number, sample, images) in enumerate(samples, 1):
        sides = [""] if len(sample) == 1 else [f", {side}" for side in SIDES]
        if dataset.settings.labelled:
            label = bool(sample[0].loss_fn_inputs[LABEL])
            sides = [", desirable" if label else ", undesirable"]
            desirable += label
        for datum, own, side in zip(sample, images, sides, strict=True):
            image_tokens.extend(image.placeholders for image in own)
            lengths.append(len(datum.loss_fn_inputs["weights"]) + 1)
            targets.append(int(np.count_nonzero(datum.loss_fn_inputs["weights"])))
            if count <= (_SAMPLES_SHOWN if limit is None else limit):
                place = dataset.location(number)
                name = plain(str(place)) if len(dataset.file_spans) > 1 else f"{place.unit} {place.number}"
                heading = f"--- {name}{side}: {lengths[-1]} tokens, {targets[-1]} trained"
                tqdm.write(
                    "\n".join([heading, *map(_described, own), _marked(datum, own, dataset.tokenizer)]), file=sys.stdout
                )
    counts.log()
    print(f"--- {count} samples, {sum(lengths)} tokens, {sum(targets)} trained; trained tokens are in {OPEN} {CLOSE}")
    if dataset.settings.labelled:
        print(f"{desirable} desirable, {count - desirable} undesirable")
    if image_tokens:
        print(f"{len(image_tokens)} images, {sum(image_tokens)} image tokens")
        _print_spread("tokens per image", np.array(image_tokens))
    _print_figures(
        np.array(lengths).reshape(count, -1), np.array(targets), batch_size, dataset.settings.microbatch_tokens
    )


def _as_json(datum: Datum, images: Images, side: str | None) -> str:
    line = {name: x.tolist() for name, x in {**datum.model_inputs, **datum.loss_fn_inputs}.items()}
    if side:
        line["side"] = side
    if images:
        line["image_tokens"] = [image.placeholders for image in images]
    return json.dumps(line)


def _described(image: ImageSpan) -> str:
    return f"{plain(image.file.name)}: {image.info.width} x {image.info.height}, {image.placeholders} tokens"


def _read_all(dataset: Dataset, counts: SkipCounts) -> Iterator[tuple[int, Sample, Sequence[Images]]]:
    def read(start: int) -> list[tuple[int, RowResult]]:
        numbers = range(len(dataset))[start : start + _ROWS_PER_TASK]
        return [(number, result) for number in numbers for result in dataset.without_pixels(number)]

    with contextlib.closing(prefetch(read, range(0, len(dataset), _ROWS_PER_TASK))) as futures:
        outcomes = (outcome for future in futures for outcome in future.result())
        for number, outcome in tqdm(outcomes, total=len(dataset), unit="row", disable=None, leave=False):
            counts.add(dataset.location(number), outcome.notes)
            if outcome.sample is not None:
                yield number, outcome.sample, outcome.images
    dataset.log_columns()


def _print_spread(name: str, counts: np.ndarray) -> None:
    least, median, high, most = np.percentile(counts, [0, 50, 99, 100], method="inverted_cdf")
    print(f"{name}: least {least}, median {median}, 99th percentile {high}, most {most}")


def _print_figures(lengths: np.ndarray, targets: np.ndarray, batch_size: int, budget: int | None) -> None:
    _print_spread("tokens in a Datum", lengths)
    _print_spread("targets in a Datum", targets)
    print("length histogram:")
    bins = histogram(lengths)
    fullest = max(count for _, _, count in bins)
    for low, high, count in bins:
        bar = "#" * math.ceil(_BAR_WIDTH * count / fullest)
        print(f"{low:>8} to {high:<8}{count:>9} {bar}".rstrip())
    packed, padded = (packing_efficiency(lengths, batch_size, budget, packing=packing) for packing in (True, False))
    print(f"packing efficiency: {packed:.1%} on one GPU with batches of {batch_size}; {padded:.1%} without packing")


def _marked(datum: Datum, images: Images, tokenizer: Any) -> str:
    tokens = [datum.model_inputs["input_ids"][0], *datum.loss_fn_inputs["target_tokens"]]
    # 1 where a token is trained, and minus its number where it belongs to an image.
    kinds = np.append(0, datum.loss_fn_inputs["weights"] > 0)
    for number, image in enumerate(images, 1):
        kinds[image.span] = -number
    pieces = []
    for kind, run in itertools.groupby(zip(tokens, kinds, strict=True), key=lambda pair: pair[1]):
        if kind < 0:
            pieces.append(f"[image {-kind}]")
            continue
        text = plain(tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False))
        # The data's own brackets must not pass for marks.
        text = text.replace(OPEN, ascii(OPEN)[1:-1]).replace(CLOSE, ascii(CLOSE)[1:-1])
        pieces.append(f"{OPEN}{text}{CLOSE}" if kind else text)
    return "".join(pieces)
