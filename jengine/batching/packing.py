"""Assign Datums to micro-batches and data shards."""

import bisect
import heapq
from collections.abc import Sequence

Bins = list[list[int]]


def pack(lengths: Sequence[int], *, tokens: int, most: int, shards: int) -> Bins:
    """Indices of `lengths` in a multiple of `shards` bins, each within `tokens` tokens and `most` Datums.

    Neighbouring bins run at the same time, so they are given a similar attention cost.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    tight = _best_fit(order, lengths, tokens, most)
    tight += [[] for _ in range(-len(tight) % shards)]
    bins = _spread(order, lengths, tokens, most, len(tight)) or tight
    return sorted(bins, key=lambda members: -sum(lengths[index] ** 2 for index in members))


def _best_fit(order: list[int], lengths: Sequence[int], tokens: int, most: int) -> Bins:
    """Few bins: each Datum goes to the fullest bin that has room."""
    bins: Bins = []
    room: list[tuple[int, int]] = []
    for index in order:
        place = bisect.bisect_left(room, (lengths[index], 0))
        free, number = room.pop(place) if place < len(room) else (tokens, len(bins))
        if number == len(bins):
            bins.append([])
        bins[number].append(index)
        if len(bins[number]) < most:
            bisect.insort(room, (free - lengths[index], number))
    return bins


def _spread(order: list[int], lengths: Sequence[int], tokens: int, most: int, count: int) -> Bins | None:
    """Even bins: each Datum goes to the emptiest of `count` bins. None when that overflows one."""
    bins: Bins = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for index in order:
        load, number = heapq.heappop(loads)
        if load + lengths[index] > tokens:
            return None
        bins[number].append(index)
        if len(bins[number]) < most:
            heapq.heappush(loads, (load + lengths[index], number))
    return bins
