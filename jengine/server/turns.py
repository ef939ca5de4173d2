"""Share the devices' time equally among the training clients and sampling."""

import abc
import asyncio
import functools
import math
import time

# A pass, its optimizer step and the next pass, so that the host prepares a batch while the devices work.
# Only a lane that has been alone for a while runs ahead so, since any other would wait for all three.
_IN_FLIGHT, _ALONE_SECONDS = 3, 60
_LONGEST_TURN_SECONDS = 30  # A lane is charged no more, or it would wait for minutes after it has compiled.


class Lane(abc.ABC):
    used = 0.0  # Seconds.
    last_turn = -math.inf

    @abc.abstractmethod
    def wants_turn(self) -> bool: ...

    @abc.abstractmethod
    def take_turn(self) -> asyncio.Future | None:
        """Start one command, and give what ends with it. None if the lane must wait for its last one."""

    def needs_disk(self) -> bool:
        """Whether its next command saves or loads a checkpoint."""
        return False


class Turns:
    """The lane that has used the least time goes next. One that was idle has saved none up.

    Files are written beside the turns, one checkpoint at a time. A second save would hold up the Worker.
    """

    def __init__(self) -> None:
        self.lanes: list[Lane] = []
        self._running: set[asyncio.Future] = set()
        self._on_disk: set[asyncio.Future] = set()
        self._clock = 0.0  # What the last lane to go had used.
        self._last_end = 0.0

    def advance(self) -> None:
        """Call it whenever a lane may have new work."""
        while waiting := [x for x in self.lanes if x.wants_turn() and not (self._on_disk and x.needs_disk())]:
            lane, now = min(waiting, key=lambda lane: lane.used), time.monotonic()
            alone = len(waiting) == 1 and all(x is lane or now - x.last_turn > _ALONE_SECONDS for x in self.lanes)
            group = self._on_disk if lane.needs_disk() else self._running
            if len(self._running) >= (_IN_FLIGHT if alone else 1) or (turn := lane.take_turn()) is None:
                return
            self._clock = lane.used = max(lane.used, self._clock)
            lane.last_turn = now
            group.add(turn)
            turn.add_done_callback(functools.partial(self._end, lane, now))

    async def finish(self) -> None:
        """Give no more turns, and wait for those that run."""
        self.lanes.clear()
        await asyncio.gather(*self._running, *self._on_disk, return_exceptions=True)

    def _end(self, lane: Lane, start: float, turn: asyncio.Future) -> None:
        now = time.monotonic()
        if turn in self._running:  # It had the devices only from the end of the one before it.
            start, self._last_end = max(start, self._last_end), now
        lane.used += min(now - start, _LONGEST_TURN_SECONDS)
        self._running.discard(turn)
        self._on_disk.discard(turn)
        self.advance()
