"""From a config to its mesh, model, Datums and engine."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import optax
from jax.sharding import Mesh

from jengine.data.chat import Renderer
from jengine.engine.engine import Engine
from jengine.errors import ConfigError
from jengine.io import peft
from jengine.io.load import load_model
from jengine.io.tokenizer import load_processor, load_tokenizer
from jengine.model import Model
from jengine.parallel.group import Group
from jengine.parallel.launch import initialize_distributed
from jengine.parallel.layout import check_layout
from jengine.parallel.mesh import check_mesh, make_mesh
from jengine.recipes.config.schema import Config, ModelConfig, TrainConfig
from jengine.recipes.loader import DataLoader, check_files, first_day
from jengine.transforms.lora import Lora

logger = logging.getLogger(__name__)
_NOT_OVERRIDES = {"dtype", "pretrained", "name_or_folder", "lora", "heads", "fp8", "kernels", "freeze"}


class Inputs(NamedTuple):
    model: Model
    renderer: Renderer
    feed: DataLoader


def join_mesh(config: Config) -> Mesh:
    initialize_distributed()
    mesh = make_mesh(**config.mesh.model_dump())
    check_mesh(mesh)
    return mesh


def load_inputs(config: Config, mesh: Mesh) -> Inputs:
    # These are said before a long download.
    check_files(config)
    _check_keep_best(config)
    model = open_model(config.model, pretrained=False)
    check_layout(model.architecture, mesh.shape, config.train.pipeline_chunks)
    if config.model.pretrained:
        model = open_model(config.model, pretrained=True)
    tokenizer = load_tokenizer(model.folder, chat_template(config))
    processor = load_processor(model.architecture.vision.processor, model.folder, tokenizer, config.data.max_pixels)
    renderer = Renderer(tokenizer, processor, first_day(config.output_dir))
    feed = DataLoader(config, renderer, model.architecture.sizes.vocab_size, Group.of(mesh))
    _warn_of_unused_keys(config, model, feed)
    return Inputs(model, renderer, feed)


def chat_template(config: Config) -> Path | None:
    """The file that takes the place of the model's own template."""
    adapter = config.model.adapter
    return config.data.chat_template or (None if adapter is None else peft.own_template(adapter))


def _check_keep_best(config: Config) -> None:
    often = config.train.eval_every or config.checkpoint.every
    if config.checkpoint.keep_best and not (config.data.eval and often):
        raise ConfigError("checkpoint.keep_best needs data.eval, and train.eval_every or checkpoint.every")


def _warn_of_unused_keys(config: Config, model: Model, feed: DataLoader) -> None:
    for key, unused, lack in (
        ("train.eval_every", config.train.eval_every and not config.data.eval, "data.eval"),
        ("train.dpo_beta", config.train.dpo_beta != TrainConfig().dpo_beta and not feed.pairs, "preference pairs"),
        (
            "data.max_pixels",
            config.data.max_pixels and not model.architecture.vision.media,
            "a model that takes images",
        ),
    ):
        if unused:
            logger.warning("%s has no effect without %s", key, lack)


def open_model(section: ModelConfig, *, pretrained: bool) -> Model:
    for key in section.overrides.keys() & _NOT_OVERRIDES:
        raise ConfigError(f"model.overrides: {key!r} is not a key of the model's config")
    if section.lora is not None and section.adapter is not None:
        raise ConfigError("model.lora starts a new adapter and model.adapter goes on with one; set only one of them")
    lora = section.adapter if section.lora is None else Lora(**section.lora.model_dump())
    settings: dict[str, Any] = section.overrides | ({} if section.kernels == "auto" else {"kernels": section.kernels})
    settings["freeze"] = section.freeze
    return load_model(section.name, dtype=section.dtype, pretrained=pretrained, fp8=section.fp8, lora=lora, **settings)


def build_engine(config: Config, model: Model, mesh: Mesh, optimizer: optax.GradientTransformation | None) -> Engine:
    return Engine(
        model,
        optimizer,
        mesh=mesh,
        max_grad_norm=config.optimizer.max_grad_norm,
        skip_grad_norm=config.optimizer.skip_grad_norm,
        learning_rate_scales=config.optimizer.learning_rate_scales,
        microbatch_tokens=config.train.microbatch_tokens,
        packing=config.train.packing,
        recompute=config.train.recompute,
        pipeline_chunks=config.train.pipeline_chunks,
        context_strategy=config.train.context_strategy,
    )
