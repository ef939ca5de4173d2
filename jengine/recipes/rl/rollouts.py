"""Sample each prompt's episodes, turn by turn, and score them."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jengine.data.chat import Renderer
from jengine.data.next_turn import next_turn
from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.io.generation import stop_tokens_of
from jengine.parallel.group import Group
from jengine.recipes.config.schema import Config
from jengine.recipes.rl.prompts import Prompt
from jengine.recipes.rl.task import Episode, Task
from jengine.recipes.rl.user_code import reported
from jengine.recipes.watchdog import Watchdog
from jengine.sampling.completion import Completion
from jengine.sampling.request import Request, most_tokens
from jengine.sampling.sampler import Sampler


@dataclasses.dataclass(eq=False)
class Rollout:
    """All that follows a prompt: the replies as they were sampled, and between them what the environment said."""

    prompt: Prompt
    seed: tuple[int, ...]
    budget: int  # The most tokens after the prompt.
    replies: list[Completion] = dataclasses.field(default_factory=list)
    between: list[np.ndarray] = dataclasses.field(default_factory=list)  # The ids after each reply but the last.
    stopped: bool = False  # False if a limit on tokens or turns ended it.
    rewards: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))  # From each function.
    reward: float = 0.0

    @property
    def tokens(self) -> np.ndarray:
        return self._joined([reply.tokens for reply in self.replies], self.between).astype(np.int32)

    @property
    def sampled(self) -> np.ndarray:
        """For each of `tokens`, whether the model chose it."""
        return self._on_replies([np.ones(len(reply.tokens)) for reply in self.replies]) > 0

    @property
    def logprobs(self) -> np.ndarray:
        return self._on_replies([reply.logprobs for reply in self.replies])

    @property
    def model_inputs(self) -> dict[str, np.ndarray]:
        """The last reply's. It routed the earlier turns anew, so those get back the routes that sampled them."""
        inputs = dict(self.replies[-1].model_inputs)
        for name in inputs.keys() - self.prompt.model_inputs.keys():  # What sampling added: an MoE's routes.
            routes = inputs[name] = inputs[name].copy()
            for earlier in (reply.model_inputs[name] for reply in reversed(self.replies[:-1])):
                routes[: len(earlier)] = earlier
        return inputs

    def _on_replies(self, values: list[np.ndarray]) -> np.ndarray:
        return self._joined(values, [np.zeros(len(ids)) for ids in self.between]).astype(np.float32)

    @staticmethod
    def _joined(replies: list[np.ndarray], between: list[np.ndarray]) -> np.ndarray:
        turns = zip(replies, [*between, np.zeros(0)], strict=False)
        return np.concatenate([np.zeros(0), *(part for turn in turns for part in turn)])


class Rollouts:
    """All processes sample together. They share out the episodes, and tell each other the answers and the rewards."""

    def __init__(
        self, config: Config, engine: Engine, renderer: Renderer, task: Task, group: Group, watchdog: Watchdog
    ) -> None:
        self._config, self._engine, self._renderer, self._task = config.rl, engine, renderer, task
        self._group, self._watchdog, self._patience = group, watchdog, config.train.hook_minutes
        self._stop_tokens = stop_tokens_of(engine.model, renderer.tokenizer)
        # A Datum's inputs may hold a placeholder only for an image, so one that the model writes cuts its episode off.
        self._placeholders = list(renderer.placeholders.values())

    def __call__(
        self, state: TrainState, prompts: Sequence[Prompt], seeds: Sequence[tuple[int, ...]], n: int, temperature: float
    ) -> list[Rollout]:
        """`n` for each prompt, in order. They depend on the weights and on the prompt's seed alone."""
        if not prompts:
            return []
        rollouts = [
            Rollout(prompt, (*seed, sample), self._budget(prompt))
            for prompt, seed in zip(prompts, seeds, strict=True)
            for sample in range(n)
        ]
        with contextlib.ExitStack() as stack:
            episodes = {rollout: Episode(self._task, rollout.prompt) for rollout in self._group.share_of(rollouts)}
            for episode in episodes.values():
                stack.callback(episode.close)  # After an error too, since an environment may hold a sandbox.
            self._play(state, rollouts, episodes, n, temperature)
            rewards = self._shared_out(self._score, rollouts, episodes, "the rewards")
        for rollout, values in zip(rollouts, rewards, strict=True):
            rollout.rewards, rollout.reward = np.array(values), float(self._task.weights @ values)
        return rollouts

    def text(self, ids: np.ndarray, *, special: bool) -> str:
        """With or without its special tokens, and without a stop token at its end."""
        ids = ids[:-1] if ids[-1] in self._stop_tokens else ids
        return self._renderer.tokenizer.decode(ids, skip_special_tokens=not special)

    def _play(
        self, state: TrainState, rollouts: list[Rollout], episodes: dict[Rollout, Episode], n: int, temperature: float
    ) -> None:
        size, tokenizer = self._config.sampler_batch_size, self._renderer.tokenizer
        # A group's first replies are one request, so that they share their prompt's work.
        going, requests = rollouts, [self._request(rollout, n, temperature) for rollout in rollouts[::n]]
        with Sampler(self._engine, state, batch_size=size, tokenizer=tokenizer) as sampler:
            while going:
                for rollout, reply in zip(going, self._generate(sampler, requests), strict=True):
                    rollout.replies.append(reply)
                    rollout.stopped = reply.stopped and reply.tokens[-1] not in self._placeholders
                going = self._answered([rollout for rollout in going if rollout.stopped], episodes)
                requests = [self._request(rollout, 1, temperature) for rollout in going]

    def _budget(self, prompt: Prompt) -> int:
        return most_tokens(self._engine.model, len(prompt.model_inputs["input_ids"]), self._config.max_tokens)

    def _request(self, rollout: Rollout, n: int, temperature: float) -> Request:
        config, inputs, tokens = self._config, rollout.prompt.model_inputs, rollout.tokens
        seed = np.random.SeedSequence([*rollout.seed, len(rollout.replies)]).generate_state(1)[0]
        return Request(
            inputs | {"input_ids": np.append(inputs["input_ids"], tokens)},
            n=n,
            max_tokens=rollout.budget - len(tokens),
            temperature=temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            seed=int(seed) >> 1,
            stop_tokens=self._stop_tokens + self._placeholders,
            stop_strings=config.stop_strings,
        )

    def _generate(self, sampler: Sampler, requests: list[Request]) -> list[Completion]:
        numbers = [sampler.add(request) for request in requests]
        ended: dict[tuple[int, int], Completion] = {}
        while sampler.busy:
            self._watchdog.move_on("sampling")
            ended |= {(x.request, x.sample): x.completion for x in sampler.step() if x.completion is not None}
        return [ended[number, sample] for number, x in zip(numbers, requests, strict=True) for sample in range(x.n)]

    def _answered(self, rollouts: list[Rollout], episodes: dict[Rollout, Episode]) -> list[Rollout]:
        """Hand these finished replies to their environments. Returns the rollouts that go on."""
        if self._task.environment is None:
            return []
        going = []
        for rollout, ids in zip(rollouts, self._shared_out(self._answer, rollouts, episodes, "a turn"), strict=True):
            if ids is not None and self._has_room(rollout, ids):
                rollout.between.append(ids)
                going.append(rollout)
            elif ids is not None:
                rollout.stopped = False
        return going

    def _has_room(self, rollout: Rollout, ids: np.ndarray) -> bool:
        return len(rollout.replies) < self._config.max_turns and len(rollout.tokens) + len(ids) < rollout.budget

    def _answer(self, rollout: Rollout, episode: Episode) -> np.ndarray | None:
        reply = rollout.replies[-1].tokens
        if (messages := episode.answer(self.text(reply, special=True))) is None:
            return None
        with reported(rollout.prompt.location, "the environment's answer"):
            ids = next_turn(self._renderer, rollout.prompt.example, messages, int(reply[-1]), self._stop_tokens)
        if self._has_room(rollout, ids):
            episode.record({"role": "assistant", "content": self.text(reply, special=False)}, *messages)
        return ids

    def _score(self, rollout: Rollout, episode: Episode) -> list[float]:
        completion = self.text(rollout.replies[-1].tokens, special=False)
        episode.record({"role": "assistant", "content": completion})
        rewards = episode.rewards(completion, rollout.tokens[rollout.sampled], rollout.stopped)
        episode.close()
        return rewards

    def _shared_out(
        self,
        function: Callable[[Rollout, Episode], Any],
        rollouts: list[Rollout],
        episodes: dict[Rollout, Episode],
        doing: str,
    ) -> list[Any]:
        """`function` of each rollout, from the process that holds its episode. If it raises on one, all raise."""
        own = [number for number, rollout in enumerate(rollouts) if rollout in episodes]

        def call(number: int) -> list[Any]:
            return [number, function(rollouts[number], episodes[rollouts[number]])]

        def call_all() -> list[list[Any]]:
            with self._watchdog.allowing(self._patience):
                if self._config.threads == 1:  # On the main thread, where a checker may set an alarm.
                    return list(map(call, own))
                with ThreadPoolExecutor(self._config.threads, "jengine-reward") as pool:
                    return list(pool.map(call, own))

        self._watchdog.move_on(doing)
        results = dict(pair for part in self._group.gather(call_all) for pair in part)
        return [results[number] for number in range(len(rollouts))]
