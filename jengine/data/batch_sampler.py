"""Which samples a step trains on. An epoch is shuffled whole: Grain's shuffle by index measured far slower."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np


class BatchSampler:
    """Samples are numbered through all sources. An epoch has as many as they hold, so its last batch may be short.

    Without weights it has each sample once. With them each source fills its share of every epoch, and repeats a sample
    only when it has given all the others.
    """

    def __init__(
        self, sizes: Sequence[int], batch_size: int, seed: int, weights: Sequence[float] | None = None
    ) -> None:
        self._sizes, self._batch_size, self._seed = sizes, batch_size, seed
        self.steps_per_epoch = math.ceil(sum(sizes) / batch_size)
        self.shares = list(sizes) if weights is None else _shares(sum(sizes), weights)
        self._epoch = functools.lru_cache(maxsize=1)(self._shuffled)

    def batch(self, step: int) -> list[int]:
        """Steps count from 1."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        return self._epoch(epoch)[position * self._batch_size : (position + 1) * self._batch_size].tolist()

    def _shuffled(self, epoch: int) -> np.ndarray:
        starts = itertools.accumulate(self._sizes[:-1], initial=0)
        drawn = np.concatenate([start + self._draw(source, epoch) for source, start in enumerate(starts)])
        np.random.default_rng([self._seed, epoch]).shuffle(drawn)
        return drawn

    def _draw(self, source: int, epoch: int) -> np.ndarray:
        """The epoch's stretch of the source's own endless order."""
        size, share = self._sizes[source], self.shares[source]
        start, stop = epoch * share, (epoch + 1) * share
        parts = []
        for lap in range(start // size, -(-stop // size)):
            low, high = max(start - lap * size, 0), min(stop - lap * size, size)
            parts.append(np.arange(size))
            if high - low < size:
                parts[-1] = np.random.default_rng([self._seed, lap, source + 1]).permutation(size)[low:high]
        return np.concatenate(parts)


def _shares(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`, none of them 0."""
    relative = np.divide(weights, max(weights))
    exact = total * relative / relative.sum()
    shares = np.maximum(exact.round(), 1).astype(int)
    while excess := int(np.sign(shares.sum() - total)):
        shares[np.argmax(np.where(shares > excess, excess * (shares - exact), -np.inf))] -= excess
    return shares.tolist()
