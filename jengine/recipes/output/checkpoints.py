"""A run's checkpoints: when to save, which to keep, and which to resume from.

A `step-N` is published only when it is complete, and withdrawn before it is deleted. So a `step-N` that
does not verify is damaged, and never merely unfinished.
"""

import contextlib
import functools
import logging
import math
import time
from typing import Any

from jengine.engine.engine import Engine
from jengine.errors import CheckpointError, ConfigError
from jengine.io import visibility
from jengine.io.background import Saving
from jengine.io.checkpoint import start_save
from jengine.io.folders import draft, move, publish, remove_partial, staging, sync, withdraw, write_once
from jengine.io.locations import Location
from jengine.io.manifest import (
    ARRAYS,
    MANIFEST,
    Checkpoint,
    DamagedCheckpointError,
    link_best,
    saved_steps,
    write_manifest,
)
from jengine.io.user_state import encode
from jengine.parallel.group import Group
from jengine.recipes.config.schema import CheckpointConfig
from jengine.recipes.output.folder import RunFolder, free_name, set_aside
from jengine.recipes.output.lines import as_json
from jengine.recipes.output.record import Record, check_same_run, report_changes, same_held_out
from jengine.recipes.progress import Progress
from jengine.recipes.step_info import held_out_cost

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
        self.unfinished: dict[str, Any] | None = None  # Its line of the metrics, if that is missing or incomplete.
        self.broken = False  # Whether a save has failed.

    def open(self, steps: int) -> Checkpoint | None:
        """Start or resume the run. Returns the newest undamaged checkpoint, if there is one."""
        found, damaged = self._newest_whole(steps)
        if found is not None:
            before = found.manifest["run"]
            report_changes(before, self._record)
            self.newest = before["step"]
            self._best = before["best"]
            self.unfinished = before.get("unfinished")
            if self._best and not same_held_out(before, self._record):
                self._forget_best(self._best)
        elif self._group.on_first((self._run.model / "config.json").exists):
            raise ConfigError(f"output_dir {self._run.path} holds a model and no checkpoint; choose another output_dir")
        write_once(self._folder, self._group, lambda: self._set_aside(damaged))
        self._run.start(self._record, self.newest)
        write_once(self._folder, self._group, lambda: self._prune(self._best))
        return found

    def _forget_best(self, best: dict[str, Any]) -> None:
        """A figure on other data or of another reward cannot be compared, so the next evaluation wins."""
        best["eval_loss"] = None
        if self._record["config"]["rl"]["reward"]:  # Even an edited comment leads here, which must not cost the best.
            best["kept"] = sorted({*best.get("kept", ()), best["step"]})
            logger.warning("the best held-out reward starts anew; step-%d, the best so far, is kept", best["step"])

    def overdue(self) -> bool:
        """Whether `checkpoint.minutes` have passed since the last save, by this process's clock."""
        return time.monotonic() - self._saved_at > 60 * (self._config.minutes or math.inf)

    def is_best(self, eval_loss: float | None) -> bool:
        lowest = math.inf if not self._best or self._best["eval_loss"] is None else self._best["eval_loss"]
        return self._config.keep_best and eval_loss is not None and eval_loss < lowest

    def save(self, engine: Engine, progress: Progress, user_state: Any) -> None:
        """Returns once the state is in host memory. The files are written in the background."""
        self.wait()
        step, eval_loss = progress.info.step, held_out_cost(progress.info.evaluation)
        self.unfinished = as_json(progress.line()) if progress.owes_evaluation or not progress.logged else None
        if step == self.newest:
            self._amend(eval_loss, {"user_state": encode(user_state)})
            return
        run = (
            self._record | {"step": step, "skipped_in_a_row": progress.skipped_in_a_row} | self._notes(step, eval_loss)
        )
        final = self._folder / f"step-{step}"
        then = functools.partial(self._publish, run)

        def begin() -> str:
            self._run.lock.confirm()
            return draft(final).name

        try:
            folder = self._folder / write_once(self._folder, self._group.on_lane("save"), begin)
            self._saving = start_save(
                folder,
                engine,
                progress.state,
                user_state,
                run=run,
                chat_template=self._chat_template,
                then=then,
                ends_in=final,
            )
        except CheckpointError as error:
            raise self._failure(error) from None
        self.newest = step
        self._saved_at = time.monotonic()

    def finish(self, eval_loss: float | None) -> None:
        """Note that the newest checkpoint's step now has its whole line in the metrics."""
        self.unfinished = None
        self._amend(eval_loss, {})

    def _notes(self, step: int, eval_loss: float | None) -> Record:
        if self.is_best(eval_loss):
            self._best = (self._best or {}) | {"step": step, "eval_loss": eval_loss}
        return {"best": self._best, "unfinished": self.unfinished}

    def _amend(self, eval_loss: float | None, changes: Record) -> None:
        """Replace the newest checkpoint's manifest, with what has become known since its arrays were saved."""
        notes = self._notes(self.newest, eval_loss)
        folder = self._folder / f"step-{self.newest}"

        def replace() -> None:
            manifest = Checkpoint.at(folder).manifest
            self._run.secure_metrics()
            with staging(self._folder, Group((0,), 0)) as scratch:
                write_manifest(scratch / MANIFEST, manifest | changes | {"run": manifest["run"] | notes})
                move(scratch / MANIFEST, folder / MANIFEST)
            sync(folder)
            self._prune(self._best)

        write_once(folder, self._group.on_lane("save"), replace)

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
        self.broken = True
        try:
            if self._group.first:
                self._run.lock.confirm()
                remove_partial(self._folder)
            last = max(saved_steps(self._folder), default=0)
        except CheckpointError:  # The bucket does not answer, or is another run's by now.
            return error
        outcome = f"resumes after step {last}" if last else "starts again"
        return CheckpointError(f"{error}; the same command {outcome}")

    def _newest_whole(self, steps: int) -> tuple[Checkpoint | None, list[str]]:
        names = self._group.on_first(lambda: [path.name for path in saved_steps(self._folder).values()])[::-1]
        visibility.catch_up(self._folder, self._group, lambda: [f"{name}/{MANIFEST}" for name in names])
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
            set_aside(self._folder / name, "damaged-")

    def _publish(self, run: Record) -> None:
        name = f"step-{run['step']}"
        self._run.secure_metrics()
        publish(self._folder / name)
        self._prune(run["best"])
        logger.info("saved step %d to %s", run["step"], self._run.checkpoints / name)

    def _prune(self, best: dict[str, Any] | None) -> None:
        # A link, or a folder without a checkpoint's files, is the user's own.
        steps = {n: path for n, path in saved_steps(self._folder).items() if not path.is_symlink() and _own(path)}
        there = best and (self._folder / f"step-{best['step']}").exists()
        with contextlib.suppress(OSError):  # Not every file system has links.
            link_best(self._folder, best["step"] if best and there else None)
        for step in list(steps)[: -(self._config.keep or len(steps))]:
            if not best or step not in (best["step"], *best.get("kept", ())):
                _delete(steps[step])
        remove_partial(self._folder)


def _delete(folder: Location) -> None:
    own = _own(folder)
    if foreign := [path for path in folder.glob("*") if path not in own]:
        kept = free_name(folder, "files-from-")
        kept.mkdir()
        for path in foreign:
            move(path, kept / path.name)
        logger.warning("%s held files that jengine did not write; they are now in %s", folder.name, kept)
    withdraw(folder)


def _own(folder: Location) -> list[Location]:
    """What a save wrote into a checkpoint's folder."""
    return [path for path in folder.glob("*") if path.name == MANIFEST or ARRAYS.fullmatch(path.name)]
