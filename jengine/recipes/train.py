"""A training run, from its config to its export."""

import logging
from collections.abc import Iterable
from typing import Any

from jengine.engine.engine import Engine
from jengine.engine.state import Snapshot, TrainState
from jengine.io.checkpoint import load_checkpoint, restore
from jengine.io.export import check_export_folder, export_adapter, export_model
from jengine.io.manifest import Checkpoint
from jengine.io.user_state import decode
from jengine.parallel.group import Group
from jengine.recipes.compilation_cache import cached_compilation
from jengine.recipes.config.load import ConfigLike, load_config
from jengine.recipes.config.schema import Config
from jengine.recipes.config.steps import count_steps
from jengine.recipes.hooks import Hook, Hooks
from jengine.recipes.loop import Loop
from jengine.recipes.monitoring.generations import Generations
from jengine.recipes.monitoring.loss_plot import plot_loss
from jengine.recipes.monitoring.trackers import check_extras, tracking
from jengine.recipes.objectives.method import choose_method
from jengine.recipes.open_model import changes_tokenizer
from jengine.recipes.optimizer import make_optimizer
from jengine.recipes.output.checkpoints import RunCheckpoints
from jengine.recipes.output.folder import RunFolder
from jengine.recipes.output.record import describe_run
from jengine.recipes.precompile import Precompiler
from jengine.recipes.rl.grpo import Grpo, check_run, optimizer_plan
from jengine.recipes.rl.task import Task
from jengine.recipes.setup import build_engine, join_mesh, load_inputs
from jengine.recipes.watchdog import Watchdog

logger = logging.getLogger(__name__)


def train(config: ConfigLike, hooks: Iterable[Hook] = ()) -> None:
    """Fine-tune a model, as the command `jengine train` does. If `output_dir` holds a checkpoint, resume from it.

    Call it before anything else uses a device, so that it can set the GPUs up as the command does.

    Args:
        config: The path of a YAML file, or a dict whose keys are nested or dotted, such as `"model.name"`.
        hooks: Functions that get a `TrainStepInfo` after every step, on every process. One with parameters named
            `engine` or `state` gets those too. One that has `state_dict` and `load_state_dict` is saved and resumed
            with the run.

    Returns:
        Nothing. The metrics, the checkpoints and the exported model are in the config's `output_dir`.

    Raises:
        JengineError: If the config, the data or a checkpoint cannot be used, or too many steps are skipped.
            Any error, a hook's too, is raised only once the last step is saved.
        SystemExit: After SIGTERM or SIGHUP, once the step is saved.
        KeyboardInterrupt: After Ctrl-C, once the step is saved.
    """
    config = load_config(config)
    step_hooks = Hooks(hooks)
    mesh = join_mesh(config)
    group = Group.of(mesh)
    group.on_first(lambda: check_extras(config.log))
    task = group.together(lambda: Task(config.rl)) if config.rl.reward else None
    model, renderer, loader = group.together(lambda: load_inputs(config, mesh, group))
    if task is not None:
        check_run(config, model, loader)
    method = group.together(lambda: choose_method(config, model, renderer.tokenizer, loader, mesh))
    model = method.model
    steps = count_steps(config, loader.steps_per_epoch)
    record = describe_run(config, method, loader, group, task)
    count = config.log.samples
    generations = Generations(count, model, renderer, loader.held_out, group) if count and task is None else None
    tokenizer = renderer.tokenizer if changes_tokenizer(config) else None
    folder = RunFolder(config.output_dir, group)
    checkpoints = RunCheckpoints(config.checkpoint, folder, record, tokenizer and tokenizer.chat_template, group)
    group.together(lambda: check_export_folder(folder.model, model))
    with folder.locked(), cached_compilation(mesh), Watchdog(group, config.train.hang_minutes) as watchdog:
        watchdog.move_on("loading the weights", patient=True)
        saved = checkpoints.open(steps)
        engine = build_engine(config, model, mesh, make_optimizer(*optimizer_plan(config, steps), model.architecture))
        kind = method.description
        resuming = "" if saved is None else f", resuming after step {checkpoints.newest}"
        logger.info("training on %d %s for %d steps%s", loader.samples_per_epoch, kind, steps, resuming)
        if saved is not None:
            group.together(lambda: step_hooks.load(decode(saved.manifest["user_state"])))
        with tracking(config, folder.local, checkpoints.newest, group) as track, Precompiler(engine) as precompiler:
            if checkpoints.newest < steps:
                precompiler.start_optim_step()
            state, reference = _states(config, engine, saved, with_reference=method.needs_reference)
            objective = (
                method.objective(engine, reference)
                if task is None
                else Grpo(config, engine, renderer, task, group, watchdog, loader, reference)
            )
            loop = Loop(
                config=config,
                engine=engine,
                objective=objective,
                group=group,
                loader=loader,
                folder=folder,
                checkpoints=checkpoints,
                hooks=step_hooks,
                precompiler=precompiler,
                generations=generations,
                track=track,
                steps=steps,
                skipped_in_a_row=0 if saved is None else saved.manifest["run"]["skipped_in_a_row"],
                watchdog=watchdog,
            )
            state = loop.run(state)
        watchdog.move_on("the export", patient=True)
        if group.first:
            plot_loss(folder.logged(), folder.plot)
        _export(folder, engine, state, tokenizer)


def _states(
    config: Config, engine: Engine, saved: Checkpoint | None, *, with_reference: bool
) -> tuple[TrainState, Snapshot | None]:
    """The state to train from, and the reference: the run's first weights, which a resumed run reads again."""
    state: Any = None
    if saved is None or with_reference:
        given = config.checkpoint.weights_from
        state = engine.init(config.train.seed) if given is None else load_checkpoint(given, engine, weights_only=True)
    reference = engine.snapshot(state) if with_reference else None
    if saved is not None:
        del state  # Free its memory before the checkpoint is read.
        state = restore(saved, engine)
    return state, reference


def _export(folder: RunFolder, engine: Engine, state: TrainState, tokenizer: Any) -> None:
    if engine.model.lora is not None:
        export_adapter(folder.adapter, engine, state, tokenizer=tokenizer)
        logger.info("exported the adapter to %s", folder.adapter)
    export_model(folder.model, engine, state, tokenizer=tokenizer)
    logger.info("exported the model to %s", folder.model)
