"""`jengine doctor`: check this machine, and print each case as it ends."""

import collections
import contextlib
import json
import math
import signal
import sys
import time
from collections.abc import Iterator, Sequence

from jengine.cli.terminal import plain
from jengine.doctor.cases import CASES
from jengine.doctor.run import Machine, Result, describe_machine, run_cases
from jengine.errors import ConfigError, require_choice


def doctor(only: Sequence[str] | None, seconds: float | None, *, as_json: bool) -> int:
    """Returns the exit status. With `as_json` the lines go to standard error."""
    for name in only or ():
        require_choice("--only", name, CASES)
    if seconds is not None and not seconds >= 0:
        raise ConfigError(f"--seconds: expected 0 or more, got {seconds:g}")
    names = [name for name in CASES if name in (only or CASES)]
    start = time.monotonic()
    deadline = math.inf if seconds is None else start + seconds

    def say(text: str) -> None:
        print(plain(text), file=sys.stderr if as_json else sys.stdout, flush=True)

    results = {}
    with exit_on_signals():
        machine = describe_machine(deadline)
        say(machine_text(machine))
        with contextlib.closing(run_cases(names, machine, deadline)) as coming:
            for result in coming:
                results[result.name] = result
                say(result_text(result))
    counts = collections.Counter(x.status for x in results.values())
    took = time.monotonic() - start
    say(f"\n{', '.join(f'{count} {status}' for status, count in counts.most_common())}, in {took:.0f} s")
    if as_json:
        cases = [results[name]._asdict() for name in names]
        print(json.dumps({"machine": machine, "cases": cases, "seconds": round(took, 1)}))
    return 1 if counts["failed"] else 0


@contextlib.contextmanager
def exit_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, which stops the child processes. They do not get the signals."""
    numbers = signal.SIGTERM, signal.SIGHUP
    before = [signal.signal(number, lambda number, _: sys.exit(128 + number)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


def machine_text(machine: Machine) -> str:
    if "device" not in machine:
        return machine.get("problem", "The time ran out before JAX had started.") + "\n"
    card = f"{machine['devices']} x {machine['device']}"
    if machine["platform"] == "gpu":
        card += f", compute capability {machine['compute_capability']}, {machine['memory_gib']} GiB for JAX"
    lines = {
        "Devices": card,
        "Driver": ", ".join(filter(None, (machine["driver"] or "none", machine["cuda"]))),
        "Host": f"{machine['cores']} cores, Python {machine['python']}",
        "Libraries": ", ".join(f"{name} {version}" for name, version in machine["libraries"].items()),
    }
    return "".join(f"{label:<11}{text}\n" for label, text in lines.items())


def result_text(result: Result) -> str:
    figures = ", ".join(f"{name.replace('_', ' ')} {value:.3g}" for name, value in result.figures.items())
    took = f"{result.seconds:.0f} s" if result.seconds else ""
    line = f"{result.status:<11}{result.name:<26}{took:>6}  {result.detail or figures}".rstrip()
    return "\n    ".join([line, *result.output.splitlines()])
