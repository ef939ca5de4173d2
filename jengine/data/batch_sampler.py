"""Choose the samples of each step. A resumed run relies on this order, so it must not change."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np


class BatchSampler:
    """Samples are numbered through all sources. An epoch has as many as they hold, so its last batch may be short.

    Without weights, an epoch has each sample once. With weights, each source fills its share of every epoch, and
    repeats a sample only after it has given all the others.
    """

    def __init__(
        self, sizes: Sequence[int], batch_size: int, seed: int, weights: Sequence[float] | None = None
    ) -> None:
        self._sizes = sizes
        self._batch_size = batch_size
        self._seed = seed
        self.steps_per_epoch = math.ceil(sum(sizes) / batch_size)
        self.shares = list(sizes) if weights is None else _shares(sum(sizes), weights)
        self._epoch = functools.lru_cache(maxsize=1)(self._shuffled)

    def batch(self, step: int) -> list[int]:
        """Steps count from 1."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        return self._epoch(epoch)[index * self._batch_size : (index + 1) * self._batch_size].tolist()

    def _shuffled(self, epoch: int) -> np.ndarray:
        starts = itertools.accumulate(self._sizes[:-1], initial=0)
        drawn = np.concatenate([start + self._draw(source, epoch) for source, start in enumerate(starts)])
        np.random.default_rng([self._seed, epoch]).shuffle(drawn)
        return drawn

    def _draw(self, source: int, epoch: int) -> np.ndarray:
        """A source gives one pass over its samples after another. Return the part of them that falls in this epoch."""
        size, share = self._sizes[source], self.shares[source]
        start, stop = epoch * share, (epoch + 1) * share
        parts = []
        for pass_number in range(start // size, (stop - 1) // size + 1):
            offset = pass_number * size
            if start <= offset and offset + size <= stop:  # A whole pass is shuffled with the epoch.
                parts.append(np.arange(size))
            else:
                order = np.random.default_rng([self._seed, pass_number, source + 1]).permutation(size)
                parts.append(order[max(start - offset, 0) : stop - offset])
        return np.concatenate(parts)


def _shares(total: int, weights: Sequence[float]) -> list[int]:
    """Positive integers that add up to `total`, in proportion to the weights."""
    relative = np.divide(weights, max(weights))
    exact = total * relative / relative.sum()
    shares = np.maximum(exact.round(), 1).astype(int)
    while shares.sum() > total:
        shares[np.argmax(np.where(shares > 1, shares - exact, -np.inf))] -= 1
    while shares.sum() < total:
        shares[np.argmax(exact - shares)] += 1
    return shares.tolist()
