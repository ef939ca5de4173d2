"""Workloads that wait in line for the card, so that each traces and loads its programs while another is timed."""

import concurrent.futures
import math
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from gpu.runner import JOB_SECONDS, Runner
from jengine.doctor.jobs import Ended, run_job

TIMED = [sys.executable, "-P", "-m", "gpu.timed"]


class Line:
    """`commands` are arguments of `jengine`, in the order of their turns.

    At most `ahead` of them wait at a time, because each holds some of the card for its CUDA context.
    """

    def __init__(self, runner: Runner, commands: Mapping[str, Sequence[str]], ahead: int, traces: Path) -> None:
        self._runner, self._unstarted, self._ahead, self._traces = runner, dict(commands), ahead, traces
        self._turns = Path(tempfile.mkdtemp(dir=runner.scratch))
        self._waiting: dict[str, tuple[concurrent.futures.Future[Ended], threading.Event]] = {}
        self._pool = concurrent.futures.ThreadPoolExecutor(ahead + 1)
        self._stops: list[threading.Event] = []

    def __enter__(self) -> Self:
        self._traces.mkdir(exist_ok=True)
        self._fill()
        return self

    def __exit__(self, *_: object) -> None:
        for stop in self._stops:
            stop.set()
        self._pool.shutdown()

    def run(self, name: str, command: Sequence[str]) -> Ended:
        """Give this workload the card, and wait until it ends. One that is not in line starts only now."""
        if name not in self._waiting:
            self._start(name, command)
        ended, stop = self._waiting.pop(name)
        (self._turns / name).touch()
        self._fill()
        if not concurrent.futures.wait([ended], None if self._runner.rehearsal else JOB_SECONDS).done:
            stop.set()
        return ended.result()

    def drop(self, name: str) -> None:
        if name in self._waiting:
            self._waiting.pop(name)[1].set()
            self._fill()

    def _fill(self) -> None:
        while self._unstarted and len(self._waiting) < self._ahead:
            name = next(iter(self._unstarted))
            self._start(name, self._unstarted.pop(name))

    def _start(self, name: str, command: Sequence[str]) -> None:
        files = str(self._turns / name), str(self._traces / f"{name}.xplane.pb")
        job, stop = self._runner.job(f"jengine bench {name}", [*TIMED, *files, *command]), threading.Event()
        job = job._replace(seconds=math.inf, kill_when=stop.is_set)
        self._stops.append(stop)
        self._waiting[name] = self._pool.submit(run_job, job, self._runner.deadline), stop
