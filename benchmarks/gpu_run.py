"""Measure what is unmeasured or stale on this machine's card, most valuable first, and stop within the time.

Run it again to go on. On a CPU it is a rehearsal with shrunken workloads, and writes only to --out.
See benchmarks/README.md.
"""

import argparse
import contextlib
import importlib.util
import shlex
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from gpu import fine_tune, record, targets, workloads
from gpu.line import Line
from gpu.runner import OutOfTimeError, Runner, TaskError
from gpu.variants import VARIANTS
from gpu.workloads import SAMPLE
from jengine.cli.commands import set_up_gpus
from jengine.cli.doctor import exit_on_signals, machine_text, result_text
from jengine.doctor.cases import CASES
from jengine.doctor.run import count_workers, describe_machine, run_cases
from jengine.errors import suggest

DOCTOR, TRAIN = "doctor", "train"
# A case and a workload may share a name, so a case is given as doctor:NAME.
TASKS = [DOCTOR, *(f"{DOCTOR}:{name}" for name in CASES), *targets.TIMED]
# For killing what still runs, and writing the record.
_LEAVING_SECONDS = 3
# First guesses of how long things take on a card. A task that has been timed goes by its own last time.
_GUESSES = {"compile": 80, TRAIN: 170, "workload": 20, "peer": 50, SAMPLE: 80, "generate": 230}
_REHEARSAL_SHARE = 0.25
# What the autotuner takes of the card while a full-size step compiles.
_COMPILE_GIB = 5
_WAITING = 4  # The workloads that get ready while one is timed.


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, required=True, help="the time for everything")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets the record, a log and the traces")
    parser.add_argument("--peer", metavar="COMMAND", help="times a peer; {peer} and {workload} are filled in")
    parser.add_argument("--train", type=Path, metavar="FILE", help="the rows for jengine train")
    parser.add_argument("--eval", type=Path, metavar="FILE", help="its held-out rows")
    parser.add_argument("--tokenizer", type=Path, metavar="DIR", help="its tokenizer, with a chat template")
    parser.add_argument(
        "--torch-python", default=sys.executable, metavar="PYTHON", help="loads its export, and runs two peers"
    )
    parser.add_argument("--only", nargs="+", metavar="TASK", help="doctor, doctor:CASE, a workload, a variant or train")
    args = parser.parse_args(argv)
    if not args.seconds > 0:
        parser.error(f"--seconds: expected a positive number, got {args.seconds:g}")
    for task in args.only or ():
        if task not in TASKS:
            parser.error(f"--only: there is no task {task!r}; {suggest(task, TASKS)}")
    files = {"--train": args.train, "--eval": args.eval, "--tokenizer": args.tokenizer}
    if any(files.values()) or TRAIN in (args.only or ()):
        for flag, path in files.items():
            if path is None:
                parser.error(f"train needs --train, --eval and --tokenizer, and {flag} is not given")
            if not path.exists():
                parser.error(f"{flag}: {path} does not exist")
        if not (args.tokenizer / "tokenizer.json").is_file():
            parser.error(f"--tokenizer: {args.tokenizer} has no tokenizer.json")
        if not importlib.util.find_spec("pydantic"):
            parser.error("train needs pydantic, which is not installed")
    if not metadata.entry_points(group="jengine.models"):
        parser.error("jengine must be installed, and not only on the path: its models are found by entry points")
    try:
        args.peer = args.peer and shlex.split(args.peer)
    except ValueError as error:
        parser.error(f"--peer: {error}")
    if args.peer and not any("{workload}" in word for word in args.peer):
        parser.error("--peer: the command needs {workload}, as in 'python peer.py {peer} {workload}'")
    return args


class Run:
    def __init__(self, args: argparse.Namespace, runner: Runner, book: record.Book) -> None:
        self.args, self.runner, self.book = args, runner, book

    def doctor(self) -> None:
        only = self.args.only
        if only:
            names = [name for name in CASES if DOCTOR in only or f"{DOCTOR}:{name}" in only]
        else:
            names = self.book.due(DOCTOR, CASES)
        with contextlib.closing(run_cases(names, self.runner.machine, self.runner.deadline)) as results:
            for result in results:
                self.runner.say(result_text(result))
                if result.status != "not run":
                    entry = {"status": result.status, "detail": result.detail, "seconds": result.seconds}
                    self.book.write(DOCTOR, result.name, entry | result.figures)

    def due_workloads(self) -> list[str]:
        if self.args.only:
            return [name for name in targets.TIMED if name in self.args.only]
        due = self._unmeasured()
        if TRAIN in due and not self.args.train:
            self.runner.say("train is left out: it needs --train, --eval and --tokenizer")
            due.remove(TRAIN)
        return due

    def measure(self, due: list[str]) -> None:
        """Compile as many as fit side by side, and then time them one at a time, with the card to themselves."""
        while chosen := self._fitting(due):
            due = [name for name in due if name not in chosen]
            workers = count_workers(self.runner.machine, _COMPILE_GIB)
            # The sampler sizes its cache by the card's free memory, so it compiles only with the card to itself.
            commands = {name: self._command(name) for name in chosen if name != SAMPLE}
            compiled = workloads.precompile(self.runner, commands, workers)
            # A peer needs nearly all of the card, and lasts long enough for the next workload to get ready.
            ahead = 1 if self.args.peer else min(workers, _WAITING)
            # One that was not compiled ahead would autotune on the card while another is timed.
            waiting = {name: commands[name] for name in chosen if name in compiled and name != TRAIN}
            with Line(self.runner, waiting, ahead, self.args.out / "traces") as line:
                for name in chosen:
                    if self._estimate(name) <= self.runner.left:
                        self._time(name, line, compiled.get(name))
                    else:
                        line.drop(name)

    def left(self) -> list[str]:
        """What this machine could still add to the record."""
        possible = [name for name, case in CASES.items() if case.needs not in self.runner.machine["lacks"]]
        return [f"{DOCTOR}:{name}" for name in self.book.due(DOCTOR, possible)] + self._unmeasured()

    def _unmeasured(self) -> list[str]:
        entries = self.book.record["workloads"]
        unfinished = [name for name in targets.TIMED if name in entries and not self._whole(name, entries[name])]
        return sorted(self.book.due("workloads", targets.TIMED, unfinished), key=VARIANTS.__contains__)

    def _time(self, name: str, line: Line, compile_seconds: float | None) -> None:
        start, args = time.monotonic(), self.args
        if name == TRAIN:
            stages = fine_tune.measure(self.runner, self._command(name), args.torch_python)
        else:
            peer = args.peer and workloads.peer_command(self.runner, name, args.peer, args.torch_python)
            ended = line.run(name, self._command(name))
            if '"tokens_per_second"' in ended.output:
                self._attempt("profiles", name, workloads.profile(self.runner, name, ended), start)
            stages = workloads.measure(self.runner, name, ended, peer)
        more = {"cold_compile_seconds": compile_seconds}
        # Kept here, since the other workload's own entry may be replaced by one from a later source.
        if beside := targets.rate_beside(name, record.installed_source(), self.book.record["workloads"]):
            more["beside"] = beside
        self._attempt("workloads", name, (entry | more for entry in stages), start)

    def _attempt(self, section: str, name: str, stages: record.Stages, start: float) -> None:
        """Record each stage's figures as they come, so that a later failure or the deadline loses none."""
        try:
            for entry in stages:
                self.book.write(section, name, entry | {"seconds": round(time.monotonic() - start, 1)})
        except OutOfTimeError:
            self.runner.say(f"not run    {name}: the time ran out")
        except TaskError as error:
            self.book.write_failure(section, name, str(error))
            self.runner.say(f"failed     {name}: {error}")

    def _command(self, name: str) -> list[str]:
        """The arguments of `jengine`."""
        if name == TRAIN:
            return fine_tune.prepare(self.runner, self.args.train, self.args.eval, self.args.tokenizer)
        return workloads.arguments(name, self.runner.rehearsal)

    def _whole(self, name: str, entry: record.Entry) -> bool:
        if name == TRAIN:
            return "export_loss" in entry
        return bool(entry["peer"]) or not (self.args.peer and targets.TIMED[name].peer)

    def _fitting(self, due: list[str]) -> list[str]:
        left, chosen = self.runner.left - self._estimate("compile"), []
        for name in due:
            if (seconds := self._estimate(name)) <= left:
                left -= seconds
                chosen.append(name)
        return chosen

    def _estimate(self, name: str) -> float:
        last = self.book.record["workloads"].get(name, {})
        if "seconds" in last and self._whole(name, last):
            return 1.1 * last["seconds"]
        peer = name in targets.TIMED and self.args.peer and targets.TIMED[name].peer
        guess = _GUESSES.get(name, _GUESSES["workload"]) + (_GUESSES.get(peer, _GUESSES["peer"]) if peer else 0)
        return guess * (_REHEARSAL_SHARE if self.runner.rehearsal else 1)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    deadline = time.monotonic() + args.seconds - _LEAVING_SECONDS
    set_up_gpus()
    args.out.mkdir(parents=True, exist_ok=True)
    with exit_on_signals(), tempfile.TemporaryDirectory() as scratch:
        machine = describe_machine(deadline)
        runner = Runner(machine, deadline, Path(scratch), args.out / "log.txt")
        runner.say(machine_text(machine))
        if "device" not in machine:
            return 1 if machine else 0
        if runner.rehearsal and "driver" not in machine["lacks"]:
            runner.say("The driver lists a card, but JAX runs on the CPU. For a rehearsal, set JAX_PLATFORMS=cpu.")
            return 1
        run = Run(args, runner, record.Book(machine, args.out))
        run.doctor()
        run.measure(run.due_workloads())
    failed = [task.removeprefix("workloads:") for task in run.book.failed()]
    runner.say(f"\nFailed: {', '.join(failed) or 'nothing'}\nLeft: {', '.join(run.left()) or 'nothing'}")
    runner.say(f"The record is {run.book.path}")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except record.RecordError as error:
        sys.exit(str(error))
