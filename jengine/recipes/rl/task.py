"""The user's side of RL: the rewards, and an environment's side of each episode."""

import collections
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from jengine.data.messages import Message
from jengine.data.next_turn import as_messages
from jengine.data.readers.rows import Row
from jengine.errors import ConfigError, DatumError
from jengine.recipes.config.fields import LARGEST
from jengine.recipes.config.rl import RlConfig, code_name
from jengine.recipes.rl.prompts import Prompt
from jengine.recipes.rl.user_code import load_code, reported, source_checksum
from jengine.rewards import numeric_answer

# What a reward may ask for by a parameter's name, after the row and the completion.
OFFERED = ("messages", "environment", "tokens", "stopped")


class Task:
    def __init__(self, config: RlConfig) -> None:
        """This runs the user's files."""
        self.environment = load_environment(config)
        self.weights = np.array(config.reward_weights or [1.0] * len(config.reward))
        self.rewards: dict[str, tuple[Callable[..., Any], list[str]]] = {}  # With the names that each asks for.
        seen = collections.Counter[str]()
        for code in config.reward:
            function, name = load_code("rl.reward", code), code_name(code).rpartition(":")[2]
            asked = _asked_for(function, name)
            if self.environment is None and "environment" in asked:
                raise ConfigError(f"rl.reward: {name} takes `environment`, so set rl.environment")
            seen[name] += 1
            self.rewards[name if seen[name] == 1 else f"{name}_{seen[name]}"] = function, asked
        self.checksums = [source_checksum(code) for code in (*config.reward, config.environment) if code is not None]


class Episode:
    """It lives on one process alone, so the user's code runs once. Each call gets its own copy of the row."""

    def __init__(self, task: Task, prompt: Prompt) -> None:
        self._task, self._prompt = task, prompt
        self._messages = list(map(_public, prompt.example["messages"]))
        self._environment: Any = None

    def answer(self, reply: str) -> list[Message] | None:
        """The environment's answer to a reply, or None if the episode is over."""
        with reported(self._prompt.location, "the environment"):
            if (answer := self._started().step(reply)) is None:
                return None
            return as_messages(answer)

    def record(self, *messages: Message) -> None:
        self._messages += map(_public, messages)

    def rewards(self, completion: str, tokens: np.ndarray, stopped: bool) -> list[float]:
        values = []
        for name, (function, asked) in self._task.rewards.items():
            with reported(self._prompt.location, "the environment"):
                offered = {"environment": self._started() if "environment" in asked else None, "stopped": stopped}
            offered["messages"] = copy.deepcopy(self._messages) if "messages" in asked else None
            offered["tokens"] = tokens.tolist() if "tokens" in asked else None
            with reported(self._prompt.location, f"the reward {name}"):
                value = function(copy.deepcopy(self._prompt.row), completion, **{key: offered[key] for key in asked})
                values.append(_as_number(value, completion))
        return values

    def close(self) -> None:
        environment, self._environment = self._environment, None
        if hasattr(environment, "close"):
            with reported(self._prompt.location, "the environment"):
                environment.close()

    def _started(self) -> Any:
        if self._environment is None:
            assert self._task.environment is not None
            self._environment = self._task.environment(copy.deepcopy(self._prompt.row))
        return self._environment


def load_environment(config: RlConfig) -> Callable[..., Any] | None:
    return None if config.environment is None else load_code("rl.environment", config.environment)


def row_check(config: RlConfig) -> Callable[[Row], object] | None:
    """The built-in checker can try a row without a completion. A user's reward may be slow, or count its calls."""
    if code_name(numeric_answer) in map(code_name, config.reward):
        return functools.partial(numeric_answer, completion="")
    return None


def _public(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "weight" and not key.isupper()}


def _as_number(value: Any, completion: str) -> float:
    """Booleans count, and so do the scalars of NumPy, JAX and PyTorch."""
    is_number = hasattr(value, "__float__") and not isinstance(value, str | bytes) and np.ndim(value) == 0
    if not is_number or not abs(float(value)) <= LARGEST:
        raise DatumError(f"expected a finite number, got {value!r:.80} for the completion {completion!r:.200}")
    return float(value)


def _asked_for(function: Callable[..., Any], name: str) -> list[str]:
    if inspect.iscoroutinefunction(function):
        raise ConfigError(f"rl.reward: {name} is async; make it a plain function, and set rl.threads")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []
    asked = [key for key in list(signature.parameters)[2:] if key in OFFERED]
    expected = (
        f"rl.reward: expected {name}(row, completion), optionally with {', '.join(OFFERED)}, got {name}{signature}"
    )
    if {"prompts", "completions"} & set(list(signature.parameters)[:2]):
        raise ConfigError(f"{expected}; unlike in TRL, a reward scores one completion and returns one number")
    try:
        signature.bind(None, None, **dict.fromkeys(asked))
    except TypeError:
        raise ConfigError(expected) from None
    return asked
