"""What the tasks of one measuring run share: the machine, the deadline, the log, and a way to run commands."""

import dataclasses
import json
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gpu import variants
from jengine.cli.terminal import plain
from jengine.doctor.jobs import Ended, Job, run_job
from jengine.doctor.run import Machine
from jengine.installation import cache_folder

JENGINE = [sys.executable, "-P", "-m", "jengine"]
# A command that hangs must count as failed, or every later run would wait for it again.
JOB_SECONDS = 300
_SLOW_JOBS = {"generate sample": 600}


class OutOfTimeError(Exception):
    pass


class TaskError(Exception):
    pass


def script(name: str, python: str = sys.executable) -> list[str]:
    return [python, "-P", str(Path(__file__).with_name(f"{name}.py"))]


@dataclasses.dataclass(frozen=True)
class Runner:
    machine: Machine
    deadline: float  # By `time.monotonic`.
    scratch: Path
    log: Path

    @property
    def rehearsal(self) -> bool:
        return self.machine["platform"] != "gpu"

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    def say(self, text: str) -> None:
        print(plain(text), flush=True)
        self.note(text)

    def note(self, text: str) -> None:
        with self.log.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def job(self, name: str, command: Sequence[str], **variables: str) -> Job:
        """On one device, and with a compilation cache that outlasts this run."""
        cache = os.environ.get("JAX_COMPILATION_CACHE_DIR") or cache_folder("compiled") or self.scratch / "compiled"
        shared = {
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
            "JAX_NUM_CPU_DEVICES": "1",
            "JAX_COMPILATION_CACHE_DIR": str(cache),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])])),
        }
        if (task := name.rpartition(" ")[2]) in variants.VARIANTS:
            shared[variants.VARIABLE] = task
        return Job(name, command, math.inf if self.rehearsal else _SLOW_JOBS.get(name, JOB_SECONDS), shared | variables)

    def run(self, name: str, command: Sequence[str], kill_when: Callable[[], bool] = lambda: False) -> Ended:
        """Raises unless the command succeeds, or is killed as asked."""
        try:
            ended = run_job(self.job(name, command)._replace(kill_when=kill_when), self.deadline)
        except OSError as error:
            raise TaskError(f"{name} did not start: {error}") from None
        self.note_output(ended)
        if ended.how != "killed":
            require_success(ended)
        return ended

    def note_output(self, ended: Ended) -> None:
        self.note(f"--- {ended.name}, {ended.seconds:.0f} s\n{ended.output}")


def require_success(ended: Ended) -> None:
    if ended.how == "deadline":
        raise OutOfTimeError
    if ended.problem:
        raise TaskError(f"{ended.name}: {ended.problem}")


def figures_of(ended: Ended, key: str) -> dict[str, Any]:
    """The last line of JSON that has this key. Libraries print lines of their own around it."""
    for line in reversed(ended.output.splitlines()):
        if line.startswith("{") and f'"{key}"' in line:
            try:
                return json.loads(line)
            except ValueError:
                continue
    raise TaskError(f"{ended.name} printed no line of JSON with {key}")


def choices_of(ended: Ended, machine: Machine) -> list[str]:
    """What the Engine said of its kernels. A run off the tuned path gives no figure, though the log has it."""
    for line in ended.output.splitlines():
        if "portable twin" in line and line.startswith("warning: "):
            raise TaskError(f"{ended.name}: {line.removeprefix('warning: ')}")
    if machine.get("compute_capability") == "9.0" and "Hopper attention" not in ended.output:
        raise TaskError(f"{ended.name} did not run on the Hopper kernels")
    return [line for line in ended.output.splitlines() if " attention" in line or line.startswith("warning: ")]
