"""Compile, time and profile the workloads of `jengine bench`, and time their peers."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpu.record import Stages
from gpu.runner import Runner, TaskError, choices_of, figures_of, require_success, script
from gpu.targets import TIMED
from gpu.variants import VARIANTS
from jengine.doctor.jobs import Ended, run_jobs

SAMPLE, HYBRID = "sample", "hybrid"
SHRUNKEN = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_SHRUNKEN_CONFIG, _SHRUNKEN_LENGTH = SHRUNKEN | {"vocab_size": 512}, 16
_SHRUNKEN_TEXT = [f"{key}={value}" for key, value in _SHRUNKEN_CONFIG.items()]
_SHRUNKEN_HYBRID = _SHRUNKEN_CONFIG | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
_SHRUNKEN_TOWER = ["depth=1", "hidden_size=32", "intermediate_size=32", "num_heads=2", "out_hidden_size=32"]
_SHRUNKEN_MODELS = {
    "moe": [*_SHRUNKEN_TEXT, "num_experts=4", "num_experts_per_tok=2", "moe_intermediate_size=16"],
    HYBRID: [f"{key}={value}" for key, value in _SHRUNKEN_HYBRID.items()],
    "vlm": [
        *(f"text_config.{setting}" for setting in _SHRUNKEN_TEXT),
        *(f"vision_config.{setting}" for setting in (*_SHRUNKEN_TOWER, "deepstack_visual_indexes=[0]")),
        "image_token_id=510",
        "video_token_id=511",
    ],
}


def arguments(name: str, rehearsal: bool) -> list[str]:
    """Of `jengine`."""
    if variant := VARIANTS.get(name):
        return [*arguments(variant.workload, rehearsal), *(() if rehearsal else variant.flags)]
    if not rehearsal:
        return ["bench", name]
    sizes = ["--steps", "3", "--max-length", str(_SHRUNKEN_LENGTH)]
    if name != SAMPLE:
        sizes += ["--microbatch-tokens", "256"]
    return ["bench", name, *_SHRUNKEN_MODELS.get(name, _SHRUNKEN_TEXT), *sizes]


def precompile(runner: Runner, commands: Mapping[str, Sequence[str]], workers: int) -> dict[str, float]:
    """Fill the compilation cache for these `jengine` commands, and return the seconds that each took.

    One that fails here is still timed, and then shows its own error.
    """
    # This allocator gives the autotuner's buffers back to the card at once.
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    jobs = [runner.job(name, [*script("precompile"), *words], **sharing) for name, words in commands.items()]
    seconds = {}
    with contextlib.closing(run_jobs(jobs, workers, runner.deadline)) as results:
        for ended in results:
            runner.note_output(ended._replace(name=f"compiling {ended.name}"))
            if ended.problem:
                runner.say(f"{ended.name} was not compiled ahead: {ended.problem}")
            else:
                seconds[ended.name] = round(ended.seconds, 1)
                runner.say(f"compiled   {ended.name} in {ended.seconds:.0f} s")
    return seconds


def write_work(folder: Path, rollouts: Sequence[Any], **model: Any) -> str:
    """The file that generate.py takes."""
    path = folder / "rollouts.json"
    path.write_text(json.dumps(model | {"rollouts": rollouts}))
    return str(path)


def generate_command(runner: Runner, python: str) -> list[str]:
    """The peer of `sample`."""
    from jengine.cli.workloads import QWEN3_1_7B, SAMPLING  # It imports JAX, which takes seconds.

    config: dict[str, Any] = QWEN3_1_7B | (_SHRUNKEN_CONFIG if runner.rehearsal else {})
    rollouts = SAMPLING.rollouts(config["vocab_size"], _SHRUNKEN_LENGTH if runner.rehearsal else None)
    work = write_work(runner.scratch, rollouts, config=config)
    return [*script("generate", python), work, "--device", "cpu" if runner.rehearsal else "cuda"]


def hybrid_command(runner: Runner, python: str) -> list[str]:
    """The peer of `hybrid`, whose samples all have one length."""
    from jengine.cli.workloads import WORKLOADS

    workload, work = WORKLOADS[HYBRID], runner.scratch / "hybrid.json"
    lengths = workload.lengths(np.random.default_rng(0))
    config = workload.config | (_SHRUNKEN_HYBRID if runner.rehearsal else {})
    shape = len(lengths), _SHRUNKEN_LENGTH if runner.rehearsal else int(lengths[0])
    work.write_text(json.dumps({"config": config, "shape": shape}))
    return [*script(HYBRID, python), str(work), "--device", "cpu" if runner.rehearsal else "cuda"]


def peer_command(runner: Runner, name: str, given: Sequence[str], python: str) -> Sequence[str]:
    """Two peers' scripts are the project's own. `python` runs them."""
    own = {SAMPLE: generate_command, HYBRID: hybrid_command}
    return own[name](runner, python) if name in own else given


def measure(runner: Runner, name: str, ended: Ended, of_peer: Sequence[str] | None) -> Stages:
    """The figures of the workload that has just ended, and straight after it its peer's."""
    runner.note_output(ended)
    try:
        own = figures_of(ended, "tokens_per_second")
    except TaskError:
        require_success(ended)  # Only now, because the figures still count if just the profile failed.
        raise
    entry = {"jengine": own.pop("tokens_per_second"), "peer": None, "choices": choices_of(ended, runner.machine)} | own
    runner.say(f"timed      {name}: {entry['jengine']:,.0f} tokens/s")
    yield entry

    if of_peer and (peer := TIMED[name].peer):
        command = [word.replace("{peer}", peer).replace("{workload}", name) for word in of_peer]
        other = figures_of(runner.run(f"{peer} {name}", command), "tokens_per_second")
        rate = other["tokens_per_second"]
        if not isinstance(rate, int | float) or not rate > 0:
            raise TaskError(f"{peer} {name} printed {rate!r} for tokens_per_second")
        runner.say(f"timed      {name} on {peer}: {rate:,.0f} tokens/s, so the ratio is {entry['jengine'] / rate:.2f}")
        yield entry | {"peer": rate, "peer_peak_gib": other.get("peak_gib")}


def profile(runner: Runner, name: str, ended: Ended) -> Stages:
    require_success(ended._replace(name=f"the profile of {name}"))
    entry = figures_of(ended, "kernels")
    runner.say(f"profiled   {name}: {entry['kernel_ms']:.0f} ms of kernels in a step of {entry['step_ms']:.0f} ms")
    yield entry
