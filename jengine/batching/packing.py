"""Assign Datums to micro-batches and data shards."""

import bisect
import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

Bins = list[list[int]]


class Patching(NamedTuple):
    counts: Sequence[int]  # Of each Datum.
    limit: int  # Of a bin.


def pack(
    lengths: Sequence[int], *, tokens: int, max_datums: int, shards: int, patching: Patching | None = None
) -> Bins:
    """Sort the indices of `lengths` into bins. A bin is one micro-batch of one shard.

    There is a multiple of `shards` of them, each within `tokens`, `max_datums` and the limit on patches.
    Neighbouring bins run at the same time, so they are given a similar attention cost. Those with patches come first,
    because the encoder is skipped only where no shard has any.
    """
    packer = _Packer(lengths, tokens, max_datums, patching or Patching([0] * len(lengths), 0))
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    # Where patches are scarcer than tokens, it takes fewer bins to place the Datums that have them first.
    by_patches = sorted(order, key=lambda index: -packer.patching.counts[index])
    tight = min(map(packer.best_fit, [order] if by_patches == order else [order, by_patches]), key=len)
    tight += [[] for _ in range(-len(tight) % shards)]
    bins = packer.spread(order, len(tight)) or tight
    bins = sorted(bins, key=lambda members: -sum(lengths[index] ** 2 for index in members))
    return sorted(bins, key=lambda members: not any(packer.patching.counts[index] for index in members))


def pack_with_tail(lengths: Sequence[int], *, tokens: int, short_tokens: int) -> tuple[Bins, Bins] | None:
    """For one shard: tight bins, and short ones in place of the emptiest. None if those would be no smaller."""
    packer = _Packer(lengths, tokens, tokens, Patching([0] * len(lengths), 0))
    bins = packer.best_fit(sorted(range(len(lengths)), key=lambda index: -lengths[index]))
    *bins, emptiest = sorted(bins, key=lambda members: -sum(lengths[index] for index in members))
    if lengths[emptiest[0]] > short_tokens:
        return None
    tail = packer._replace(tokens=short_tokens).best_fit(emptiest)
    return (bins, tail) if len(tail) * short_tokens < tokens else None


def bucket(
    lengths: Sequence[int], *, tokens: int, row_for: Callable[[int], int], shards: int, patching: Patching
) -> Bins:
    """As `pack`, for bins of equal rows. `row_for(length)` is the row of a bin whose longest Datum has that length.

    Datums go longest first to the first bin that has room, so each bin holds Datums of about one length.
    """
    bins: Bins = []
    room: dict[int, tuple[int, int]] = {}  # The free rows and patches of each bin that has a free row.
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        patches = patching.counts[index]
        number = next((number for number, (_, spare) in room.items() if spare >= patches), len(bins))
        if number == len(bins):
            bins.append([])
            room[number] = tokens // row_for(lengths[index]), patching.limit
        bins[number].append(index)
        rows, spare = room[number]
        room[number] = rows - 1, spare - patches
        if rows == 1:
            del room[number]
    return bins + [[] for _ in range(-len(bins) % shards)]


class _Packer(NamedTuple):
    lengths: Sequence[int]
    tokens: int
    max_datums: int
    patching: Patching

    def best_fit(self, order: list[int]) -> Bins:
        """Few bins: each Datum goes to the fullest bin that has room."""
        bins: Bins = []
        room: list[tuple[int, int, int]] = []  # Free tokens, the bin, and free patches.
        for index in order:
            length, patches = self.lengths[index], self.patching.counts[index]
            place = bisect.bisect_left(room, (length, 0, 0))
            while place < len(room) and room[place][2] < patches:
                place += 1
            free, number, spare = (
                room.pop(place) if place < len(room) else (self.tokens, len(bins), self.patching.limit)
            )
            if number == len(bins):
                bins.append([])
            bins[number].append(index)
            if len(bins[number]) < self.max_datums:
                bisect.insort(room, (free - length, number, spare - patches))
        return bins

    def spread(self, order: list[int], count: int) -> Bins | None:
        """Even bins, or None when one would overflow.

        Datums with patches go first, each to the bin with the fewest patches. The others go to that with fewest tokens.
        """
        bins: Bins = [[] for _ in range(count)]
        loads = [(0, 0, number) for number in range(count)]  # A heap of patches, tokens and the bin.
        counts = self.patching.counts
        with_images = sorted((index for index in order if counts[index]), key=lambda index: -counts[index])
        for indices in (with_images, [index for index in order if not counts[index]]):
            for index in indices:
                patches, load, number = heapq.heappop(loads)
                patches, load = patches + counts[index], load + self.lengths[index]
                if load > self.tokens or patches > self.patching.limit:
                    return None
                bins[number].append(index)
                if len(bins[number]) < self.max_datums:
                    heapq.heappush(loads, (patches, load, number))
            loads = sorted((0, load, number) for _, load, number in loads)
        return bins
