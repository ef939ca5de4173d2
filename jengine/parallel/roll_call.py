"""Ask every process how it stands, from a thread and at any time. A Group's calls need all to be at the same point."""

import json
import logging
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from jengine.parallel import launch
from jengine.parallel.group import Group
from jengine.private_jax import coordinator

logger = logging.getLogger(__name__)
_PAUSE_SECONDS = 0.2
_SILENT_COORDINATOR = "process 0, which runs the coordinator, has not answered for %g seconds; it is stopped or cut off"


class RollCall:
    """The first process to answer starts a round, and judges it. The others learn of it by asking `is_open`."""

    def __init__(self, group: Group, patience: float) -> None:
        """All members make it together. An answer that takes longer than `patience` seconds is left out."""
        self._group, self._patience = group, patience
        self._prefix = f"jengine/roll-call/{group.on_first(lambda: uuid.uuid4().hex)}"
        self._round = 0

    def is_open(self) -> bool:
        # When the coordinator itself falls silent, JAX ends the job without saying which process that is.
        seconds = launch.HEARTBEAT_SECONDS / 4
        alarm = threading.Timer(seconds, logger.error, [_SILENT_COORDINATOR, seconds])
        alarm.daemon = True
        alarm.start()
        try:
            return coordinator().key_value_increment(f"{self._prefix}/{self._round}/count", 0) > 0
        finally:
            alarm.cancel()

    def answer(self, own: Any, judge: Callable[[dict[int, Any]], Any]) -> Any:
        """What `judge` makes of the members' answers, the same on all. None if the judge itself falls silent."""
        store, folder = coordinator(), f"{self._prefix}/{self._round}"
        self._round += 1
        store.key_value_set(f"{folder}/answers/{self._group.own}", json.dumps(own))
        if store.key_value_increment(f"{folder}/count", 1) == 1:
            deadline = time.monotonic() + self._patience
            members = len(self._group.members)
            while store.key_value_increment(f"{folder}/count", 0) < members and time.monotonic() < deadline:
                time.sleep(_PAUSE_SECONDS)
            found = store.key_value_dir_get(f"{folder}/answers")
            verdict = judge({int(key.rpartition("/")[2]): json.loads(text) for key, text in found})
            store.key_value_set(f"{folder}/verdict", json.dumps(verdict))
        try:
            return json.loads(store.blocking_key_value_get(f"{folder}/verdict", int(2000 * self._patience)))
        except RuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
            return None
