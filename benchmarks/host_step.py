"""The host's side of a step of `jengine train`, with real processes on 127.0.0.1 and no model step.

python benchmarks/host_step.py 2 8 32        # Measure with so many processes.
python benchmarks/host_step.py --model 512   # Time the parts that grow, for so many, in one process.
"""

import argparse
import json
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

sys.modules["torch"] = None  # type: ignore[assignment]
os.environ["JAX_PLATFORMS"] = "cpu"

import jax  # noqa: E402
import numpy as np  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402
from transformers import AutoTokenizer, PreTrainedTokenizerFast  # noqa: E402, F401

import jengine  # noqa: E402
from jengine.batching.collate import GlobalBatch, fill  # noqa: E402
from jengine.batching.samples import Accepted, check_datums  # noqa: E402
from jengine.batching.shapes import Planner  # noqa: E402
from jengine.model.info import BatchForwardInfo, DataBatchInfo  # noqa: E402
from jengine.optim.skip import SkipReason  # noqa: E402
from jengine.parallel.group import Group  # noqa: E402
from jengine.recipes import train as recipe  # noqa: E402
from jengine.recipes.loop import Loop  # noqa: E402
from jengine.recipes.step_info import TrainStepInfo  # noqa: E402
from traffic import Traffic  # noqa: E402

ROWS_A_PROCESS, MICROBATCH_TOKENS, WARM_UP, STEPS = 8, 8192, 6, 20
MODEL = {"model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 32}
MODEL |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def lengths(count: int) -> list[int]:
    """Log-normal, with a median of 700 tokens and at most 2,000."""
    return np.random.default_rng(0).lognormal(np.log(700), 0.7, count).clip(8, 2000).astype(int).tolist()


def write_inputs(folder: Path) -> None:
    """A tokenizer of bytes, and enough rows that they are rendered as they are used."""
    (folder / "config.json").write_text(json.dumps(MODEL))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="~").save_pretrained(folder)
    rng = np.random.default_rng(1)
    texts = (rng.integers(97, 123, length, np.uint8).tobytes().decode() for length in lengths(10_000))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def step_without_devices(loop: Loop, state: Any, step: int, batches: Any) -> tuple[Any, TrainStepInfo]:
    batches.take()
    batches.advance()
    one: Any = np.float32(1)
    infos = DataBatchInfo(one, one, one, one), BatchForwardInfo({})
    return state, TrainStepInfo(step, 1, {}, 1, 1, 1, False, SkipReason(0), 1, *infos, {}, 0, 0, None, None, 0)


def work(folder: Path, address: str, count: int, own: int) -> None:
    jengine.initialize_distributed(address, count, own)
    traffic, marks = Traffic(), []

    def mark(info: TrainStepInfo) -> None:
        if info.step in (WARM_UP, WARM_UP + STEPS):
            marks.append({"wall": time.perf_counter(), "cpu": time.process_time(), **traffic.counts})

    config = {"model.name": folder, "model.pretrained": False, "data.train": folder / "rows.jsonl"}
    config |= {"train.batch_size": ROWS_A_PROCESS * count, "train.microbatch_tokens": MICROBATCH_TOKENS}
    config |= {"train.steps": 2 * WARM_UP + STEPS, "output_dir": folder / f"run-{count}"}
    with (
        mock.patch.object(jengine.Engine, "init"),
        mock.patch.multiple(Loop, _step=step_without_devices, _save=mock.DEFAULT),
        mock.patch.multiple(recipe, _export=mock.DEFAULT, plot_loss=mock.DEFAULT),
    ):
        jengine.train(config, [mark])
    (folder / f"{own}.json").write_text(
        json.dumps({name: (x - marks[0][name]) / STEPS for name, x in marks[1].items()})
    )
    jax.distributed.shutdown()


def measure(folder: Path, count: int) -> dict[str, float]:
    """Each figure is of one step. The processes are forks, and share the memory of their imports."""
    address, fork = free_address(), multiprocessing.get_context("fork")
    job = [fork.Process(target=work, args=(folder, address, count, own)) for own in range(count)]
    for process in job:
        process.start()
    for process in job:
        process.join()
    if any(process.exitcode for process in job):
        raise SystemExit("a process failed")
    found = [json.loads((folder / f"{own}.json").read_text()) for own in range(count)]
    return {
        "processes": count,
        "wall_ms": 1000 * found[0]["wall"],
        "cpu_ms_of_the_first": 1000 * found[0]["cpu"],  # The coordinator runs in it.
        "cpu_ms_of_another": 1000 * statistics.mean(x["cpu"] for x in found[1:]),
        "coordinator_calls": sum(x["calls"] for x in found),
        "coordinator_kilobytes": sum(x["sent"] + x["received"] for x in found) / 1000,
    }


def model(count: int) -> dict[str, float]:
    """A process's packing of the whole batch, and the exchange with a real coordinator and a thread a process."""
    jax.distributed.initialize(
        address := free_address(), 1, 0, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    sizes, planner = lengths(ROWS_A_PROCESS * count), Planner(count, True, MICROBATCH_TOKENS, MICROBATCH_TOKENS, None)
    [sample] = check_datums([jengine.Datum.from_tokens([1, 2, 3])], Accepted(256))
    blank = GlobalBatch(sizes, [], {}, sample, np.zeros(1, np.int32), np.uint32(0), {})
    packing = cpu_seconds(lambda: fill(blank, planner.arrange(sizes), planner, None, [0]))

    def exchange(group: Group) -> None:
        start = time.thread_time()
        for _ in range(STEPS):
            measured = group.gather_later(lambda: [group.share_of(sizes), []], lambda shares: [x for x, _ in shares])
            group.gather(lambda: 0)
            measured()
        own_seconds[group.own] = time.thread_time() - start

    traffic, members, own_seconds = Traffic(), tuple(range(count)), [0.0] * count
    with ThreadPoolExecutor(count) as pool:
        exchanging = cpu_seconds(lambda: list(pool.map(exchange, [Group(members, own) for own in members])), 1)
    return {
        "processes": count,
        "packing_cpu_ms": 1000 * packing,
        "exchange_cpu_ms_of_the_first": 1000 * own_seconds[0] / STEPS,
        "exchange_cpu_ms_of_another": 1000 * statistics.mean(own_seconds[1:]) / STEPS,
        # The coordinator's threads, and those that take its answers for all the clients.
        "exchange_cpu_ms_of_grpc": 1000 * (exchanging - sum(own_seconds)) / STEPS,
        "microbatches": len(planner.arrange(sizes).bins) // count,
        # If each shard kept the rows that it was dealt, so that none need be measured first.
        "most_tokens_if_dealt": max(sum(sizes[shard::count]) for shard in range(count)),
        "coordinator_calls": traffic.counts["calls"] / STEPS,
        "coordinator_kilobytes": (traffic.counts["sent"] + traffic.counts["received"]) / 1000 / STEPS,
    }


def cpu_seconds(function: Callable[[], object], repeats: int = 5) -> float:
    def once() -> float:
        start = time.process_time()
        function()
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("processes", type=int, nargs="*")
    parser.add_argument("--model", type=int, metavar="PROCESSES")
    args = parser.parse_args()

    def show(figures: dict[str, float]) -> None:
        print(json.dumps({name: round(x, 1) for name, x in figures.items()}), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        for count in args.processes:
            show(measure(Path(folder), count))
    if args.model:
        show(model(args.model))


if __name__ == "__main__":
    main()
