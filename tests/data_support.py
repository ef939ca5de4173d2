"""What the tests of data share. The tokenizer has one token a byte, so trained tokens can be read as text."""

import functools
import itertools
from pathlib import Path

from jengine.data.chat import Renderer
from jengine.data.dataset import Dataset, Source
from jengine.data.preflight import preflight
from jengine.data.readers.rows import GivenRows
from jengine.data.samples import SampleSettings
from jengine.io.tokenizer import load_tokenizer


@functools.cache
def renderer_of(folder):
    return Renderer(load_tokenizer(folder))


def load(path, render, columns=None, **rules):
    """The samples of a small file, by line or row."""
    dataset = Dataset([Source(path, columns or {})], render, SampleSettings(**rules))
    found = preflight(dataset)
    found.counts.log()
    return {dataset.location(x.row).number: x.sample for x in found.checked}


def marked(datum, render):
    """Its text, with the trained parts in «»."""
    inputs = datum.loss_fn_inputs
    tokens = [datum.model_inputs["input_ids"][0], *inputs["target_tokens"]]
    runs = itertools.groupby(zip(tokens, [False, *(inputs["weights"] > 0)], strict=True), key=lambda pair: pair[1])
    return "".join(("«{}»" if on else "{}").format(render.tokenizer.decode([x for x, _ in run])) for on, run in runs)


def texts(path, render, **settings):
    return [marked(datum, render) for sample in load(path, render, **settings).values() for datum in sample]


def exchange(prompt, reply):
    """As `marked` gives it, under `support.CHATML`."""
    return f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n«{reply}<|end|>»\n"


def user(content, **more):
    return {"role": "user", "content": content, **more}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def shown(render, *rows, **settings):
    """The text of each Datum that these rows give, as `marked` has it."""
    return [marked(datum, render) for datum in datums_of(render, *rows, **settings)]


def datums_of(render, *rows, columns=None, **settings):
    dataset = Dataset([Source(Path("rows"), columns or {})], render, SampleSettings(**settings), [[GivenRows(rows)]])
    found = preflight(dataset)
    found.counts.log()
    return [datum for checked in found.checked for datum in checked.sample]
