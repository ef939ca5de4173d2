"""Choose the shape of a batch from a short ladder, so that few programs are compiled."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from jengine.batching.batch import SHORT_DIVISOR
from jengine.batching.media import PIXELS, MediaFormat
from jengine.batching.packing import Bins, Patching, bucket, pack, pack_with_tail
from jengine.errors import DatumError
from jengine.kernels import cudnn

GPU_TOKENS = 8192  # The usual size of a micro-batch.
# Shorter rows would only add shapes to compile.
_SHORTEST_PACKED_ROW = 1024
# A micro-batch has room for this many patches for each token of its budget, or for the largest Datum's.
PATCHES_PER_TOKEN = 4
# Beyond this many pixel values, unused capacity is worth a smaller shape.
_SPARE_PIXELS = 2**25
_LIKE_ADVICE = "for shapes that hold every batch, collate all their Datums together and pass that"


@dataclasses.dataclass(frozen=True)
class Shape:
    """A batch holds up to `capacity` micro-batches of `tokens` tokens, with a [rows, slots] table of segments."""

    capacity: int
    tokens: int
    rows: int
    slots: int
    patches: int = 0  # Of a micro-batch.
    tail: bool = False  # Whether it may end in short micro-batches. Its program has a second loop for those.


@dataclasses.dataclass(frozen=True)
class Arrangement:
    shape: Shape
    bins: Bins  # For each micro-batch of each shard, its Datums.
    padded_lengths: list[int] | None  # For each bin, the length that its Datums are padded to; None if packed.
    short: int = 0  # How many of the last bins are short.


@dataclasses.dataclass(frozen=True)
class Planner:
    """Shapes depend on the call's lengths alone, never on earlier calls, so that a result can be reproduced."""

    shards: int  # Data shards.
    packing: bool
    budget: int | None  # The Engine's `microbatch_tokens`.
    default_tokens: int  # Of a micro-batch, where there is no budget.
    slot_counts: tuple[int, ...] | None  # See `Attention`. None for every kernel but cuDNN.
    multiple: int = 1  # Of a micro-batch's tokens, so that the context axis can split them.
    stages: int = 1
    media: MediaFormat | None = None
    tail_from: int | None = None  # Micro-batches of at least this many tokens may be followed by short ones.

    def arrange(self, lengths: Sequence[int], like: Shape | None = None, patches: Sequence[int] = ()) -> Arrangement:
        """The shape of a batch of Datums with these `lengths` and `patches`, and the micro-batch of each."""
        patches = patches or [0] * len(lengths)
        if like is not None:
            return self._fit(lengths, like, Patching(patches, like.patches))
        patching = Patching(patches, max(PATCHES_PER_TOKEN * (self.budget or self.default_tokens), *patches))
        tokens = self._tokens(lengths, math.ceil(sum(patches) / patching.limit))
        arrange = functools.partial(self._arrange, lengths, patching, tokens)
        if self.slot_counts is None:
            found = arrange(rows=1, slots=tokens)
            # The second loop takes as long to compile as the first. Among many micro-batches it would save little.
            worth_it = found.shape.capacity <= self._capacity(1, tokens, 0) and min(lengths) < max(lengths)
            return self._with_tail(lengths, found) if worth_it and self._takes_tail(found.shape) else found
        padded = arrange(_even_rows(tokens, max(*lengths, cudnn.SHORTEST_ROW)), slots=1)
        most_slots = self._context_shards * cudnn.MOST_CELLS // tokens
        rows = _even_rows(tokens, max(*lengths, _SHORTEST_PACKED_ROW))
        packed = [arrange(rows, slots) for slots in self.slot_counts if self._packs(slots) and slots <= most_slots]
        options = [padded, *packed] if padded.shape.rows == rows else packed
        if len(packed) < len(cudnn.PACKED_SLOTS):
            # Buckets start from the longest rows that still halve down to the shortest, so new lengths keep the shape.
            rows = _even_rows(tokens, max(*lengths, cudnn.BUCKET_SLOTS * cudnn.SHORTEST_ROW))
            options = [padded, *packed, arrange(rows, cudnn.BUCKET_SLOTS)]
        # Earlier options are faster, and `min` keeps the first of equals.
        return min(options, key=lambda option: len(option.bins))

    def check_lengths(self, lengths: Sequence[int], like: Shape | None = None) -> None:
        if like is not None:
            _refuse_longer(lengths, like.tokens // like.rows, f"the batch given as `like` ({_LIKE_ADVICE})")
        elif self.budget is not None:
            _refuse_longer(lengths, self.budget, "microbatch_tokens")

    def check_shape(self, shape: Shape) -> None:
        # Other kernels have a slot for each token, which must not be taken for a table of buckets.
        mistaken = shape.slots == shape.tokens == cudnn.BUCKET_SLOTS
        if self.slot_counts is not None and (shape.slots not in self.slot_counts or mistaken):
            raise DatumError("this Batch was collated for another attention kernel; collate with this engine")
        if shape.patches and self.media is None:
            raise DatumError("this Batch was collated for another model; collate with this engine")
        if shape.tail and self.tail_from is None:
            raise DatumError("this Batch was collated for one GPU; collate with this engine")
        if shape.tokens % self.multiple or shape.patches % self._patch_multiple:
            raise DatumError("this Batch was collated for another context size; collate with this engine")

    @property
    def _context_shards(self) -> int:
        """`multiple` is twice their number, if there are several."""
        return max(self.multiple // 2, 1)

    @property
    def _patch_multiple(self) -> int:
        return self.multiple * (1 if self.media is None else self.media.merge)

    def _tokens(self, lengths: Sequence[int], fewest_bins: int) -> int:
        self.check_lengths(lengths)
        longest = max(lengths)
        tokens = self.budget or max(self.default_tokens, 1 << (longest - 1).bit_length())
        # A small call takes a quarter of the size, where two micro-batches of that for each stage can hold it.
        bins = max(2 * self.shards * self.stages, fewest_bins)
        need = max(longest, sum(lengths) / bins, self.default_tokens // 4, 256)
        while tokens % 4 == 0 and tokens // 4 >= need:
            tokens //= 4
        return tokens + -tokens % math.lcm(self.multiple, 2 if self.slot_counts else 1)

    def _arrange(
        self, lengths: Sequence[int], patching: Patching, tokens: int, rows: int, slots: int, fixed: bool = False
    ) -> Arrangement:
        """If `fixed`, a micro-batch has the patches that `patching` has room for, and otherwise about that at most."""

        def packed(limit: int) -> Bins:
            return self._assign(lengths, patching._replace(limit=limit), tokens, rows, slots)

        bins = packed(patching.limit)
        patches = 0
        if any(patching.counts) and not fixed:
            # Every micro-batch pays for the fullest one's patches, so take the smallest size that needs no more bins.
            fewest = len(bins)
            patches = self._patches(max(*patching.counts, sum(patching.counts) // fewest, tokens // 4))
            while len(bins := packed(patches)) > fewest and patches < patching.limit:
                patches = self._patches(patches + 1)
        capacity = self._capacity(len(bins) // self.shards, tokens, patches)
        shape = Shape(capacity, tokens, rows, slots, patches)
        if self._packs(slots):
            return Arrangement(shape, bins, None)
        longest = (max((lengths[index] for index in members), default=1) for members in bins)
        return Arrangement(shape, bins, [self._row(tokens, rows, slots, length) for length in longest])

    def _takes_tail(self, shape: Shape) -> bool:
        large = self.tail_from is not None and shape.tokens >= self.tail_from and shape.tokens % SHORT_DIVISOR == 0
        return large and self.packing and self.slot_counts is None and not shape.patches

    def _with_tail(self, lengths: Sequence[int], found: Arrangement) -> Arrangement:
        """The last micro-batch is half padding on average, so a few short ones take its place where they can."""
        shape = dataclasses.replace(found.shape, tail=True)
        packed = pack_with_tail(lengths, tokens=shape.tokens, short_tokens=shape.tokens // SHORT_DIVISOR)
        if packed is None or sum(map(len, packed)) > shape.capacity:
            return dataclasses.replace(found, shape=shape)
        bins, tail = packed
        return Arrangement(shape, bins + tail, None, short=len(tail))

    def _assign(self, lengths: Sequence[int], patching: Patching, tokens: int, rows: int, slots: int) -> Bins:
        common: dict[str, Any] = {"tokens": tokens, "shards": self.shards, "patching": patching}
        if self._packs(slots):
            # Padding takes up to one segment a row.
            return pack(lengths, max_datums=rows * (slots - 1) if self.slot_counts else tokens, **common)
        row_for = functools.partial(self._row, tokens, rows, slots)
        # Where it takes no more bins, room for the longest in every row spreads the Datums evenly over the shards.
        even = pack(lengths, max_datums=tokens // row_for(max(lengths)), **common)
        return even if slots == 1 else min(even, bucket(lengths, row_for=row_for, **common), key=len)

    def _packs(self, slots: int) -> bool:
        return self.packing and (slots > 1 if self.slot_counts is None else slots in cudnn.PACKED_SLOTS)

    def _row(self, tokens: int, rows: int, slots: int, longest: int) -> int:
        """The length that Datums are padded to, in a micro-batch whose longest is given."""
        if slots == cudnn.BUCKET_SLOTS and self.slot_counts is not None:
            return min(length for length in cudnn.bucket_lengths(tokens, rows) if length >= longest)
        return longest if slots == tokens and self.slot_counts is None else tokens // rows

    def _patches(self, needed: int) -> int:
        """The encoder runs on padding too, so large sizes have steps between the powers of two."""
        power = 1 << (max(needed, 64) - 1).bit_length()
        patches = needed + -needed % (power if power <= 4096 else power // 4 if power <= 16384 else power // 8)
        return patches + -patches % self._patch_multiple

    def _capacity(self, microbatches: int, tokens: int, patches: int) -> int:
        """Unused capacity costs no compute, only a transfer."""
        capacity = max(16, 4096 // tokens)
        while capacity < microbatches:
            capacity *= 4
        pixels = 0 if self.media is None else patches * math.prod(self.media.forms[PIXELS][1])
        while capacity * pixels > _SPARE_PIXELS and capacity // 2 >= microbatches:
            capacity //= 2
        return capacity

    def _fit(self, lengths: Sequence[int], like: Shape, patching: Patching) -> Arrangement:
        like = dataclasses.replace(like, tail=like.tail and self._takes_tail(like))
        self.check_shape(like)
        self.check_lengths(lengths, like)
        if (most := max(patching.counts)) > like.patches:
            raise DatumError(
                f"a Datum has {most} patches, and the batch given as `like` holds {like.patches} a micro-batch; "
                f"{_LIKE_ADVICE}"
            )
        arrangement = self._arrange(lengths, patching, like.tokens, like.rows, like.slots, fixed=True)
        needed = len(arrangement.bins) // self.shards
        if needed > like.capacity:
            raise DatumError(
                f"these Datums need {needed} micro-batches, and the batch given as `like` holds {like.capacity}; "
                f"{_LIKE_ADVICE}"
            )
        arrangement = dataclasses.replace(arrangement, shape=like)
        return self._with_tail(lengths, arrangement) if like.tail else arrangement


def _rows(tokens: int, longest: int) -> int:
    """The most equal rows of at least `longest` tokens, as a power of two."""
    rows = 1
    while tokens % (2 * rows) == 0 and tokens // (2 * rows) >= longest:
        rows *= 2
    return rows


def _even_rows(tokens: int, longest: int) -> int:
    """As `_rows`, with an even number of tokens in each. JAX trains on no other length with cuDNN."""
    return _rows(tokens // 2, math.ceil(longest / 2))


def _refuse_longer(lengths: Sequence[int], limit: int, source: str) -> None:
    for index, length in enumerate(lengths):
        if length > limit:
            raise DatumError(
                f"Datum {index}: input_ids: expected at most {limit} tokens, the limit of {source}, got {length}"
            )
