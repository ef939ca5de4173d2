"""`jengine eval`: score held-out data with a model, an adapter or a checkpoint."""

import contextlib
import dataclasses
import json
import logging
from typing import Any

from jax.sharding import Mesh

from jengine.cli.terminal import plain
from jengine.data.chat import Renderer
from jengine.engine.engine import Engine
from jengine.engine.state import Snapshot, TrainState
from jengine.errors import ConfigError
from jengine.io import classifier, peft
from jengine.io.checkpoint import load_checkpoint
from jengine.io.downloads import local_copy
from jengine.io.hub import locate, read_json
from jengine.io.manifest import Checkpoint
from jengine.io.saved_model import FOLDER
from jengine.model import Model
from jengine.parallel.group import Group
from jengine.parallel.layout import check_layout
from jengine.recipes.compilation_cache import cached_compilation
from jengine.recipes.config.data import RowConfig
from jengine.recipes.config.load import check_settings
from jengine.recipes.config.loss import LossConfig
from jengine.recipes.config.schema import Config
from jengine.recipes.evaluation import Scorer, Scores, describe, evaluate, main_figure
from jengine.recipes.loader import HeldOut, check_files, open_held_out
from jengine.recipes.objectives.method import Method, choose_method
from jengine.recipes.open_model import open_model
from jengine.recipes.output.lines import as_json
from jengine.recipes.rl.grpo import Rewarded
from jengine.recipes.rl.task import Task
from jengine.recipes.setup import build_engine, join_mesh, load_renderer
from jengine.recipes.watchdog import Watchdog
from jengine.transforms.lora import as_base

logger = logging.getLogger(__name__)
# The keys of `rl` that decide a held-out episode. None names code: a checkpoint must never choose what is run.
_EPISODE_KEYS = (
    "system_prompt",
    "max_turns",
    "max_tokens",
    "stop_strings",
    "temperature",
    "top_k",
    "top_p",
    "eval_samples",
    "eval_temperature",
)


def eval_config(settings: dict[str, Any]) -> Config:
    """What the settings leave out is taken from the checkpoint or the adapter that they name."""
    if not all(isinstance(settings[name], dict) for name in ("model", "data", "loss", "rl", "train", "checkpoint")):
        return check_settings(settings)  # It says what is wrong.
    if isinstance(folder := settings["checkpoint"].get("weights_from"), str) and folder:
        settings = _completed_by(Checkpoint.find(folder), settings)
    model, data = dict(settings["model"]), dict(settings["data"])
    if not (model.get("adapter") or model.get("revision")) and _holds_adapter(model.get("name")):
        model["adapter"] = model.pop("name")
    if isinstance(model.get("adapter"), str):
        model["lora"] = None  # The config of the run that made the adapter asks for a new one.
        model.setdefault("quantize", peft.read_quantize(model["adapter"]))
        if model.get("name") is None:
            about = read_json(locate(model["adapter"], (peft.CONFIG,)) / peft.CONFIG)
            model["name"] = about.get("base_model_name_or_path")
    if data.get("eval_share") is None:
        data["train"] = "unread" if data.get("eval") is None else data["eval"]
    config = check_settings(settings | {"model": model, "data": data})
    if config.data.eval is None and config.data.eval_share is None:
        raise ConfigError("there is nothing to evaluate on; set data.eval")
    return config


def _completed_by(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    """The model of the checkpoint's run, and how that run read its rows."""
    run = (checkpoint.manifest["run"] or {}).get("config")
    about = checkpoint.manifest["model"]
    # A commit belongs to the name that the checkpoint has, and not to another that the user gives.
    origin = {"name": about["name"], "revision": None if "name" in settings["model"] else about.get("commit")}
    if run is None:  # From `save_checkpoint`.
        if about.get("new_rows") and "new_tokens" not in settings["model"]:
            raise ConfigError(f"{checkpoint.folder} has new tokens; name them in model.new_tokens, or export it first")
        tokens = sorted({token for _, ids in about.get("trained_rows", {}).values() for token in ids})
        model = origin | {
            "overrides": about["overrides"],
            "quantize": about.get("quantize"),
            "lora": about["adapter"] and about["adapter"] | {"tokens": tokens},
        }
        return settings | {"model": model | settings["model"]}
    # The compute type and the kernels belong to the machine.
    model = {key: x for key, x in run["model"].items() if key not in ("dtype", "fp8", "fp8_experts", "kernels")}
    places = checkpoint.manifest["run"].get("places", {})
    model |= origin | {
        "adapter": places.get("model.adapter", model["adapter"]),
        "tokenizer": places.get("model.tokenizer"),
    }
    data = {key: x for key, x in run["data"].items() if key in RowConfig.model_fields}
    # The checkpoint holds a copy of the template, and the file that its run named may be gone.
    if data.get("chat_template") and (copy := checkpoint.path(FOLDER) / "chat_template.jinja").exists():
        data["chat_template"] = local_copy(copy.parent, [copy.name]) / copy.name
    earlier = {"model": model, "data": data, "train": {key: run["train"][key] for key in ("dpo_beta", "seed")}}
    loss, given = run.get("loss", {}), settings["loss"]
    # Naming a teacher chooses another loss, unless the run had one too.
    if not (given.get("name") or (given.get("teacher") and not loss.get("teacher"))):
        if run.get("rl", {}).get("reward"):
            earlier["rl"] = _rl_of(run["rl"], settings["rl"])
        elif not settings["rl"].get("reward"):
            earlier["loss"] = loss | {"teacher": places.get("loss.teacher", loss.get("teacher"))}
    return settings | {name: section | settings[name] for name, section in earlier.items()}


def _rl_of(run: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What an RL run's section adds to the given one."""
    if not given.get("reward"):
        raise ConfigError(
            f"the checkpoint's run had rl.reward={run['reward']!r:.200}, and code is never taken from a checkpoint; "
            "pass rl.reward, or loss.name=cross_entropy to score rows with replies"
        )
    if run["environment"] and "environment" not in given:
        raise ConfigError(
            f"the checkpoint's run had rl.environment={run['environment']!r:.200}, and code is never taken from a "
            "checkpoint; pass rl.environment, as null for a single turn"
        )
    rewards = given["reward"] if isinstance(given["reward"], list) else [given["reward"]]
    old, new = ([str(code).rpartition(":")[2] for code in codes] for codes in (run["reward"], rewards))
    return {key: run[key] for key in _EPISODE_KEYS} | {"reward_weights": run["reward_weights"] if old == new else []}


def _holds_adapter(name: Any) -> bool:
    if not isinstance(name, str):
        return False
    folder = locate(name, (peft.CONFIG, "config.json"))
    return (folder / peft.CONFIG).exists() and not (folder / "config.json").exists()


def score(config: Config) -> Scores:
    mesh = join_mesh(config)
    group = Group.of(mesh)
    task = group.together(lambda: Task(config.rl)) if config.rl.reward else None
    method, renderer, held_out = group.together(lambda: _open(config, mesh, group))
    with cached_compilation(mesh):
        engine = build_engine(config, method.model, mesh, None)
        state, reference = _start(config, engine, with_reference=method.needs_reference and task is None)
        scorer: Scorer = (
            method.objective(engine, reference)
            if task is None
            else Rewarded(config, engine, renderer, task, group, Watchdog(group, None))
        )
        scores = evaluate(scorer, state, held_out)
    held_out.report()
    assert scores is not None
    return scores


def _open(config: Config, mesh: Mesh, group: Group) -> tuple[Method, Renderer, HeldOut]:
    check_files(config)
    model = open_model(config.model, pretrained=config.model.pretrained)
    check_layout(model.architecture, mesh.shape, config.train.pipeline_chunks)
    renderer = load_renderer(config, model)
    held_out = open_held_out(config, renderer, model.architecture.sizes.vocab_size, group)
    if not (config.loss.chosen or config.rl.reward):
        config = config.model_copy(update={"loss": _implied_loss(config, model, held_out.pairs)})
    method = choose_method(config, model, renderer.tokenizer, held_out, mesh)
    model = method.model
    if model.lora is None and config.checkpoint.weights_from is None:
        # Freeze the model, so that no memory goes to master weights and gradients.
        model = dataclasses.replace(model, architecture=as_base(model.architecture))
    return dataclasses.replace(method, model=model), renderer, held_out


def _implied_loss(config: Config, model: Model, pairs: bool) -> LossConfig:
    """Where neither the settings nor a checkpoint's run name a loss."""
    loss, folder = config.loss, config.checkpoint.weights_from
    if folder is not None and not pairs:
        # The run's settings were DPO's, which cannot score these rows.
        run = (Checkpoint.find(folder).manifest["run"] or {}).get("config", {}).get("loss", {})
        return loss.model_copy(update={key: None for key, x in loss if x == run.get(key)})
    if folder is None and pairs:
        with contextlib.suppress(ConfigError):  # A head of another shape is no reward model's.
            if classifier.read_kernel(model, config.model.adapter) is not None:
                logger.info("scoring as a reward model, since it has the head of one; loss.name chooses another loss")
                return loss.model_copy(update={"name": "reward"})
    return loss


def _start(config: Config, engine: Engine, *, with_reference: bool) -> tuple[TrainState, Snapshot | None]:
    """The reference of a checkpoint is the model without it, and that of an adapter is its base."""
    given = config.checkpoint.weights_from
    state: Any = engine.init(config.train.seed) if given is None or with_reference else None
    reference = None
    if with_reference and (given is not None or engine.model.lora is None):
        reference = engine.snapshot(state)
    if given is not None:
        del state  # Free its memory before the checkpoint is read.
        state = load_checkpoint(given, engine, weights_only=True)
    return state, reference


def scores_json(scores: Scores) -> str:
    return json.dumps(as_json(scores.pooled) | {"files": {name: as_json(x) for name, x in scores.files.items()}})


def scores_text(scores: Scores) -> str:
    rows = [*scores.files.items(), *([("all files", scores.pooled)] if len(scores.files) > 1 else [])]
    return "\n".join(f"{plain(name)}: {main_figure(figures)} {describe(figures)}" for name, figures in rows)
