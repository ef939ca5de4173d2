"""What makes a run the same run, and what may change when it is resumed."""

import json
import logging
import os
from typing import Any

from jengine.errors import ConfigError
from jengine.io.locations import is_url
from jengine.model import Model
from jengine.parallel.group import Group
from jengine.recipes.config.data import listed
from jengine.recipes.config.fields import Section
from jengine.recipes.config.schema import Config
from jengine.recipes.loader import DataLoader
from jengine.recipes.objectives.method import Method
from jengine.recipes.rl.task import Task

logger = logging.getLogger(__name__)
Record = dict[str, Any]
_FOLDER_KEYS = ("model.name", "model.adapter", "checkpoint.weights_from")
_ROWS = "the rows of data.train"


def describe_run(config: Config, method: Method, loader: DataLoader, group: Group, task: Task | None) -> Record:
    """The `identity`, on which a resumed run must agree, and the `config`. All processes must have the same."""
    model = method.model

    def describe() -> Record:
        identity = _identity(config, model, loader) | method.identity
        # Where the paths lead, since a resumed run may spell them otherwise or have another working directory.
        places: Record = {key: _place(identity[key]) for key in _FOLDER_KEYS}
        optional = {"model.tokenizer": config.model.tokenizer, "loss.teacher": config.loss.teacher}
        places |= {key: _place(name) for key, name in optional.items() if name}
        places["data.eval"] = [_place(str(source.path)) for source in listed(config.data.eval)]
        record: Record = {"identity": identity, "config": config.model_dump(mode="json"), "places": places}
        record["commit"] = model.commit  # Of a model from the Hub.
        record["loss"] = method.name
        if task is not None:  # What the rewards depend on, and no token shows. A resumed run may differ in these.
            record["reward_checksums"] = {
                _ROWS: loader.rows_checksum,
                "the held-out rows": loader.held_out and loader.held_out.rows_checksums,
                "the source of rl.reward or rl.environment": task.checksums,
            }
        return json.loads(json.dumps(record))

    record = group.together(describe)
    # Processes that differ in any of these would deadlock.
    shared = record["identity"] | {x: record["config"][x] for x in ("train", "optimizer", "checkpoint", "log", "mesh")}
    shared |= {
        "model.dtype": model.dtype.name,
        "model.fp8": config.model.fp8,
        "model.fp8_experts": config.model.fp8_experts,
        "loss": record["config"]["loss"],
        "rl": record["config"]["rl"],
        "the checksum of": record.get("reward_checksums"),
        "held-out samples": loader.held_out_samples,
    }
    everyone = [json.loads(text) for text in group.gather(lambda: json.dumps(shared))]
    for member, found in zip(group.members, everyone, strict=True):
        if changes := _changes(everyone[0], found):
            raise ConfigError(f"process {member} was given another run than the first process ({changes})")
    return record


def check_same_run(before: Record | None, now: Record, steps: int) -> None:
    where = f"output_dir {now['config']['output_dir']}"
    advice = "choose another output_dir"
    if before is None:
        raise ConfigError(f"{where} holds a checkpoint that `jengine train` did not write; {advice}")
    advice += ", with checkpoint.weights_from to start from this run's weights"
    respelt = {key: now["identity"][key] for key in _FOLDER_KEYS if _same_folder(before, now, key)}
    # A run from before these keys was not quantised, and had the loss that its data implies.
    old, new = {"model.quantize": None, "loss.name": None} | before["identity"] | respelt, dict(now["identity"])
    if old["loss.name"] != new["loss.name"]:  # The identity has None for two of the losses.
        old["loss.name"], new["loss.name"] = old["loss.name"] or before.get("loss", "dpo or cross_entropy"), now["loss"]
    if changes := _changes(old, new):
        raise ConfigError(f"{where} holds a different run ({changes}); {advice}")
    if before["step"] > steps:
        raise ConfigError(f"{where} holds a run of {before['step']} steps, past the {steps} asked for")
    if before["step"] == steps and (changes := _changes(_learning(before), _learning(now))):
        raise ConfigError(f"{where} holds a finished run ({changes}); {advice}")


def report_changes(before: Record, now: Record) -> None:
    # A key that the older config lacks was added by a newer jengine, so the run had its default.
    settings = dict(before["config"])
    for name, field in Config.model_fields.items():
        if isinstance(section := field.annotation, type) and issubclass(section, Section):
            settings[name] = section.model_construct().model_dump(mode="json") | settings.get(name, {})
    if changes := _changes(settings, now["config"]):
        logger.warning("resuming with changed settings: %s", changes)
    if edited := _edited(before, now):
        logger.warning("resuming, though the rewards may differ after a change to %s", " and ".join(edited))


def same_held_out(before: Record, now: Record) -> bool:
    old, new = before["config"]["data"], now["config"]["data"]
    same_files = old["eval"] == new["eval"] or before.get("places", {}).get("data.eval") == now["places"]["data.eval"]
    same_rewards = all(before["config"].get("rl", {}).get(key, x) == x for key, x in _scoring(now).items())
    same_rewards &= set(_edited(before, now)) <= {_ROWS}
    return same_files and same_rewards and old.get("eval_share") == new.get("eval_share")


def _edited(before: Record, now: Record) -> list[str]:
    old, new = (record.get("reward_checksums", {}) for record in (before, now))
    return [what for what in old if old[what] != new.get(what)]


def _scoring(record: Record) -> Record:
    """The settings that give the held-out reward its scale."""
    keys = "reward", "reward_weights", "environment", "max_tokens", "eval_temperature"
    return {key: record["config"]["rl"][key] for key in keys}


def _same_folder(before: Record, now: Record, key: str) -> bool:
    spelt = before["identity"].get(key)
    return now["places"][key] in (before.get("places", {}).get(key, spelt), _place(spelt))


def _place(name: str | None) -> str | None:
    """A path without links or dots. A name that is no path, as on the Hub, stays as it is."""
    if name and is_url(name):
        return name.rstrip("/")
    path = name and os.path.expanduser(name)
    return os.path.realpath(path) if path and os.path.exists(path) else name


def _learning(record: Record) -> Record:
    config = record["config"]
    # The identity covers the loss's name and its teacher, however they are spelt.
    loss = {key: x for key, x in config.get("loss", {}).items() if key not in ("name", "teacher")}
    learning = {"optimizer": config["optimizer"], "train": {"dpo_beta": config["train"]["dpo_beta"]}, "loss": loss}
    rl = {key: x for key, x in config.get("rl", {}).items() if key not in ("threads", "sampler_batch_size")}
    return learning | {"rl": rl} if rl.get("reward") else learning


def _identity(config: Config, model: Model, loader: DataLoader) -> Record:
    """What decides the model, the optimizer's state and each step's samples. The keys are on disk: never reword one."""
    start = config.checkpoint.weights_from
    return {
        "model.name": model.name,
        "model.pretrained": config.model.pretrained,
        "model.lora": config.model.lora and config.model.lora.model_dump(),
        "model.adapter": config.model.adapter,
        "model.quantize": config.model.quantize,
        "model.freeze": sorted(config.model.freeze),
        "model.new_tokens": config.model.new_tokens,
        "the model's config": dict(model.config),
        "the checksum of the model's weights": model.checksum(model.architecture.tensors),
        "optimizer.name": config.optimizer.name,
        "checkpoint.weights_from": start and str(start),
        **loader.identity,
    }


def _changes(before: Record, now: Record, prefix: str = "") -> str:
    """Describe the differences. A top-level key that `before` lacks was added by a newer jengine, and is no change."""
    changes = []
    for key in before | now if prefix else before:
        old, new = before.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            separator = ": " if " " in key else "."
            changes.append(_changes(old, new, f"{prefix}{key}{separator}"))
        elif old != new:
            changes.append(f"{prefix}{key} was {old!r} and is now {new!r}")
    return "; ".join(filter(None, changes))
