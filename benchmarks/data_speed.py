"""The host's seconds for collation and for rendering, beside the step of the `chat` workload that they feed.

python benchmarks/data_speed.py
"""

import json
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

import jengine
from jengine.cli.workloads import WORKLOADS
from jengine.data.chat import Renderer
from jengine.data.formats import parse_row
from jengine.io.hub import locate
from jengine.io.tokenizer import load_tokenizer

# What the `chat` workload reaches on an H100, roughly.
H100_TOKENS_PER_SECOND = 50_000


def median_seconds(function: Callable[[], object]) -> float:
    """Of processor time, which other work on the machine changes less than it does the clock's."""
    return float(np.median(timeit.repeat(function, "gc.enable()", time.process_time, number=1, repeat=9)))


def collation() -> None:
    workload, rng = WORKLOADS["chat"], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(workload.config))
        model = jengine.load_model(folder, pretrained=False)
    engine = jengine.Engine(model, microbatch_tokens=workload.microbatch_tokens)
    lengths = np.concatenate([workload.lengths(rng) for _ in range(125)])
    for count in (80, 1000, 2000, 5000, 10000):
        datums = workload.datums(lengths[:count], model, rng)
        seconds = median_seconds(lambda datums=datums: engine.collate(datums))
        tokens = int(lengths[:count].sum())
        figures = {"datums": count, "tokens": tokens, "collate_milliseconds": round(1e3 * seconds, 1)}
        figures["microseconds_a_datum"] = round(1e6 * seconds / count)
        print(json.dumps(figures | {"share_of_h100_step": round(seconds * H100_TOKENS_PER_SECOND / tokens, 4)}))


def rendering() -> None:
    render = Renderer(load_tokenizer(locate("HuggingFaceTB/SmolLM2-135M-Instruct")))
    text = "Maria buys 12 apples each week, and then sells half of them to her neighbours. " * 12
    row = {"messages": [{"role": role, "content": text} for role in ("user", "assistant") * 2]}
    tokens = len(render(*parse_row(row, {}).examples).tokens)
    seconds = median_seconds(lambda: [render(*parse_row(row, {}).examples) for _ in range(50)])
    print(json.dumps({"tokens_a_chat": tokens, "rendered_tokens_per_second": round(50 * tokens / seconds)}))


if __name__ == "__main__":
    collation()
    rendering()
