"""Statistics of the samples' lengths, for `jengine inspect`."""

import numpy as np

from jengine.batching.shapes import GPU_TOKENS, Planner
from jengine.data.batch_sampler import BatchSampler

_STEPS_PACKED = 200


def histogram(lengths: np.ndarray) -> list[tuple[int, int, int]]:
    """The least length, the greatest and the count, for each bin. Bins end at powers of two."""
    counts = np.bincount(np.ceil(np.log2(lengths.ravel())).astype(int)).tolist()
    return [(2 ** (n - 1) + 1, 2**n, count) for n, count in enumerate(counts) if any(counts[: n + 1])]


def packing_efficiency(lengths: np.ndarray, batch_size: int, budget: int | None, *, packing: bool) -> float:
    """The share of computed positions that hold a token, in a run's first steps. `lengths` is [samples, Datums]."""
    planner = Planner(1, packing, budget, GPU_TOKENS, None)
    sampler = BatchSampler([len(lengths)], batch_size, seed=0)
    real = computed = 0
    for step in range(1, min(sampler.steps_per_epoch, _STEPS_PACKED) + 1):
        inputs = (lengths[sampler.batch(step)].ravel() - 1).tolist()  # A sample's last token is only a target.
        arrangement = planner.arrange(inputs)
        real += sum(inputs)
        computed += len(arrangement.bins) * arrangement.shape.tokens
    return real / computed
