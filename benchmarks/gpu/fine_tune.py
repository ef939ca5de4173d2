"""`jengine train` on a real file at Qwen3-1.7B's shape: its rate, a kill and a resume, and its export."""

import json
import math
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu.record import Stages
from gpu.runner import JENGINE, Runner, TaskError, choices_of, figures_of, script
from gpu.workloads import SHRUNKEN

STEPS, SAVED_STEP = 16, 8
_WARMUP_STEPS = 2


def prepare(runner: Runner, train: Path, held_out: Path, tokenizer: Path) -> list[str]:
    """Write the model's folder and the run's config, and return the arguments of `jengine`."""
    from jengine.cli.workloads import QWEN3_1_7B, WORKLOADS  # It imports JAX, which takes seconds.

    model, chat = runner.scratch / "model", WORKLOADS["chat"]
    model.mkdir(exist_ok=True)
    for path in tokenizer.iterdir():
        if path.is_file() and path.name.startswith(("tokenizer", "special_tokens", "added_tokens", "chat_template")):
            shutil.copyfile(path, model / path.name)
    (model / "config.json").write_text(json.dumps(QWEN3_1_7B | (SHRUNKEN if runner.rehearsal else {})))
    config = {
        "model": {"name": str(model), "pretrained": False, "dtype": "bfloat16"},
        "data": {"train": str(train.resolve()), "eval": str(held_out.resolve())},
        # With rows of 200 tokens, a step is about as large as `chat`'s, and it has the same settings.
        "train": {
            "steps": STEPS,
            "batch_size": 384,
            "microbatch_tokens": chat.microbatch_tokens,
            "recompute": chat.recompute,
        },
        "optimizer": {"learning_rate": 0.0003},
        "checkpoint": {"every": SAVED_STEP, "keep": 1},
        "output_dir": str(runner.scratch / "run"),
    }
    settings = []
    if runner.rehearsal:
        vocabulary = json.loads((model / "tokenizer.json").read_bytes())
        ids = len(vocabulary["model"]["vocab"]) + len(vocabulary["added_tokens"])
        settings = [f"model.overrides.vocab_size={ids}", "train.batch_size=4", "train.microbatch_tokens=2048"]
    (runner.scratch / "train.yaml").write_text(json.dumps(config))
    return ["train", str(runner.scratch / "train.yaml"), *settings]


def measure(runner: Runner, arguments: Sequence[str], torch_python: str) -> Stages:
    run = runner.scratch / "run"
    try:
        # The run goes on while it saves, so the kill comes some steps after the checkpoint.
        killed = runner.run("jengine train", [*JENGINE, *arguments], (run / f"checkpoints/step-{SAVED_STEP}").exists)
        _require(killed.how == "killed", "the run ended before it could be killed")
        before = _metrics(run)
        # Later steps share the machine with the save.
        timed = before[_WARMUP_STEPS:SAVED_STEP]
        entry = {
            "jengine": round(statistics.median(step["tokens_per_second"] for step in timed), 1),
            "peer": None,
            "choices": choices_of(killed, runner.machine),
            "peak_gib": timed[-1].get("device_memory_gib"),
            "data_wait_share": round(statistics.mean(step["data_wait_share"] for step in timed), 4),
            "killed_after_step": len(before),
        }
        runner.say(f"timed      train: {entry['jengine']:,.0f} tokens/s, and killed it after step {len(before)}")
        yield entry

        resumed = runner.run("jengine train, again", [*JENGINE, *arguments])
        after = _metrics(run)
        entry |= {"held_out_loss": [after[0]["initial_eval_loss"], after[-1]["eval_loss"]]}
        yield entry
        _require(f"resuming after step {SAVED_STEP}" in resumed.output, f"it did not resume after step {SAVED_STEP}")
        _check_resumed(before, after)
        first, last = entry["held_out_loss"]
        _require(last < first, f"the held-out loss went from {first:.3f} to {last:.3f}")

        loaded = runner.run("loading the export", [*script("load_export", torch_python), str(run / "model")])
        runner.say(f"passed     train: it resumed, its held-out loss fell from {first:.2f} to {last:.2f}, and it loads")
        yield entry | figures_of(loaded, "export_loss")
    finally:
        shutil.rmtree(run, ignore_errors=True)  # A checkpoint takes 20 GB.


def _metrics(run: Path) -> list[dict[str, Any]]:
    """Without a last line that the kill cut short."""
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().split("\n")[:-1]]


def _check_resumed(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> None:
    _require([x["step"] for x in after] == list(range(1, STEPS + 1)), "the resumed run did not log each step once")
    if len(before) > SAVED_STEP:
        # Only the first repeated step has the very same weights. A card sums some gradients in no fixed order.
        old, new = before[SAVED_STEP]["loss"], after[SAVED_STEP]["loss"]
        _require(math.isclose(old, new, rel_tol=1e-3), f"a step's loss was {old:.4f}, and {new:.4f} once resumed")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise TaskError(problem)
