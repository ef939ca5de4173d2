"""Files that grow, such as the metrics. A bucket cannot append, so they are written locally and sent whole."""

import contextlib
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from jengine.io.folders import PARTIAL, files_in, sync
from jengine.io.locations import Location
from jengine.recipes.output.locks import repeating

SEND_SECONDS = 60.0
_NOT_SENT = (PARTIAL, "wandb/")  # W&B sends its own files to its own server.


class WorkingCopy:
    """`path` is the run's folder itself, if that is local. `confirm` raises if the folder is no longer this run's."""

    def __init__(self, folder: Location, confirm: Callable[[], None]) -> None:
        self._folder, self._confirm = folder, confirm
        self.path = folder if isinstance(folder, Path) else Path(tempfile.gettempdir(), f"jengine-{uuid.uuid4().hex}")
        self._sent: dict[str, tuple[int, int]] = {}
        self._turn = threading.Lock()

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        if isinstance(self._folder, Path):
            yield
            return
        self.path.mkdir(mode=0o700)
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self.path, ignore_errors=True)
            stack.enter_context(repeating(self._send, SEND_SECONDS))
            try:
                yield
            except BaseException:
                with contextlib.suppress(Exception):  # The run's own error says more.
                    self._send()
                raise
            self._send()

    def fetch(self, *names: str) -> None:
        if not isinstance(self._folder, Path):
            with self._turn:
                for name in names:
                    with contextlib.suppress(FileNotFoundError):
                        # Half a file under its own name would be sent back.
                        partial = self.path / f"{PARTIAL}{name}"
                        partial.write_bytes((self._folder / name).read_bytes())
                        partial.replace(self.path / name)

    def secure(self, file: Path) -> None:
        """Make what has been written to it outlast this host."""
        if isinstance(self._folder, Path):
            sync(file)
        else:
            self._send()

    def _send(self) -> None:
        with self._turn:
            self._confirm()
            for name in files_in(self.path):
                if name.startswith(_NOT_SENT):
                    continue
                status = (self.path / name).stat()
                if self._sent.get(name) != (version := (status.st_size, status.st_mtime_ns)):
                    (self._folder / name).write_bytes((self.path / name).read_bytes())
                    self._sent[name] = version
