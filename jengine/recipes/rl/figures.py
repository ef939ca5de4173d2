"""The advantages of rollouts, and what the metrics say about them."""

from collections.abc import Sequence

import numpy as np

from jengine.recipes.rl.rollouts import Rollout

_EPSILON = 1e-4  # As TRL's.


def advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """Each of [prompts, group size] rewards less its group's mean, over the deviation of the group or the batch."""
    # The mean of equal floats may differ from them in its last bit.
    centred = np.where(no_signal(rewards)[:, None], 0.0, rewards - rewards.mean(axis=1, keepdims=True))
    if scale == "none":
        return centred
    return centred / (rewards.std(axis=1 if scale == "group" else None, ddof=1, keepdims=True) + _EPSILON)


def no_signal(rewards: np.ndarray) -> np.ndarray:
    return (rewards == rewards[:, :1]).all(axis=1)


def by_rollout(rollouts: Sequence[Rollout], names: Sequence[str], *, turns: bool) -> dict[str, list[float]]:
    """The figures whose means both a step and an evaluation report. `names` are the reward functions'."""
    figures: dict[str, list[float]] = {"reward": [x.reward for x in rollouts]}
    if len(names) > 1:
        figures |= {f"rewards/{name}": [x.rewards[n] for x in rollouts] for n, name in enumerate(names)}
    figures["completion_tokens"] = [x.sampled.sum() for x in rollouts]
    figures["truncated_share"] = [not x.stopped for x in rollouts]
    if turns:
        figures["turns"] = [len(x.replies) for x in rollouts]
    return figures


def of_groups(rollouts: Sequence[Rollout], rewards: np.ndarray) -> dict[str, float]:
    logprobs = np.concatenate([x.logprobs[x.sampled] for x in rollouts])
    return {
        "reward_std": rewards.std(axis=1, ddof=1).mean(),
        "no_signal_share": no_signal(rewards).mean(),
        "longest_completion": max(x.sampled.sum() for x in rollouts),
        "entropy": -logprobs.mean(dtype=np.float64),  # An estimate that costs nothing.
    }
