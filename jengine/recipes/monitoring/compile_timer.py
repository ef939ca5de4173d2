"""Notice when JAX compiles, and time it."""

import logging
import threading
import time
from collections.abc import Collection
from typing import Any

import jax

logger = logging.getLogger(__name__)
TRACING = "/jax/core/compile/jaxpr_trace_duration"
LOWERING = "/jax/core/compile/jaxpr_to_mlir_module_duration"
XLA = "/jax/core/compile/backend_compile_duration"


class CompileTimer:
    """Within its block, adds up the seconds that this thread spends in `events`.

    If it has a `purpose`, it logs "compiling for PURPOSE" as the first program is lowered.
    """

    def __init__(self, purpose: str | None = None, events: Collection[str] = (TRACING, LOWERING, XLA)) -> None:
        self.seconds = 0.0
        self._purpose = purpose
        self._events = events
        self._thread = threading.current_thread()
        self._starts: list[float] = []  # A stack, because tracing one function traces those that it calls.

    def __enter__(self) -> "CompileTimer":
        # JAX reports an event's start as a scalar, and its end as a duration.
        jax.monitoring.register_scalar_listener(self._on_start)
        jax.monitoring.register_event_duration_secs_listener(self._on_end)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_scalar_listener(self._on_start)
        jax.monitoring.unregister_event_duration_listener(self._on_end)

    @property
    def active(self) -> bool:
        return bool(self._starts)

    def _on_start(self, event: str, value: float, **_: Any) -> None:
        if not self._watches(event):
            return
        self._starts.append(time.perf_counter())
        if event == LOWERING and self._purpose is not None:
            logger.info("compiling for %s", self._purpose)
            self._purpose = None

    def _on_end(self, event: str, duration_secs: float, **_: Any) -> None:
        if not self._watches(event):
            return
        start = self._starts.pop()
        if not self._starts:
            self.seconds += time.perf_counter() - start

    def _watches(self, event: str) -> bool:
        return event in self._events and threading.current_thread() is self._thread
