"""The training loop, the same for every model."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jengine.data.chat import Renderer
from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.errors import ConfigError
from jengine.io.checkpoint import load_checkpoint, save_checkpoint
from jengine.io.export import check_export_folder, export_adapter, export_model
from jengine.model import Model
from jengine.parallel.group import Group
from jengine.recipes.config import Config
from jengine.recipes.feed import Feed
from jengine.recipes.load_config import ConfigLike, load_config
from jengine.recipes.objectives import Objective, Preference, Supervised
from jengine.recipes.optimizer import adamw
from jengine.recipes.run_folder import RunFolder
from jengine.recipes.setup import build_engine, join_mesh, load_inputs
from jengine.recipes.step_info import TrainStepInfo

logger = logging.getLogger(__name__)
Hook = Callable[[TrainStepInfo], object]


def train(config: ConfigLike, hooks: Iterable[Hook] = ()) -> None:
    """Fine-tune as `config` (a YAML file or a dict) says, and call each hook after every step.

    A run whose `output_dir` holds a checkpoint goes on from there. On several processes, hooks run on each.
    """
    config, hooks = load_config(config), _check_hooks(hooks)
    mesh = join_mesh(config)
    group = Group.of(mesh)
    model, renderer, _, feed = group.together(lambda: load_inputs(config, mesh))
    steps = _count_steps(config, feed.steps_per_epoch)
    engine = build_engine(config, model, mesh, adamw(config.optimizer, steps))
    folder = RunFolder(config.output_dir, group)
    check_export_folder(folder.model, model)
    done, pairs = folder.open(config, model, feed, steps), feed.pairs
    kind, resuming = "pairs with DPO" if pairs else "samples", f", resuming after step {done}" * bool(done)
    logger.info("training on %d %s for %d steps%s", feed.samples_per_epoch, kind, steps, resuming)
    state: Any = engine.init(config.train.seed) if pairs or not done else None
    objective = Preference(engine, state, config.train.dpo_beta, group) if pairs else Supervised(engine)
    if done:
        del state  # It makes room for the checkpoint.
        state = load_checkpoint(folder.checkpoint(done), engine)
    _warn_of_untrained_end_token(model, renderer)
    state = _Loop(config, engine, objective, group, feed, folder, hooks).run(state, done, steps)
    feed.report()
    tokenizer = renderer.tokenizer if config.data.chat_template else None
    if model.lora is not None:
        export_adapter(folder.adapter, engine, state, tokenizer=tokenizer)
        logger.info("exported the adapter to %s", folder.adapter)
    export_model(folder.model, engine, state, tokenizer=tokenizer)
    logger.info("exported the model to %s", folder.model)


@dataclasses.dataclass(frozen=True)
class _Loop:
    config: Config
    engine: Engine
    objective: Objective
    group: Group
    feed: Feed
    folder: RunFolder
    hooks: list[Hook]

    def run(self, state: TrainState, done: int, steps: int) -> TrainState:
        initial = None if done else self._evaluate(state, 0)
        with (
            contextlib.closing(self.feed.batches(done + 1, steps)) as samples,
            tqdm(total=steps, initial=done, unit="step", disable=None if self.group.first else True) as bar,
        ):
            batches = map(self.objective.prepare, samples)
            batch = next(batches, None)
            for step in range(done + 1, steps + 1):
                start = time.perf_counter()
                state, call = self.objective.backward(state, batch)
                state, result = self.engine.optim_step(state)
                batch = next(batches, None)  # While the device works.
                info = TrainStepInfo.of(
                    step, jax.block_until_ready(result), call.statistics, time.perf_counter() - start
                )
                _report(info, steps, bar)
                loss = self._evaluate(state, step) if _due(step, self.config.train.eval_every, steps) else None
                info = dataclasses.replace(info, eval_loss=loss, initial_eval_loss=initial if step == 1 else None)
                self.folder.log(info)
                if _due(step, self.config.checkpoint.every, steps):
                    save_checkpoint(self.folder.checkpoint(step), self.engine, state)
                for hook in self.hooks:
                    hook(info)
        return state

    def _evaluate(self, state: TrainState, step: int) -> float | None:
        sums = [self.objective.score(state, self.objective.prepare(call)) for call in self.feed.held_out()]
        if not sums:
            return None
        loss = sum(float(loss_sum) for loss_sum, _ in sums) / sum(float(weight_sum) for _, weight_sum in sums)
        logger.info("held-out loss after %d steps: %.4f", step, loss)
        return loss


def _due(step: int, every: int | None, steps: int) -> bool:
    return step == steps or (every is not None and step % every == 0)


def _report(info: TrainStepInfo, steps: int, bar: tqdm) -> None:
    figures = f"loss {info.loss:.4f}, grad norm {info.grad_norm:.3f}, {info.tokens_per_second:,.0f} tokens/s"
    bar.set_postfix_str(figures, refresh=False)
    bar.update()
    if bar.disable:  # No terminal.
        logger.info("step %d/%d: %s", info.step, steps, figures)
    if info.skipped:
        logger.warning("step %d was skipped: %s", info.step, info.skip_reason.name)


def _check_hooks(hooks: Iterable[Hook]) -> list[Hook]:
    if not isinstance(hooks, Iterable) or not all(map(callable, listed := list(hooks))):
        raise ConfigError(f"hooks: expected a list of functions, got {hooks!r}")
    return listed


def _count_steps(config: Config, steps_per_epoch: int) -> int:
    """One epoch by default; with both `steps` and `epochs`, whichever ends first."""
    steps, epochs = config.train.steps, config.train.epochs
    if steps is not None and epochs is None:
        return steps
    by_epochs = math.ceil(round((epochs or 1) * steps_per_epoch, 6))
    return max(1, min(by_epochs, steps or by_epochs))


def _warn_of_untrained_end_token(model: Model, renderer: Renderer) -> None:
    """Base models often ship a zero embedding for their chat tokens, and then rarely learn to stop."""
    token, vocab_size = renderer.end_of_turn, model.architecture.vocab_size
    table = model.architecture.embed.names.get("weight")
    if model.source is None or table is None or token is None or token >= vocab_size:
        return
    usual = np.median(np.linalg.norm(model.source.read(table, (slice(0, min(1024, vocab_size)),)), axis=-1))
    if np.linalg.norm(model.source.read(table, (slice(token, token + 1),))) < 0.01 * usual:
        name = renderer.tokenizer.convert_ids_to_tokens(token)
        logger.warning(
            "the embedding of the end-of-turn token %r is untrained, so the model may not learn to stop", name
        )
