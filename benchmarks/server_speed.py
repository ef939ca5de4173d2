"""Measure `jengine serve` through Tinker's SDK, on 127.0.0.1.

rate: a supervised loop through the server, and the same loop in this process.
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


def as_tinker(batch: np.ndarray) -> list[tinker.Datum]:
    weights = np.ones(batch.shape[1] - 1, np.float32)
    return [
        tinker.Datum(tinker.ModelInput.from_ints(row[:-1].tolist()), {"target_tokens": row[1:], "weights": weights})
        for row in batch
    ]


def rate(args: argparse.Namespace) -> dict:
    """The two loops take turns, step by step, so that a change in the machine's speed falls on both."""
    model = jengine.load_model(args.model, lora=jengine.Lora(32, 32, ["all-linear", "lm_head"]))
    engine = jengine.Engine(model, optax.adamw(1e-4, 0.9, 0.95, 1e-12, weight_decay=0), max_grad_norm=None)
    state = engine.init(0)
    shape = WARM_UP + args.steps, args.batch_size, args.length + 1
    batches = np.random.default_rng(0).integers(model.architecture.sizes.vocab_size, size=shape)
    seconds, error = [], 0.0
    with server(args.model), tinker.ServiceClient() as service:
        client = service.create_lora_training_client(args.model, rank=32, seed=0).result()
        for batch in batches:
            start = time.perf_counter()
            served = client.forward_backward(as_tinker(batch), "cross_entropy")
            client.optim_step(tinker.AdamParams()).result()
            loss = served.result().metrics["loss:sum"]

            middle = time.perf_counter()
            state, passed = engine.forward_backward(state, list(map(jengine.Datum.from_tokens, batch)), denominator=1)
            state, stepped = engine.optim_step(state)
            assert len(passed.outputs) == len(batch) and not stepped.skipped
            seconds.append((middle - start, time.perf_counter() - middle))
            error = max(error, abs(loss / float(passed.loss_sum) - 1))
    through_server, own = batches[WARM_UP:, :, 1:].size / np.sum(seconds[WARM_UP:], axis=0)
    share = round(through_server / own, 3)
    return {"served": round(through_server), "in_process": round(own), "share": share, "loss_error": error}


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
        "steps": 20,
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
