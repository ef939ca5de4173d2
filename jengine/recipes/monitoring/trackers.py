"""Send the metrics to TensorBoard and to Weights & Biases. Neither can end a run that has started."""

import contextlib
import functools
import importlib
import logging
import signal
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jengine.errors import ConfigError
from jengine.parallel.group import Group
from jengine.recipes.config.schema import Config, LogConfig
from jengine.recipes.output.folder import WANDB_ID

logger = logging.getLogger(__name__)
_FLUSH_SECONDS = 10


class _Tracker(NamedTuple):
    log: Callable[[Mapping[str, float], int], object]
    close: Callable[[int], object]  # It takes the run's exit status.


def check_extras(config: LogConfig) -> None:
    for extra, module in (("tensorboard", "tensorboardX"), ("wandb", "wandb")):
        if getattr(config, extra):
            try:
                importlib.import_module(module)
            except ImportError:
                raise ConfigError(f"log.{extra} needs jengine's {extra} extra, or pip install {module}") from None


@contextlib.contextmanager
def tracking(config: Config, folder: Path, done: int, group: Group) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """A function that takes a line of the metrics. Only the first process sends anything."""
    trackers: dict[str, _Tracker] = {}

    def start(name: str, open_: Callable[[Config, Path, int], _Tracker]) -> None:
        try:
            trackers[name] = open_(config, folder.resolve(), done)
        except Exception as error:  # Each library raises errors of its own.
            raise ConfigError(f"log.{name} cannot start: {error}") from None

    def log(figures: Mapping[str, Any]) -> None:
        scalars = {name: float(x) for name, x in figures.items() if name != "step" and isinstance(x, int | float)}
        for name, tracker in list(trackers.items()):
            try:
                tracker.log(scalars, figures["step"])
            except Exception as error:
                logger.warning("log.%s failed, and is off for the rest of the run: %s", name, error)
                del trackers[name]

    status = 0
    try:
        for name, open_ in (("tensorboard", _tensorboard), ("wandb", _wandb)):
            if getattr(config.log, name):
                group.on_first(functools.partial(start, name, open_))
        yield log
    except BaseException as error:
        status = _exit_status(error)
        raise
    finally:
        for name, tracker in trackers.items():
            try:
                tracker.close(status)
            except Exception as error:
                logger.warning("log.%s did not close: %s", name, error)


def _exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _tensorboard(config: Config, folder: Path, done: int) -> _Tracker:
    """Write events directly. `SummaryWriter` uses a thread, and hangs once a write in that thread has failed."""
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary

    folder = folder / "tensorboard"
    folder.mkdir(exist_ok=True)
    writer = EventsWriter(str(folder / "events"), filename_suffix=f".{done}")
    flushed = 0.0

    def write(step: int, **content: Any) -> None:
        nonlocal flushed
        now = time.time()
        writer.write_event(Event(wall_time=now, step=step, **content))
        if now > flushed + _FLUSH_SECONDS:  # Not at every step, since flushing waits for the disk.
            writer.flush()
            flushed = now

    def log(scalars: Mapping[str, float], step: int) -> None:
        write(step, summary=Summary(value=[Summary.Value(tag=name, simple_value=x) for name, x in scalars.items()]))

    # TensorBoard then hides what an earlier start logged from this step on.
    write(done + 1, session_log=SessionLog(status=SessionLog.START))
    return _Tracker(log, lambda _: writer.close())


def _wandb(config: Config, folder: Path, done: int) -> _Tracker:
    import wandb

    kept = folder / WANDB_ID
    if not done or not kept.exists():
        kept.write_text(uuid.uuid4().hex)
    settings: dict[str, Any] = {
        "project": config.log.wandb,
        "name": config.output_dir.resolve().name,
        "config": config.model_dump(mode="json"),
    }
    run = wandb.init(id=kept.read_text().strip(), resume="allow", dir=folder, **settings)

    def close(status: int) -> None:
        """Without the status, W&B would show a run that crashed or was stopped as finished."""
        run.finish(exit_code=status)

    return _Tracker(lambda scalars, step: run.log(dict(scalars), step=step, commit=True), close)
