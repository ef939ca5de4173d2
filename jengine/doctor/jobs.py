"""Run commands side by side, each with a time limit, so that a hang or a crash costs one of them."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

_POLL_SECONDS = 0.02


class Job(NamedTuple):
    name: str
    command: Sequence[str]
    seconds: float
    variables: Mapping[str, str] = {}  # Added to this process's environment.
    alone: bool = False
    kill_when: Callable[[], bool] = lambda: False


class Ended(NamedTuple):
    """`how` is `limit` if the job ran past its own time, and `deadline` if the time for all jobs ran out first."""

    name: str
    how: Literal["exited", "killed", "limit", "deadline"]
    status: int | None = None
    output: str = ""  # Standard output and standard error.
    seconds: float = 0.0

    @property
    def problem(self) -> str | None:
        if self.how != "exited":
            return "the time ran out" if self.how == "deadline" else f"it was stopped after {self.seconds:.0f} s"
        if not self.status:
            return None
        if self.status < 0:
            return f"it crashed ({signal.strsignal(-self.status)})"
        last_line = self.output.strip().rpartition("\n")[2]
        return f"it ended with status {self.status}: {last_line:.300}"


def run_jobs(jobs: Iterable[Job], workers: int, deadline: float) -> Generator[Ended, None, None]:
    """Start the jobs in order, and yield each as it ends. `deadline` is by `time.monotonic`.

    Closing the generator kills what still runs.
    """
    waiting = list(jobs)
    running: list[_Running] = []
    try:
        while running or (waiting and time.monotonic() < deadline):
            while waiting and time.monotonic() < deadline and _has_room(waiting[0], running, workers):
                running.append(_Running(waiting.pop(0)))
            time.sleep(_POLL_SECONDS)
            for one in list(running):
                if ended := one.poll(deadline):
                    running.remove(one)
                    yield ended
        yield from (Ended(job.name, "deadline") for job in waiting)
    finally:
        for one in running:
            one.stop()


def run_job(job: Job, deadline: float) -> Ended:
    [ended] = run_jobs([job], 1, deadline)
    return ended


def _has_room(job: Job, running: Sequence["_Running"], workers: int) -> bool:
    alone = job.alone or any(one.job.alone for one in running)
    return len(running) < (1 if alone else workers)


@dataclasses.dataclass(eq=False)
class _Running:
    job: Job

    def __post_init__(self) -> None:
        self._start = time.monotonic()
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (`stop` closes it.)
        # In a group of its own, so that `stop` also reaches the compilers and workers that it starts.
        self._process = subprocess.Popen(
            self.job.command,
            env=os.environ | dict(self.job.variables),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )

    def poll(self, deadline: float) -> Ended | None:
        now, status = time.monotonic(), self._process.poll()
        how: Literal["exited", "killed", "limit", "deadline"]
        if status is not None:
            how = "exited"
        elif self.job.kill_when():
            how = "killed"
        elif now - self._start > self.job.seconds:
            how = "limit"
        elif now > deadline:
            how = "deadline"
        else:
            return None
        return Ended(self.job.name, how, status, self.stop(), now - self._start)

    def stop(self) -> str:
        """Kill whatever is left of the job, and return its output."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A process that is stuck in the driver may not die at all.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        with self._output:
            self._output.seek(0)
            return self._output.read()
