"""A run's checkpoints: when to save, which to keep, and which to resume from.

A folder is renamed to `step-N` only when it is complete, and renamed again before it is deleted. So a `step-N` that
does not verify is damaged, and never merely unfinished.
"""

import contextlib
import functools
import itertools
import logging
import math
import time
from typing import Any

from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.errors import CheckpointError, ConfigError
from jengine.io.background import Saving
from jengine.io.checkpoint import start_save
from jengine.io.folders import PARTIAL, remove_partial, sync, write_once
from jengine.io.manifest import Checkpoint, DamagedCheckpointError, saved_steps
from jengine.parallel.group import Group
from jengine.recipes.config.schema import CheckpointConfig
from jengine.recipes.output.folder import RunFolder
from jengine.recipes.output.record import Record, check_same_run, report_changes
from jengine.recipes.step_info import TrainStepInfo

logger = logging.getLogger(__name__)


class RunCheckpoints:
    def __init__(
        self, config: CheckpointConfig, folder: RunFolder, record: Record, chat_template: str | None, group: Group
    ) -> None:
        self._config = config
        self._run = folder
        self._folder = folder.checkpoints.resolve()
        self._record = record
        self._chat_template = chat_template
        self._group = group
        self._saving: Saving | None = None
        self._best: dict[str, Any] | None = None
        self._saved_at = time.monotonic()
        self.newest = 0  # The step of the newest checkpoint, which may still be being written.

    def open(self, steps: int) -> Checkpoint | None:
        """Start or resume the run. Returns the newest undamaged checkpoint, if there is one."""
        found, damaged = self._newest_whole(steps)
        if found is not None:
            before = found.manifest["run"]
            report_changes(before, self._record)
            self.newest = before["step"]
            self._best = before["best"]
            if self._best and before["config"]["data"]["eval"] != self._record["config"]["data"]["eval"]:
                self._best["eval_loss"] = None  # A loss on other data cannot be compared, so the next evaluation wins.
        elif self._group.on_first((self._run.model / "config.json").exists):
            raise ConfigError(f"output_dir {self._run.path} holds a model and no checkpoint; choose another output_dir")
        write_once(self._folder, self._group, lambda: self._set_aside(damaged))
        self._run.start(self._record, self.newest)
        write_once(self._folder, self._group, lambda: self._prune(self._best))
        return found

    def overdue(self) -> bool:
        """Whether `checkpoint.minutes` have passed since the last save, by this process's clock."""
        return time.monotonic() - self._saved_at > 60 * (self._config.minutes or math.inf)

    def is_best(self, info: TrainStepInfo) -> bool:
        lowest = math.inf if not self._best or self._best["eval_loss"] is None else self._best["eval_loss"]
        return self._config.keep_best and info.eval_loss is not None and info.eval_loss < lowest

    def save(self, engine: Engine, state: TrainState, info: TrainStepInfo, skipped: int, user_state: Any) -> None:
        """Returns once the state is in host memory. The files are written in the background."""
        self.wait()
        if self.is_best(info):
            self._best = {"step": info.step, "eval_loss": info.eval_loss}
        run = self._record | {"step": info.step, "skipped_in_a_row": skipped, "best": self._best}
        folder = self._folder / f"{PARTIAL}step-{info.step}"
        then = functools.partial(self._publish, run)
        try:
            self._saving = start_save(
                folder, engine, state, user_state, run=run, chat_template=self._chat_template, then=then
            )
        except CheckpointError as error:
            raise self._failure(error) from None
        self.newest = info.step
        self._saved_at = time.monotonic()

    def failed(self) -> bool:
        """Whether the last save has failed by now. Other processes may not know yet."""
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        try:
            if saving is not None:
                saving.result()
        except CheckpointError as error:
            raise self._failure(error) from None

    def _failure(self, error: CheckpointError) -> CheckpointError:
        if self._group.first:
            remove_partial(self._folder)
        last = max(saved_steps(self._folder), default=0)
        outcome = f"resumes after step {last}" if last else "starts again"
        return CheckpointError(f"{error}; the same command {outcome}")

    def _newest_whole(self, steps: int) -> tuple[Checkpoint | None, list[str]]:
        names = self._group.on_first(lambda: [path.name for path in saved_steps(self._folder).values()])[::-1]
        problems = []
        for newer, name in enumerate(names):
            try:
                checkpoint = self._group.together(functools.partial(Checkpoint.at, self._folder / name))
                check_same_run(checkpoint.manifest["run"], self._record, steps)
                checkpoint.verify(self._group)
            except DamagedCheckpointError as error:
                problems.append(str(error))
                continue
            for problem in problems:
                logger.warning("%s; going back to %s", problem, name)
            return checkpoint, names[:newer]
        if problems:
            raise CheckpointError(f"{problems[0]}; no older one is whole. Move {self._folder} away to start again")
        return None, []

    def _set_aside(self, names: list[str]) -> None:
        """Rename damaged checkpoints. They are never deleted, since the fault may have been the file server's."""
        for name in names:
            target = self._folder / f"damaged-{name}"
            numbers = itertools.count(2)
            while target.exists():
                target = self._folder / f"damaged-{name}.{next(numbers)}"
            (self._folder / name).rename(target)

    def _publish(self, run: Record) -> None:
        name = f"step-{run['step']}"
        sync(self._run.metrics)
        (self._folder / f"{PARTIAL}{name}").rename(self._folder / name)
        sync(self._folder, self._folder.parent)
        self._prune(run["best"])
        logger.info("saved step %d to %s", run["step"], self._run.checkpoints / name)

    def _prune(self, best: dict[str, Any] | None) -> None:
        steps = saved_steps(self._folder)
        link = self._folder / "best"
        with contextlib.suppress(OSError):  # Not every file system has links.
            link.unlink(missing_ok=True)
            if best and best["step"] in steps:
                link.symlink_to(steps[best["step"]].name)
        for step in list(steps)[: -(self._config.keep or len(steps))]:
            if not best or step != best["step"]:
                steps[step].rename(self._folder / f"{PARTIAL}old-{step}")
        remove_partial(self._folder)
