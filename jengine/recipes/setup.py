"""From a config to its mesh, model, Datums and engine."""

import logging
from typing import NamedTuple

import optax
from jax.sharding import Mesh

from jengine.data.chat import Renderer
from jengine.engine.engine import Engine
from jengine.errors import ConfigError
from jengine.model import Model
from jengine.parallel.group import Group
from jengine.parallel.launch import initialize_distributed
from jengine.parallel.layout import check_layout
from jengine.parallel.mesh import check_mesh, make_mesh
from jengine.recipes.config.schema import Config, EngineConfig, TrainConfig
from jengine.recipes.end_tokens import check_end_tokens
from jengine.recipes.gpu_setup import set_up_gpus
from jengine.recipes.loader import DataLoader, check_files, first_day
from jengine.recipes.open_model import open_model, open_tokenizer
from jengine.recipes.renderer import model_renderer

logger = logging.getLogger(__name__)


class Inputs(NamedTuple):
    model: Model
    renderer: Renderer
    loader: DataLoader


def join_mesh(config: Config) -> Mesh:
    set_up_gpus()
    initialize_distributed()
    mesh = make_mesh(**config.mesh.model_dump())
    check_mesh(mesh)
    return mesh


def load_inputs(config: Config, mesh: Mesh, group: Group | None = None) -> Inputs:
    """The loader's messages travel with the exchanges of `group`."""
    # Make the cheap checks first, since the weights may be a long download.
    check_files(config)
    _check_keep_best(config)
    model = open_model(config.model, pretrained=False)
    check_layout(model.architecture, mesh.shape, config.train.pipeline_chunks)
    if config.model.pretrained:
        model = open_model(config.model, pretrained=True)
    renderer = load_renderer(config, model)
    loader = DataLoader(config, renderer, model.architecture.sizes.vocab_size, group or Group.of(mesh))
    _warn_of_unused_keys(config, model, loader)
    check_end_tokens(model, renderer.tokenizer, loader.checked, config.optimizer.learning_rate)
    return Inputs(model, renderer, loader)


def load_renderer(config: Config, model: Model) -> Renderer:
    return model_renderer(model, config.data, open_tokenizer(config, model), first_day(config.output_dir))


def _check_keep_best(config: Config) -> None:
    interval = config.train.eval_every or config.checkpoint.every
    if config.checkpoint.keep_best and not ((config.data.eval or config.data.eval_share) and interval):
        raise ConfigError("checkpoint.keep_best needs data.eval, and train.eval_every or checkpoint.every")


def _warn_of_unused_keys(config: Config, model: Model, loader: DataLoader) -> None:
    if config.train.eval_every and loader.held_out is None:
        logger.warning("train.eval_every has no effect without data.eval")
    if config.train.dpo_beta != TrainConfig().dpo_beta:
        if not loader.pairs:
            logger.warning("train.dpo_beta has no effect without preference pairs")
        elif config.loss.beta is not None or config.loss.name not in (None, "dpo"):
            logger.warning("train.dpo_beta has no effect beside loss.beta, or on another loss than DPO")
    if config.data.max_pixels and not model.architecture.vision.media:
        logger.warning("data.max_pixels has no effect without a model that takes images")


def build_engine(config: Config, model: Model, mesh: Mesh, optimizer: optax.GradientTransformation | None) -> Engine:
    return Engine(
        model,
        optimizer,
        mesh=mesh,
        max_grad_norm=config.optimizer.max_grad_norm,
        skip_grad_norm=config.optimizer.skip_grad_norm,
        learning_rate_scales=config.optimizer.learning_rate_scales,
        **config.train.model_dump(include=set(EngineConfig.model_fields)),
    )
