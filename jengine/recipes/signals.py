"""Put off the signals that end a process until the step is saved."""

import signal
import threading
from typing import Any, NoReturn

_ALWAYS = (signal.SIGTERM, signal.SIGINT)
# A closed terminal, and schedulers' warnings. They are left alone where they would not kill, as under nohup.
_IF_FATAL = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


class StopSignals:
    """Within its block, `received` is the first such signal's number, or 0. A second Ctrl-C ends the process."""

    def __init__(self) -> None:
        self.received = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            fatal = [number for number in _IF_FATAL if signal.getsignal(number) is signal.SIG_DFL]
            self._before = {number: signal.signal(number, self._note) for number in (*_ALWAYS, *fatal)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        self.received = self.received or number
        if number == signal.SIGINT:  # A second SIGTERM must not end the process, because launchers repeat it.
            signal.signal(number, signal.SIG_DFL)


def stop_for(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
