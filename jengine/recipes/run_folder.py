"""The files of a run: its record, metrics and checkpoints."""

import hashlib
import json
import logging
import math
import re
from pathlib import Path
from typing import Any

from jengine.errors import ConfigError
from jengine.io.checkpoint import MANIFEST
from jengine.io.folders import staging, write_json, write_once
from jengine.io.hub import read_json
from jengine.model import Model
from jengine.parallel.group import Group
from jengine.recipes.config import Config
from jengine.recipes.feed import Feed
from jengine.recipes.step_info import TrainStepInfo

logger = logging.getLogger(__name__)


class RunFolder:
    """Every process sees the folder, and the first writes to it."""

    def __init__(self, path: Path, group: Group) -> None:
        self._group = group
        self.path, self.model, self.adapter = path, path / "model", path / "adapter"
        self._metrics = path / "metrics.jsonl"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def open(self, config: Config, model: Model, feed: Feed, steps: int) -> int:
        """Start the run or take it up again. Returns the step of the newest finished checkpoint, or 0."""
        record = {"identity": _identity(config, model, feed), "config": config.model_dump(mode="json")}
        identities = self._group.gather(lambda: json.dumps(record["identity"]))
        for member, identity in zip(self._group.members, identities, strict=True):
            if changes := _changes(json.loads(identities[0]), json.loads(identity)):
                raise ConfigError(f"process {member} was given another run than the first process ({changes})")
        done = self._group.on_first(lambda: self._finished_steps(record, steps))
        with staging(self.path, self._group) as scratch:
            write_once(self.path, self._group, lambda: self._start_files(scratch, record, done))
        return done

    def log(self, info: TrainStepInfo) -> None:
        def append() -> None:
            # Arrays are for hooks: one count for each expert of each layer would be most of the file.
            figures = {name: _finite(value) for name, value in info.as_dict().items() if not isinstance(value, list)}
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(figures) + "\n")

        write_once(self._metrics, self._group, append)

    def _finished_steps(self, record: dict[str, Any], steps: int) -> int:
        found = (re.fullmatch(r"step-(\d+)", file.parent.name) for file in self.path.glob(f"checkpoints/*/{MANIFEST}"))
        done = max((int(match[1]) for match in found if match), default=0)
        if done:
            self._check_same_run(record, done, steps)
        elif (self.model / "config.json").exists():
            raise ConfigError(f"output_dir {self.path} holds a model and no checkpoint; choose another output_dir")
        return done

    def _start_files(self, scratch: Path, record: dict[str, Any], done: int) -> None:
        write_json(scratch / "run.json", record)
        # Steps after the checkpoint are run again, and each is listed once.
        lines = self._metrics.read_bytes().splitlines(keepends=True) if self._metrics.exists() else []
        (scratch / self._metrics.name).write_bytes(b"".join(lines[:done]))
        for name in ("run.json", self._metrics.name):
            (scratch / name).replace(self.path / name)

    def _check_same_run(self, record: dict[str, Any], done: int, steps: int) -> None:
        before = read_json(self.path / "run.json")
        if changes := _changes(before.get("identity", {}), record["identity"]):
            raise ConfigError(f"output_dir {self.path} holds a different run ({changes}); choose another output_dir")
        if done > steps:
            raise ConfigError(f"output_dir {self.path} holds a run of {done} steps, past the {steps} asked for")
        settings = before.get("config", {})
        asked = {
            "optimizer": record["config"]["optimizer"],
            "train": {"dpo_beta": record["config"]["train"]["dpo_beta"]},
        }
        if done == steps and (changes := _changes(settings, asked)):
            raise ConfigError(f"output_dir {self.path} holds a finished run ({changes}); choose another output_dir")
        if changes := _changes(settings, record["config"]):
            logger.warning("resuming with changed settings: %s", changes)


def _identity(config: Config, model: Model, feed: Feed) -> dict[str, Any]:
    """What decides the model and the samples of each step. A resumed run must agree on all of it."""
    return {
        "model.name": model.name,
        "model.pretrained": config.model.pretrained,
        "model.lora": config.model.lora and config.model.lora.model_dump(),
        "model.adapter": config.model.adapter,
        "the model's config": hashlib.sha256(json.dumps(model.config, sort_keys=True).encode()).hexdigest()[:12],
        # A resumed run reads it again from the model's files.
        "the checksum of DPO's reference": model.checksum(model.architecture.tensors) if feed.pairs else None,
        **feed.identity,
    }


def _changes(before: dict[str, Any], now: dict[str, Any], prefix: str = "") -> str:
    changes = [
        _changes(before[key], value, f"{prefix}{key}.")
        if isinstance(value, dict) and isinstance(before.get(key), dict)
        else f"{prefix}{key} was {before.get(key)!r} and is now {value!r}"
        for key, value in now.items()
        if before.get(key) != value
    ]
    return "; ".join(filter(None, changes))


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
