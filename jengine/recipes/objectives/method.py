"""Choose a run's objective, and refuse what cannot work before any weight is read."""

import dataclasses
from typing import Any

from jax.sharding import Mesh

from jengine.engine.engine import Engine
from jengine.engine.state import Snapshot
from jengine.errors import ConfigError
from jengine.io import classifier
from jengine.io.companions import model_tokenizer
from jengine.io.load import load_model
from jengine.io.manifest import Checkpoint
from jengine.losses import dpo, ipo, simpo
from jengine.losses.preference import BradleyTerry, Kto, OddsRatio, PairLoss
from jengine.losses.teacher import Divergence, TopTokens
from jengine.model import Model
from jengine.parallel.layout import check_layout
from jengine.recipes.config.loss import SETTINGS
from jengine.recipes.config.schema import Config
from jengine.recipes.loader import DataLoader, HeldOut
from jengine.recipes.objectives.base import Objective, Supervised
from jengine.recipes.objectives.distillation import Distillation
from jengine.recipes.objectives.kto import Labelled
from jengine.recipes.objectives.preference import Preference
from jengine.recipes.objectives.replies import ReplyScorer
from jengine.recipes.objectives.reward import Reward, random_kernel, with_score_head
from jengine.recipes.setup import build_engine
from jengine.transforms.lora import as_base

_PAIR_LOSSES: dict[str, PairLoss] = {"dpo": dpo, "ipo": ipo, "simpo": simpo, "orpo": OddsRatio()}
_ON_PAIRS = (*_PAIR_LOSSES, "reward")
_TOP_K = 32
_IN_THE_LOG = {
    "cross_entropy": "",
    "dpo": " with DPO",
    "ipo": " with IPO",
    "simpo": " with SimPO",
    "orpo": " with ORPO",
    "kto": " with KTO",
    "reward": " as a reward model",
    "distillation": " from a teacher",
}


@dataclasses.dataclass(frozen=True)
class Method:
    config: Config
    name: str
    model: Model  # A reward model has its head.
    pad_token: int | None
    teacher: Model | None

    @property
    def needs_reference(self) -> bool:
        return self.name in ("dpo", "ipo", "kto") or bool(self.config.rl.kl_coef)

    @property
    def description(self) -> str:
        """What is trained on, for the log."""
        if self.name == "grpo":
            return "prompts with GRPO"
        return f"{'pairs' if self.name in _ON_PAIRS else 'samples'}{_IN_THE_LOG[self.name]}"

    @property
    def identity(self) -> dict[str, Any]:
        """What a resumed run must agree on. The keys are on disk: never reword one."""
        start, teacher = self.config.checkpoint.weights_from, self.teacher
        return {
            # The data tells the first two apart, and runs from before this key have no other.
            "loss.name": None if self.name in ("cross_entropy", "dpo") else self.name,
            # A resumed run reads the reference and the teacher again, so they must still be the same.
            "DPO's reference": Checkpoint.find(start).manifest["arrays"] if start and self.needs_reference else None,
            "the checksum of the teacher's weights": teacher and teacher.checksum(teacher.architecture.tensors),
        }

    def objective(self, engine: Engine, reference: Snapshot | None) -> Objective:
        """With `needs_reference`, a `reference` of None stands for LoRA's base. A teacher's weights are read here."""
        config, scorer = self.config, ReplyScorer(engine, reference)
        given = config.loss.model_dump(include=set(SETTINGS[self.name]), exclude_none=True)
        if self.name in _PAIR_LOSSES:
            is_orpo = self.name == "orpo"
            sft_coef = given.pop("sft_coef", float(is_orpo))
            if self.name == "dpo":
                given.setdefault("beta", config.train.dpo_beta)
            return Preference(engine, scorer, _PAIR_LOSSES[self.name].replace(**given), sft_coef, is_orpo)
        if self.name == "kto":
            most_tokens = min(config.data.max_length - 1, config.train.microbatch_tokens or config.data.max_length)
            return Labelled(engine, scorer, Kto().replace(**given), most_tokens)
        if self.name == "reward":
            return Reward(engine, BradleyTerry().replace(**given), self.pad_token)
        if self.teacher is None:
            return Supervised(engine)
        del given["teacher"]
        shared = min(model.architecture.sizes.vocab_size for model in (self.model, self.teacher))
        count = min(given.pop("top_k", _TOP_K), shared)
        loss = Divergence(vocab_size=shared).replace(**given)
        teacher = build_engine(config, self.teacher, engine.mesh, None)
        return Distillation(engine, teacher, teacher.init(), TopTokens(loss.temperature, count, shared), loss)


def choose_method(config: Config, model: Model, tokenizer: Any, data: DataLoader | HeldOut, mesh: Mesh) -> Method:
    """For training on a loader's data, or for scoring held-out data. This does not communicate."""
    if config.rl.reward:  # Its objective samples, and is made in `recipes/rl`.
        return Method(config, "grpo", model, None, None)
    name = config.loss.chosen or ("dpo" if data.pairs else "cross_entropy")
    config.loss.check_settings_of(name)
    if data.pairs and name not in _ON_PAIRS:
        raise ConfigError(f"loss.name={name} cannot train on preference pairs; for those, choose from {_ON_PAIRS}")
    if name in _ON_PAIRS and not data.pairs:
        raise ConfigError(f"loss.name={name} needs preference pairs: rows with 'chosen' and 'rejected'")
    if name == "orpo" and data.shows_images:
        raise ConfigError("loss.name=orpo trains on the prompts too, which it cannot do with images; try simpo")
    if isinstance(data, DataLoader):
        _check_training(config, model, name)
    pad_token = teacher = None
    if name == "reward":
        pad_token = classifier.pad_token(model.config, tokenizer)
        model = with_score_head(model, _first_kernel(config, model, isinstance(data, DataLoader)), pad_token)
    if config.loss.teacher is not None:
        try:
            teacher = _open_teacher(config, model, tokenizer, data.shows_images, mesh)
        except ConfigError as error:
            raise ConfigError(f"loss.teacher: {error}") from None
    return Method(config, name, model, pad_token, teacher)


def _check_training(config: Config, model: Model, name: str) -> None:
    if name in (*_ON_PAIRS, "kto") and (ahead := list(model.architecture.traits.lookahead)):
        rows = "labelled rows" if name == "kto" else "pairs"
        raise ConfigError(f"{ahead[0]} would teach the rejected replies too; for {rows}, set its coefficient to 0")
    if name == "kto" and config.train.batch_size < 2:
        raise ConfigError("loss.name=kto estimates a KL from a batch's other rows; set train.batch_size to 2 or more")
    if name == "reward" and config.log.samples:
        raise ConfigError("log.samples: a reward model writes no text; set it to 0")


def _first_kernel(config: Config, model: Model, training: bool) -> Any:
    """The head that the model or its adapter was exported with, or else a new one."""
    limit, start = config.train.microbatch_tokens, config.checkpoint.weights_from
    if limit is not None and limit < config.data.max_length:
        raise ConfigError(
            f"a reward model reads up to data.max_length={config.data.max_length} tokens, which would not fit "
            f"train.microbatch_tokens={limit}; raise that, or lower data.max_length"
        )
    if start is not None and classifier.KERNEL not in Checkpoint.find(start).contents["weights"]:
        raise ConfigError(
            f"checkpoint.weights_from: {start} is no reward model; export it, and give that as model.name"
        )
    kernel = classifier.read_kernel(model, config.model.adapter)
    if kernel is None and start is None and not training:
        raise ConfigError(f"loss.name=reward: {model.name} has no head to score with; name a trained reward model")
    return random_kernel(model.architecture.sizes.width, config.train.seed) if kernel is None else kernel


def _open_teacher(config: Config, student: Model, tokenizer: Any, images: bool, mesh: Mesh) -> Model:
    name = str(config.loss.teacher)
    # Make the cheap checks first, since the weights may be a long download.
    teacher = load_model(name, dtype=student.dtype, pretrained=False)
    check_layout(teacher.architecture, mesh.shape, config.train.pipeline_chunks)
    known = model_tokenizer(teacher).get_vocab()
    if unlike := sorted((id_, token) for token, id_ in tokenizer.get_vocab().items() if known.get(token) != id_):
        raise ConfigError(
            f"{name} must have the student's tokens, and {len(unlike)} differ, first {unlike[0][1]!r} with the "
            f"id {unlike[0][0]}; with another tokenizer, train on text that the teacher wrote"
        )
    if images and not _sees_alike(teacher, student):
        raise ConfigError(f"the data has images, and {name} does not take them as the student does")
    teacher = load_model(name, dtype=student.dtype)
    return dataclasses.replace(teacher, architecture=as_base(teacher.architecture))


def _sees_alike(teacher: Model, student: Model) -> bool:
    """The student's processor makes the pixels for both."""
    theirs, ours = teacher.architecture.vision.media, student.architecture.vision.media
    if theirs is None or ours is None:
        return False
    return (theirs.names, theirs.merge, theirs.forms) == (ours.names, ours.merge, ours.forms)
