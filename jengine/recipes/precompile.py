"""Compile a step's programs side by side, while the weights are read and the first evaluation runs."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jengine.batching.batch import Batch
from jengine.engine.engine import Engine

logger = logging.getLogger(__name__)


class Precompiler:
    """XLA compiles a program mostly on one core. JAX keeps the result, so the engine's own call compiles nothing.

    It works for one CPU device only. A GPU's compiler times kernels on the card, which other work would disturb.
    A failure is dropped, since the engine's own call meets it again.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._active = engine.mesh.size == 1 and engine.mesh.devices.flat[0].platform == "cpu"
        self._threads = ThreadPoolExecutor(2, "jengine-compile")

    def __enter__(self) -> "Precompiler":
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def start_optim_step(self) -> None:
        if self._active:
            logger.info("compiling the step in the background")
            self._threads.submit(self._engine.compile_optim_step)

    def start_forward_backward(self, prepared: Any) -> None:
        """`prepared` is the objective's first batch. DPO's is a list of Datums, and is left to the first step."""
        if self._active and isinstance(prepared, Batch):
            self._threads.submit(self._engine.compile_step, prepared, outputs=False)

    def wait(self) -> None:
        self._threads.shutdown()
