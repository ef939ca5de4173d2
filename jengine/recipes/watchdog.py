"""Name a process that hangs, and end the job.

JAX's heartbeats come from a thread of their own, so they go on while a hook, a read or a collective is stuck.
Once a process has stood still for the limit, it asks all how they stand. If none has moved in that time, all exit.
"""

import contextlib
import enum
import faulthandler
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jengine.parallel.group import Group
from jengine.parallel.roll_call import RollCall
from jengine.recipes.monitoring.compile_timer import CompileTimer

logger = logging.getLogger(__name__)
EXIT_STATUS = 124  # As that of `timeout`.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5
_ANSWER_SECONDS = 20  # Python's lock may be held for a while by a healthy process.
_MOST_NAMED = 8
LONGEST_WORK_SECONDS = 4 * 3600  # After this the clock runs in a save or a compilation too, since those can hang.
# A thread whose innermost frame is in one of these has called into XLA.
_ON_DEVICES = ("jax.", "jaxlib.", "jengine.engine.", "jengine.step.", "jengine.parallel.")
# Downloads, saves, loads and exports may take long, also in a hook.
_UNTIMED = ("jengine.io.hub.", "jengine.io.checkpoint.", "jengine.io.background.", "jengine.io.export.")


class Waits(enum.IntEnum):
    """What a thread waits for, with the likeliest cause of a hang first."""

    NOTHING = 0
    DEVICES = 1
    PROCESSES = 2


class Standing(NamedTuple):
    idle: float  # Seconds since it last moved on.
    waits: int
    moves: int
    doing: str
    place: str


class Watchdog:
    """Within its block, it watches the thread that entered. All processes enter together. One alone is not watched."""

    def __init__(self, group: Group, minutes: float | None) -> None:
        self._group = group
        self._limit = 60 * (minutes or 0)
        self._patient, self._allowed_until = False, 0.0
        self._doing, self._moves, self._untimed = "the start", 0, 0
        self._began_at = self._moved_at = time.monotonic()
        self._compiling = CompileTimer()
        self._watched = threading.get_ident()
        self._done = threading.Event()
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Watchdog":
        if self._limit and not self._group.alone:
            roll_call = RollCall(self._group, _ANSWER_SECONDS)
            self._moved_at = time.monotonic()
            self._stack.enter_context(self._compiling)
            thread = threading.Thread(target=self._watch, args=[roll_call], name="jengine-watchdog", daemon=True)
            thread.start()
            self._stack.callback(thread.join, _LONGEST_PAUSE_SECONDS)
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._stack.close()

    def move_on(self, doing: str, *, patient: bool = False) -> None:
        """Start the clock again. All processes pass the same points, so the count of them tells who is behind.

        If `patient`, work on the host may take long, and only waiting for devices or processes is timed.
        """
        self._doing, self._moves, self._patient = doing, self._moves + 1, patient
        self._began_at = self._moved_at = time.monotonic()

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        self._untimed += 1
        try:
            yield
        finally:
            self._moved_at = time.monotonic()
            self._untimed -= 1

    @contextlib.contextmanager
    def allowing(self, minutes: float) -> Iterator[None]:
        """Within the block, the clock starts this much later."""
        self._allowed_until = time.monotonic() + 60 * minutes
        try:
            yield
        finally:
            self._allowed_until, self._moved_at = 0.0, time.monotonic()

    def _watch(self, roll_call: RollCall) -> None:
        ask_at, compiled = 0.0, 0.0
        with contextlib.suppress(RuntimeError):  # The coordinator is gone, and JAX ends the process.
            while not self._done.wait(min(max(self._limit / 10, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)):
                if self._untimed or self._compiling.active or self._compiling.seconds != compiled:
                    compiled = self._compiling.seconds
                    self._hold_the_clock()
                standing = self._standing()
                if not (roll_call.is_open() or (standing.idle >= self._limit and time.monotonic() >= ask_at)):
                    continue
                idle, text, hung = roll_call.answer(standing, self._judge) or (0, "", [])
                if hung and not self._done.is_set():
                    self._exit(text, hung)
                ask_at = time.monotonic() + self._limit - idle

    def _hold_the_clock(self) -> None:
        if (now := time.monotonic()) - self._began_at < LONGEST_WORK_SECONDS:
            self._moved_at = now

    def _standing(self) -> Standing:
        frames = list(traceback.walk_stack(sys._current_frames()[self._watched]))  # noqa: SLF001
        modules = [f"{frame.f_globals.get('__name__')}." for frame, _ in frames]
        waits = Waits.DEVICES if modules[0].startswith(_ON_DEVICES) else Waits.NOTHING
        if frames[0][0].f_code.co_qualname.startswith("Group."):
            waits = Waits.PROCESSES
        if waits is Waits.NOTHING and (self._patient or any(module.startswith(_UNTIMED) for module in modules)):
            self._hold_the_clock()
        # The innermost frame that is not the standard library's or JAX's says most.
        foreign = {*sys.stdlib_module_names, "jax"}
        own = (x for x, module in zip(frames, modules, strict=True) if module.partition(".")[0] not in foreign)
        frame, line = next(own, frames[0])
        place = f"{frame.f_code.co_name} ({frame.f_code.co_filename}, line {line})"
        idle = max(time.monotonic() - max(self._moved_at, self._allowed_until), 0)
        return Standing(idle, waits, self._moves, self._doing, place)

    def _judge(self, answers: Mapping[int, Any]) -> tuple[float, str, list[int]]:
        """For how long no process has moved, and if that is too long, the reason and the processes at fault."""
        standings = {member: Standing(*answer) for member, answer in answers.items()}
        idle = min(x.idle for x in standings.values())
        return (idle, "", []) if idle < self._limit else (idle, *blame(self._group.members, standings))

    def _exit(self, text: str, hung: Sequence[int]) -> None:
        """No exception reaches a thread that is inside a collective, so the process ends from here."""
        threading.Timer(_LONGEST_PAUSE_SECONDS, os._exit, [EXIT_STATUS]).start()  # The log may be what hangs.
        logger.error(
            "%s. No process has moved for %.3g minutes (train.hang_minutes), so all exit; "
            "a run resumes from its last checkpoint",
            text,
            self._limit / 60,
        )
        if self._group.own in hung:
            with contextlib.suppress(OSError, ValueError):
                faulthandler.dump_traceback(2)
        # The others need the coordinator to hear the verdict, and JAX aborts them as soon as it is gone.
        time.sleep(3 if self._group.first else 1)
        os._exit(EXIT_STATUS)


def blame(members: Sequence[int], standings: Mapping[int, Standing]) -> tuple[str, list[int]]:
    """Whom the others wait for: those that do not answer, or else wait for nothing, or else are behind."""
    if silent := [member for member in members if member not in standings]:
        return f"process {_listed(silent)} hangs, and does not answer", silent
    worst = min((x.waits, x.moves) for x in standings.values())
    hung = [member for member in members if (standings[member].waits, standings[member].moves) == worst]
    first = standings[hung[0]]
    if first.waits == Waits.DEVICES:
        advice = "look at their GPUs and the links between them" if len(hung) > 1 else "look at its GPUs and links"
        return f"process {_listed(hung)} hangs in {first.doing}, waiting for its devices; {advice}", hung
    return f"process {_listed(hung)} hangs in {first.doing}, at {first.place}", hung


def _listed(members: Sequence[int]) -> str:
    more = f" and {len(members) - _MOST_NAMED} more" if len(members) > _MOST_NAMED else ""
    return ", ".join(map(str, members[:_MOST_NAMED])) + more
