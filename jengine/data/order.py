"""Which samples a step trains on."""

import functools
import math

import numpy as np


def steps_per_epoch(samples: int, batch_size: int) -> int:
    return math.ceil(samples / batch_size)


def batch_indices(step: int, samples: int, batch_size: int, seed: int) -> list[int]:
    """The samples of a step, counted from 1. An epoch has each sample once, so its last batch may be short."""
    epoch, position = divmod(step - 1, steps_per_epoch(samples, batch_size))
    return _shuffled(samples, seed, epoch)[position * batch_size : (position + 1) * batch_size].tolist()


@functools.lru_cache(maxsize=1)
def _shuffled(samples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(samples)
