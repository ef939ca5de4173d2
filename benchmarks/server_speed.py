"""Measure `jengine serve` through Tinker's SDK, on 127.0.0.1.

rate: a supervised loop through the server, and straight after it the same loop in this process.
load: rounds of open sampling requests from several clients, with the server's memory after each.
"""

import argparse
import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import optax
import tinker

import jengine

WARM_UP = 2  # Steps.


@contextlib.contextmanager
def server(model: str) -> Iterator[int]:
    """Gives its process id, and points the SDK at it."""
    key = f"tml-{secrets.token_hex()}"
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        command = [sys.executable, "-m", "jengine", "serve", model, "--port", "0", "--state-dir", folder]
        variables = os.environ | {"JENGINE_API_KEY": key}
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                if not (url := process.stdout.readline().strip().partition("=")[2]):
                    sys.exit(Path(log.name).read_text())
                os.environ.update(TINKER_BASE_URL=url, TINKER_API_KEY=key, TINKER_TELEMETRY="0")
                yield process.pid
            finally:
                process.terminate()


def tokens_per_second(step, batches: list[np.ndarray]) -> float:
    """`step(batch)` returns when that step's results have come."""
    for batch in batches[:WARM_UP]:
        step(batch)
    start = time.perf_counter()
    for batch in batches[WARM_UP:]:
        step(batch)
    return sum(batch[:, 1:].size for batch in batches[WARM_UP:]) / (time.perf_counter() - start)


def as_tinker(batch: np.ndarray) -> list[tinker.Datum]:
    weights = np.ones(batch.shape[1] - 1, np.float32)
    return [
        tinker.Datum(tinker.ModelInput.from_ints(row[:-1].tolist()), {"target_tokens": row[1:], "weights": weights})
        for row in batch
    ]


def rate(args: argparse.Namespace) -> dict:
    model = jengine.load_model(args.model, lora=jengine.Lora(32, 32, ["all-linear", "lm_head"]))
    shape = WARM_UP + args.steps, args.batch_size, args.length + 1
    batches = list(np.random.default_rng(0).integers(model.architecture.sizes.vocab_size, size=shape))
    losses: dict[str, list[float]] = {"served": [], "in_process": []}
    with server(args.model), tinker.ServiceClient() as service:
        client = service.create_lora_training_client(args.model, rank=32, seed=0).result()

        def served_step(batch: np.ndarray) -> None:
            passed = client.forward_backward(as_tinker(batch), "cross_entropy")
            client.optim_step(tinker.AdamParams()).result()
            losses["served"].append(passed.result().metrics["loss:sum"])

        served = tokens_per_second(served_step, batches)

    engine = jengine.Engine(model, optax.adamw(1e-4, 0.9, 0.95, 1e-12, weight_decay=0), max_grad_norm=None)
    state = engine.init(0)

    def own_step(batch: np.ndarray) -> None:
        nonlocal state
        state, passed = engine.forward_backward(state, list(map(jengine.Datum.from_tokens, batch)), denominator=1)
        state, stepped = engine.optim_step(state)
        assert len(passed.outputs) == len(batch) and not stepped.skipped
        losses["in_process"].append(float(passed.loss_sum))

    own = tokens_per_second(own_step, batches)
    difference = np.abs(np.divide(*losses.values()) - 1).max()
    return {
        "served": round(served),
        "in_process": round(own),
        "share": round(served / own, 3),
        "loss_error": difference,
    }


def load(args: argparse.Namespace) -> dict:
    """Each request has its own number of tokens and its own prompt, whose length its result must show."""
    rounds = []
    with server(args.model) as process, contextlib.ExitStack() as stack:
        services = [stack.enter_context(tinker.ServiceClient()) for _ in range(args.clients)]
        clients = [x.create_lora_training_client(args.model, rank=8).result() for x in services]
        for _ in range(args.rounds):
            for client in clients:
                client.forward_backward(as_tinker(np.arange(9)[None]), "cross_entropy")
                client.optim_step(tinker.AdamParams())
            samplers = [client.save_weights_and_get_sampling_client().result() for client in clients]
            start, futures = time.perf_counter(), []
            for number in range(args.requests):
                prompt = tinker.ModelInput.from_ints(list(range(2 + number % 29)))
                params = tinker.SamplingParams(max_tokens=1 + number % 31, stop=[])
                futures.append(samplers[number % args.clients].sample(prompt, 1, params, include_prompt_logprobs=True))
            results = [future.result() for future in futures]
            for number, result in enumerate(results):
                assert (len(result.prompt_logprobs), len(result.sequences[0].tokens)) == (
                    2 + number % 29,
                    1 + number % 31,
                )
            assert len({result.sequences[0].sequence_id for result in results}) == args.requests
            pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
            rounds.append((round(time.perf_counter() - start, 1), pages * os.sysconf("SC_PAGE_SIZE") >> 20))
    return dict(zip(("seconds", "resident_mib"), zip(*rounds, strict=True), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("rate", "load"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {
        "steps": 10,
        "batch-size": 4,
        "length": 128,
        "clients": 8,
        "requests": 2000,
        "rounds": 20,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    print(json.dumps(rate(args) if args.measure == "rate" else load(args)))


if __name__ == "__main__":
    main()
