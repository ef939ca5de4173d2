"""The server's state, and its upkeep. All of it belongs to the event loop's thread."""

import asyncio
import logging
import time
import uuid
from pathlib import Path

from jengine.server.checkpoints import Checkpoints
from jengine.server.device import Device
from jengine.server.futures import Futures
from jengine.server.records import Metadata, Records, Run, Saved
from jengine.server.refusal import Refusal
from jengine.server.sampling import Sampling
from jengine.server.served import Served
from jengine.server.snapshots import Snapshots
from jengine.server.trainer import Trainer
from jengine.server.turns import Turns
from jengine.server.worker import Worker

logger = logging.getLogger(__name__)
STOPPING = "the server is stopping"


class Service:
    """Every id begins with its session's and a colon."""

    def __init__(self, worker: Worker, device: Device, records: Records, state_dir: Path) -> None:
        self.config, self.served = worker.config, Served.by(worker)
        self.device, self.records = device, records
        self.batch_size = worker.batch_size
        self.checkpoints = Checkpoints(state_dir, records, device)
        self.futures, self.turns = Futures(), Turns()
        self.trainers: dict[str, Trainer] = {}
        self.snapshots = Snapshots(self.config.serve.snapshots)
        self.sampling = Sampling(device, self.turns, worker.batch_size, self.snapshots)
        self.turns.lanes.append(self.sampling)
        self.stopping = False
        self._heard: dict[str, float] = {}  # When each live session last sent anything.
        self._retained: tuple[list[str], list[str]] = [], []

    def create_session(self, metadata: Metadata) -> str:
        self.records.add_session(session_id := str(uuid.uuid4()), metadata)
        return session_id

    def hear(self, any_id: str) -> str:
        """Keep the session of this id alive, and give that session's id."""
        session_id = any_id.partition(":")[0]
        if session_id not in self._heard:
            if (session := self.records.session(session_id)) is None:
                raise Refusal(f"this server knows no session for {any_id!r}; it may have another --state-dir now", 404)
            if session.finished:
                raise Refusal(f"the session {session_id} has been closed; make a new ServiceClient", 410)
        self._heard[session_id] = time.monotonic()
        return session_id

    def keep_alive(self, any_id: str) -> None:
        if (session_id := any_id.partition(":")[0]) in self._heard:
            self._heard[session_id] = time.monotonic()

    def finish_session(self, session_id: str) -> None:
        if self.records.session(session_id) is None:
            raise Refusal(f"there is no session {session_id!r:.200}", 404)
        self._unload(session_id, "its session was closed")
        self.records.finish_session(session_id)

    def trainer(self, model_id: str) -> Trainer:
        self.hear(model_id)
        if model_id not in self.trainers or self.trainers[model_id].closing:
            raise Refusal(
                f"the model {model_id!r} is not loaded: the server has restarted, or has not heard from the session "
                "for serve.session_minutes; resume with create_training_client_from_state_with_optimizer",
                404,
            )
        return self.trainers[model_id]

    def loadable(self, path: str) -> tuple[Saved, Run]:
        """A checkpoint of the served model. The state folder may also hold those of models that it served before."""
        saved, run = self.checkpoints.find(path)
        if not self.served.is_called(run.base_model):
            raise Refusal(
                f"{saved.path} was trained on {run.base_model!r}, and this server holds {self.served.names[0]!r}; "
                "if they are one model, start the server with the first as serve.name"
            )
        return saved, run

    def tidy(self) -> None:
        """Free the models and the snapshots that nobody can use any more."""
        for model_id, trainer in list(self.trainers.items()):
            if trainer.closing and trainer.idle:
                del self.trainers[model_id]
                if trainer in self.turns.lanes:
                    self.turns.lanes.remove(trainer)
        retained = list(self.trainers), sorted(self.snapshots.trim(self.trainers, self.sampling.weights_in_use()))
        if retained != self._retained:
            self._retained = retained
            self.device.send("retain", models=retained[0], snapshots=retained[1])

    def tick(self) -> None:
        silent_since = time.monotonic() - 60 * self.config.serve.session_minutes
        for session_id in [x for x, heard in self._heard.items() if heard < silent_since]:
            self._unload(session_id, "nothing came from its session for serve.session_minutes")
        self.futures.expire()
        self.tidy()
        self.turns.advance()

    async def stop(self) -> None:
        """What runs is finished, saves too. What waits is failed."""
        self.stopping = True
        for trainer in self.trainers.values():
            trainer.abandon(f"{STOPPING}; resume from the last save_state")
        self.sampling.abandon(Refusal(STOPPING, 503))
        await self.turns.finish()
        await asyncio.sleep(0)

    def _unload(self, session_id: str, reason: str) -> None:
        self._heard.pop(session_id, None)
        self.sampling.abandon(Refusal(f"this request was dropped, as {reason}"), session_id)
        for trainer in self.trainers.values():
            if trainer.run.session == session_id and not trainer.closing:
                trainer.closing = True
                logger.info("unloading %s, as %s", trainer.run.id, reason)
        self.tidy()
