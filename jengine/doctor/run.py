"""Describe the machine, and run the cases that it can."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jengine.doctor.cases import CASES, Figures
from jengine.doctor.jobs import Ended, Job, run_job, run_jobs

Machine = dict[str, Any]  # See `machine.describe`. It has only a `problem` if JAX did not start.
MACHINE = "machine"
_MACHINE_SECONDS = 120
_CASE_SECONDS = {"gpu": 180, "cpu": 900}
# What a case may take of a card, with its CUDA context.
_CASE_GIB = 3
_OUTPUT_LINES = 60


class Result(NamedTuple):
    name: str
    status: Literal["passed", "failed", "skipped", "not run"]
    detail: str = ""
    seconds: float = 0.0
    figures: Figures = {}  # noqa: RUF012 (It is never changed.)
    output: str = ""  # The end of what a failed case wrote, with its traceback.


def describe_machine(deadline: float) -> Machine:
    """In a process of its own, since starting JAX may crash or hang, and would hold the card."""
    with tempfile.TemporaryDirectory() as folder:
        result = _result(run_job(_job(MACHINE, _MACHINE_SECONDS, folder), deadline), folder)
    if result.status == "passed":
        return result.figures
    return {"problem": f"JAX did not start: {result.detail}"} if result.status == "failed" else {}


def run_cases(names: Sequence[str], machine: Machine, deadline: float) -> Generator[Result, None, None]:
    """A result for each name, as it comes. `deadline` is by `time.monotonic`."""
    runnable = []
    for name in names:
        if "problem" in machine:
            yield Result(name, "failed", machine["problem"])
        elif not machine:
            yield Result(name, "not run", "the time ran out")
        elif lack := machine["lacks"].get(CASES[name].needs):
            yield Result(name, "skipped", lack)
        else:
            runnable.append(name)
    if not runnable:
        return
    with tempfile.TemporaryDirectory() as folder:
        seconds = _CASE_SECONDS.get(machine["platform"], _CASE_SECONDS["gpu"])
        jobs = [_job(name, seconds, folder) for name in runnable]
        with contextlib.closing(run_jobs(jobs, count_workers(machine, _CASE_GIB), deadline)) as ended:
            yield from (_result(one, folder) for one in ended)


def count_workers(machine: Machine, gib_each: float) -> int:
    """How many processes can share the cores and the card."""
    if machine["exclusive"]:
        return 1
    fitting = int(machine["memory_gib"] // gib_each) if machine["memory_gib"] else machine["cores"]
    return max(1, min(machine["cores"], fitting))


def _job(name: str, seconds: float, folder: str) -> Job:
    variables = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The cases share the card.
        # What was compiled or checked on an earlier day is no evidence of today.
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XDG_CACHE_HOME": folder,
        "HF_HUB_OFFLINE": "1",
    }
    platforms = os.environ.get("JAX_PLATFORMS")
    if platforms and "cpu" not in platforms:
        variables["JAX_PLATFORMS"] = f"{platforms},cpu"  # The references run there.
    command = [sys.executable, "-P", "-m", "jengine.doctor.worker", name, str(Path(folder, name)), str(seconds)]
    if name == MACHINE:
        return Job(name, command, seconds, variables)
    return Job(name, command, seconds, variables | dict(CASES[name].variables), CASES[name].alone)


def _result(ended: Ended, folder: str) -> Result:
    seconds = round(ended.seconds, 1)
    if ended.how == "deadline":
        return Result(ended.name, "not run", str(ended.problem), seconds)
    try:
        report = json.loads(Path(folder, ended.name).read_bytes())
    except (OSError, ValueError):
        report = {"problem": ended.problem or "it ended without a result"}
    if problem := report.get("problem") or ended.problem:
        return Result(ended.name, "failed", problem, seconds, {}, "\n".join(ended.output.splitlines()[-_OUTPUT_LINES:]))
    return Result(ended.name, "passed", "", seconds, report["figures"])
