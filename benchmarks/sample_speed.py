"""Time a shrunken `sample` on a CPU in float32: transformers' `generate`, and straight after it the Sampler."""

import argparse
import dataclasses
import json
import subprocess
import tempfile
from pathlib import Path

import optax

import jengine
from gpu.runner import script
from gpu.workloads import write_work
from jengine.cli.bench_sample import time_rollouts
from jengine.cli.workloads import SAMPLING


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--max-length", type=int, default=256, help="stands for 2,048, and all lengths shrink with it")
    parser.add_argument("--batch-sizes", nargs="+", default=["16", "32", "64"], help="for generate; the best counts")
    args = parser.parse_args()
    model = jengine.load_model(args.model, dtype="float32")
    workload = dataclasses.replace(SAMPLING, prompts=args.prompts)
    rollouts = workload.rollouts(model.architecture.sizes.vocab_size, args.max_length)
    with tempfile.TemporaryDirectory() as folder:
        work = write_work(Path(folder), rollouts, model=args.model)
        command = [*script("generate"), work, "--device", "cpu", "--batch-sizes", *args.batch_sizes]
        peer = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])

    engine = jengine.Engine(model, optax.sgd(0.0))
    state = engine.init()
    first, warm = (time_rollouts(engine, state, rollouts) for _ in range(2))
    tokens = sum(sum(x.lengths) for x in rollouts)
    figures = {
        "tokens": tokens,
        "jengine": round(tokens / warm, 1),
        "generate": peer["by_batch_size"],
        "ratio": round(tokens / warm / peer["tokens_per_second"], 2),
        "first_seconds": round(first, 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
