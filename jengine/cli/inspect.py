"""`jengine inspect`: show what data would train on."""

import array
import contextlib
import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from jengine.cli.terminal import plain
from jengine.data.dataset import Dataset, Outcome
from jengine.data.figures import histogram, packing_efficiency
from jengine.data.pairs import SIDES
from jengine.data.prefetch import prefetch
from jengine.data.samples import Sample
from jengine.data.survey import survey
from jengine.data.tally import Tally
from jengine.datum import Datum

OPEN, CLOSE = "⟦", "⟧"
_SHOWN, _ROWS_A_TASK, _BAR = 5, 64, 40


def inspect(dataset: Dataset, tokenizer: Any, *, as_json: bool, limit: int | None, batch_size: int) -> None:
    found = survey(dataset)
    tally = found.tally if found.whole else Tally()
    samples = iter(found.samples.items()) if found.whole else _read_all(dataset, tally)
    if as_json:
        for datum in (datum for _, sample in itertools.islice(samples, limit) for datum in sample):
            print(json.dumps({name: x.tolist() for name, x in {**datum.model_inputs, **datum.loss_fn_inputs}.items()}))
        tally.log()
        return
    lengths, targets, count = array.array("i"), array.array("i"), 0
    for count, (number, sample) in enumerate(samples, 1):
        for datum, side in zip(sample, [""] if len(sample) == 1 else [f", {side}" for side in SIDES], strict=True):
            lengths.append(len(datum.loss_fn_inputs["weights"]) + 1)
            targets.append(int(np.count_nonzero(datum.loss_fn_inputs["weights"])))
            if count <= (_SHOWN if limit is None else limit):
                place = dataset.place(number)
                name = plain(str(place)) if len(dataset.file_spans) > 1 else f"{place.unit} {place.number}"
                heading = f"--- {name}{side}: {lengths[-1]} tokens, {targets[-1]} trained"
                tqdm.write(f"{heading}\n{_marked(datum, tokenizer)}", file=sys.stdout)
    tally.log()
    print(f"--- {count} samples, {sum(lengths)} tokens, {sum(targets)} trained; trained tokens are in {OPEN} {CLOSE}")
    _print_figures(np.array(lengths).reshape(count, -1), np.array(targets), batch_size, dataset.rules.microbatch_tokens)


def _read_all(dataset: Dataset, tally: Tally) -> Iterator[tuple[int, Sample]]:
    def read(start: int) -> list[tuple[int, Outcome]]:
        return [(number, dataset[number]) for number in range(len(dataset))[start : start + _ROWS_A_TASK]]

    with contextlib.closing(prefetch(read, range(0, len(dataset), _ROWS_A_TASK))) as futures:
        outcomes = (outcome for future in futures for outcome in future.result())
        for number, (sample, notes) in tqdm(outcomes, total=len(dataset), unit="row", disable=None, leave=False):
            tally.add(dataset.place(number), notes)
            if sample is not None:
                yield number, sample


def _print_figures(lengths: np.ndarray, targets: np.ndarray, batch_size: int, budget: int | None) -> None:
    for name, counts in (("tokens", lengths), ("targets", targets)):
        least, median, high, most = np.percentile(counts, [0, 50, 99, 100], method="inverted_cdf")
        print(f"{name} in a Datum: least {least}, median {median}, 99th percentile {high}, most {most}")
    print("length histogram:")
    bins = histogram(lengths)
    for low, high, count in bins:
        bar = "#" * -(-_BAR * count // max(x[2] for x in bins))
        print(f"{low:>8} to {high:<8}{count:>9} {bar}".rstrip())
    packed, padded = (packing_efficiency(lengths, batch_size, budget, packing=packing) for packing in (True, False))
    print(f"packing efficiency: {packed:.1%} on one GPU with batches of {batch_size}; {padded:.1%} without packing")


def _marked(datum: Datum, tokenizer: Any) -> str:
    tokens = [datum.model_inputs["input_ids"][0], *datum.loss_fn_inputs["target_tokens"]]
    pieces = []
    for trained, run in itertools.groupby(
        zip(tokens, [False, *(datum.loss_fn_inputs["weights"] > 0)], strict=True), key=lambda pair: pair[1]
    ):
        text = plain(tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False))
        # The data's own brackets must not pass for marks.
        text = text.replace(OPEN, ascii(OPEN)[1:-1]).replace(CLOSE, ascii(CLOSE)[1:-1])
        pieces.append(f"{OPEN}{text}{CLOSE}" if trained else text)
    return "".join(pieces)
