"""Pipeline schedules, as plain tables of ticks.

The model is cut into stages x chunks virtual stages, and number v lies on stage v % stages. In a tick, each stage runs
at most one forward pass and then at most one backward pass. The executor asks two things of a table:

- a micro-batch moves on by one virtual stage a tick, forwards and then backwards;
- its backward pass starts in the tick in which it reaches the last virtual stage.

A table serves any smaller number of micro-batches too: the passes of the missing ones are idle.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

IDLE = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """Both tables are [ticks, stages, 3]: a micro-batch or IDLE, its virtual stage, and its index in the ring."""

    forward: np.ndarray
    backward: np.ndarray

    @property
    def depth(self) -> int:
        """The most passes whose activations a stage keeps at once."""
        return int(self.backward[..., 2].max()) + 1

    @property
    def lengths(self) -> np.ndarray:
        """For each count of micro-batches from 0, the ticks that they take."""
        lengths = np.zeros(self.forward[..., 0].max() + 2, np.int32)
        for microbatches in (self.forward[..., 0], self.backward[..., 0]):
            ticks, stages = np.nonzero(microbatches != IDLE)
            np.maximum.at(lengths, microbatches[ticks, stages] + 1, ticks + 1)
        return np.maximum.accumulate(lengths)

    def bubble(self, costs: Sequence[float]) -> float:
        """The share of device time spent waiting, given each virtual stage's cost. Backward costs twice that."""
        tables = np.stack([self.forward, self.backward])
        forward, backward = np.where(tables[..., 0] == IDLE, 0, np.asarray(costs)[tables[..., 1]])
        busy = forward + 2 * backward
        return float(1 - busy.mean(axis=1).sum() / busy.max(axis=1).sum())


def one_forward_one_backward(microbatches: int, stages: int, chunks: int = 1) -> Schedule:
    """1F1B, interleaved when a stage has several chunks."""
    last = 2 * (stages * chunks - 1)
    starts = _starts(microbatches, stages, chunks)
    forward, backward = (_idle(starts[-1] + last + 1, stages) for _ in range(2))
    free_from: list[list[int]] = [[] for _ in range(stages)]  # For each entry of each stage's ring, a tick.
    for tick, microbatch, virtual_stage in _passes(starts, stages * chunks):
        stage = virtual_stage % stages
        backward_tick = starts[microbatch] + last - virtual_stage
        ring = free_from[stage]
        index = next((index for index, free in enumerate(ring) if free <= tick), len(ring))
        ring[index : index + 1] = [backward_tick + 1]
        forward[tick, stage] = backward[backward_tick, stage] = microbatch, virtual_stage, index
    return Schedule(forward, backward)


def forward_only(microbatches: int, stages: int, chunks: int = 1) -> Schedule:
    starts = _starts(microbatches, stages, chunks)
    forward, backward = (_idle(starts[-1] + stages * chunks, stages) for _ in range(2))
    for tick, microbatch, virtual_stage in _passes(starts, stages * chunks):
        forward[tick, virtual_stage % stages] = microbatch, virtual_stage, 0
    return Schedule(forward, backward)


def _starts(microbatches: int, stages: int, chunks: int) -> list[int]:
    """Micro-batches enter in groups of `stages`, and a group circles the stages once a chunk before the next enters."""
    return [number // stages * stages * chunks + number % stages for number in range(microbatches)]


def _passes(starts: list[int], virtual_stages: int) -> list[tuple[int, int, int]]:
    """(tick, micro-batch, virtual stage) of each forward pass, in order of time."""
    return sorted((start + at, number, at) for number, start in enumerate(starts) for at in range(virtual_stages))


def _idle(ticks: int, stages: int) -> np.ndarray:
    return np.tile(np.array([IDLE, 0, 0], np.int32), (ticks, stages, 1))
