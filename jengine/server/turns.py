"""Share the devices' time equally among the training clients and sampling."""

import abc
import asyncio
import functools
import time

# A pass, its optimizer step and the next pass, so that the host prepares a batch while the devices work.
_IN_FLIGHT = 3
_LONGEST_TURN_SECONDS = 30  # A lane is charged no more, or it would wait for minutes after it has compiled.


class Lane(abc.ABC):
    used = 0.0  # Seconds.

    @abc.abstractmethod
    def wants_turn(self) -> bool: ...

    @abc.abstractmethod
    def take_turn(self) -> asyncio.Future | None:
        """Start one command, and give what ends with it. None if the lane must wait for its last one."""


class Turns:
    """The lane that has used the least time goes next. One that was idle has saved none up."""

    def __init__(self) -> None:
        self.lanes: list[Lane] = []
        self._running: set[asyncio.Future] = set()
        self._clock = 0.0  # What the last lane to go had used.
        self._last_end = 0.0

    def advance(self) -> None:
        """Call it whenever a lane may have new work."""
        while len(self._running) < _IN_FLIGHT and (waiting := [lane for lane in self.lanes if lane.wants_turn()]):
            lane = min(waiting, key=lambda lane: lane.used)
            if (turn := lane.take_turn()) is None:
                return
            self._clock = lane.used = max(lane.used, self._clock)
            self._running.add(turn)
            turn.add_done_callback(functools.partial(self._charge, lane, time.monotonic()))

    async def finish(self) -> None:
        """Give no more turns, and wait for those that run."""
        self.lanes.clear()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _charge(self, lane: Lane, start: float, turn: asyncio.Future) -> None:
        now = time.monotonic()
        lane.used += min(now - max(start, self._last_end), _LONGEST_TURN_SECONDS)
        self._last_end = now
        self._running.remove(turn)
        self.advance()
