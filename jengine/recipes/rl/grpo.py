"""GRPO as the training loop sees it: a step on a batch of prompts, and the held-out reward."""

import logging
import time
from typing import Any

import numpy as np

from jengine.data.chat import Renderer
from jengine.engine.engine import Engine
from jengine.engine.results import OptimStepResult
from jengine.engine.state import Snapshot, TrainState
from jengine.errors import ConfigError
from jengine.model import Model
from jengine.parallel.group import Group
from jengine.recipes.config.schema import Config, OptimizerConfig
from jengine.recipes.loader import DataLoader
from jengine.recipes.monitoring.compile_timer import CompileTimer
from jengine.recipes.objectives import Sums
from jengine.recipes.rl import figures
from jengine.recipes.rl.prompts import Prompt
from jengine.recipes.rl.rollouts import Rollout, Rollouts
from jengine.recipes.rl.shapes import OneShape
from jengine.recipes.rl.task import Task
from jengine.recipes.rl.updates import Updates
from jengine.recipes.watchdog import Watchdog
from jengine.sampling.request import MAX_LENGTH

logger = logging.getLogger(__name__)
_HELD_OUT = 0  # In a seed, in place of the step. Every evaluation draws alike, so only the weights change its figures.
_SILENT_STEPS = 10
_LOGGED_CHARACTERS = 200


class Rewarded:
    """Scores prompts by the rewards of the model's answers."""

    def __init__(
        self, config: Config, engine: Engine, renderer: Renderer, task: Task, group: Group, watchdog: Watchdog
    ) -> None:
        self._config, self._task, self._tokenizer = config, task, renderer.tokenizer
        self._rollouts = Rollouts(config, engine, renderer, task, group, watchdog)
        self._shown: list[dict[str, Any]] = []

    def prepare(self, samples: Any) -> list[Prompt]:
        return samples

    def score(self, state: TrainState, prepared: list[Prompt]) -> Sums:
        rl = self._config.rl
        temperature = rl.temperature if rl.eval_temperature is None else rl.eval_temperature
        seeds = [(self._config.train.seed, _HELD_OUT, prompt.number) for prompt in prepared]
        rollouts = self._rollouts(state, prepared, seeds, rl.eval_samples, temperature)
        self._show(rollouts[:: rl.eval_samples])
        return {name: (float(np.sum(x)), float(len(x))) for name, x in self._figures(rollouts).items()}

    def take_samples(self, step: int) -> list[dict[str, Any]]:
        """The lines for `samples.jsonl` that have come up since the last call."""
        shown, self._shown = self._shown, []
        for line in shown:
            # As a repr, so that the model's text can neither start a line of the log nor steer the terminal.
            logger.info("%s, reward %.4g: %r", line["row"], line["reward"], line["completion"][-_LOGGED_CHARACTERS:])
        return [{"step": step} | line for line in shown]

    def _figures(self, rollouts: list[Rollout]) -> dict[str, list[float]]:
        return figures.by_rollout(rollouts, list(self._task.rewards), turns=self._task.environment is not None)

    def _show(self, rollouts: list[Rollout]) -> None:
        for rollout in rollouts[: self._config.log.samples - len(self._shown)]:
            line = {
                "prompt": self._tokenizer.decode(rollout.prompt.model_inputs["input_ids"]),
                "completion": self._rollouts.text(rollout.tokens, special=True),
                "stopped": rollout.stopped,
                "row": str(rollout.prompt.location),
            }
            rewards = {name: float(x[0]) for name, x in self._figures([rollout]).items() if name.startswith("reward")}
            self._shown.append(line | rewards)


class Grpo(Rewarded):
    def __init__(
        self,
        config: Config,
        engine: Engine,
        renderer: Renderer,
        task: Task,
        group: Group,
        watchdog: Watchdog,
        loader: DataLoader,
        reference: Snapshot | None,
    ) -> None:
        super().__init__(config, engine, renderer, task, group, watchdog)
        count = config.rl.update_size(config.train.batch_size)
        shortest, longest = _lengths(config, loader)
        self._updates = Updates(config, engine, reference, OneShape(engine, count, shortest, longest), watchdog)
        self._has_held_out = loader.held_out is not None
        self._silent_steps = 0

    def step(
        self, state: TrainState, prompts: list[Prompt], step: int
    ) -> tuple[TrainState, OptimStepResult, dict[str, float]]:
        """Sample, score and update. The state is untouched until every reward is known."""
        rl, start = self._config.rl, time.perf_counter()
        seeds = [(self._config.train.seed, step, place) for place in range(len(prompts))]
        with CompileTimer() as compiling:
            rollouts = self._rollouts(state, prompts, seeds, rl.group_size, rl.temperature)
        seconds = time.perf_counter() - start - compiling.seconds
        if not rollouts:
            state, result, _ = self._updates(state, [], np.zeros(0))
            return state, result, {"reward": float("nan")}
        if not self._has_held_out:
            self._show(rollouts[:: rl.group_size])

        rewards = np.reshape([rollout.reward for rollout in rollouts], (-1, rl.group_size))
        self._warn_of_silence(rewards)
        state, result, statistics = self._updates(
            state, rollouts, figures.advantages(rewards, rl.scale_rewards).ravel()
        )
        means = {name: float(np.mean(x)) for name, x in self._figures(rollouts).items()}
        speed = {"sampled_tokens_per_second": means["completion_tokens"] * len(rollouts) / seconds}
        return state, result, means | figures.of_groups(rollouts, rewards) | statistics | speed

    def _warn_of_silence(self, rewards: np.ndarray) -> None:
        self._silent_steps = self._silent_steps + 1 if figures.no_signal(rewards).all() else 0
        if self._silent_steps == _SILENT_STEPS:
            logger.warning(
                "for %d steps each prompt's completions have had equal rewards, which teaches nothing; "
                "the task may be too hard or too easy, or rl.max_tokens too low. log.samples shows completions",
                _SILENT_STEPS,
            )


def check_run(config: Config, model: Model, loader: DataLoader) -> None:
    """Refuse now what would otherwise fail, or go wrong, in a later step."""
    if ahead := list(model.architecture.traits.lookahead):
        raise ConfigError(f"{ahead[0]} would teach the bad completions too; with rl.reward, set its coefficient to 0")
    if config.rl.minibatches > config.train.batch_size * config.rl.group_size:
        raise ConfigError("rl.minibatches: expected at most a step's rollouts, train.batch_size times rl.group_size")
    limit, longest = config.train.microbatch_tokens, _longest_prompt(config, loader) + config.rl.max_tokens - 1
    if longest >= MAX_LENGTH:
        raise ConfigError(f"a prompt with rl.max_tokens may have {longest + 1:,} tokens; the most is {MAX_LENGTH:,}")
    if limit is not None and longest > limit:
        raise ConfigError(
            f"a prompt with its completion may have {longest} tokens, which would not fit "
            f"train.microbatch_tokens={limit}; raise that, or lower rl.max_tokens or data.max_length"
        )


def optimizer_plan(config: Config, steps: int) -> tuple[OptimizerConfig, int]:
    """The settings and the length of the schedule, in updates. The config counts steps, which may make several."""
    updates, warmup = config.rl.updates, config.optimizer.warmup_steps
    return config.optimizer.model_copy(update={"warmup_steps": warmup and warmup * updates}), steps * updates


def _prompt_lengths(loader: DataLoader) -> list[int]:
    return [len(datum.model_inputs["input_ids"]) for datum, *_ in loader.checked]


def _longest_prompt(config: Config, loader: DataLoader) -> int:
    return max(_prompt_lengths(loader)) if loader.all_checked else config.data.max_length - 1


def _lengths(config: Config, loader: DataLoader) -> tuple[int, int]:
    """Of the shortest and the longest Datum to plan for. Of large data, only some prompts have been seen."""
    seen = _prompt_lengths(loader)
    return min(seen), min(_longest_prompt(config, loader), 2 * max(seen)) + config.rl.max_tokens - 1
