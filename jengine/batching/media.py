"""Images and the like: patches that a model's encoder turns into the hidden states of some of a Datum's tokens."""

import concurrent.futures
import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jengine.kernels.spans import Spans

PIXELS = "pixels"
_COPYING_THREADS, _THREADED_BYTES = 8, 2**24


class Media(NamedTuple):
    """One Datum's. Each run of `MediaFormat.merge` patches becomes one token."""

    sizes: np.ndarray  # The patches of each image or tile, which attend among themselves.
    places: np.ndarray  # The tokens that they become.
    position_shifts: np.ndarray  # [tokens, axes]: how far each of a token's positions lies from its index.
    arrays: dict[str, np.ndarray]  # Each [patches, ...]. Empty in a process that holds none of the first stage.

    @property
    def patches(self) -> int:
        return int(self.sizes.sum())

    def checksum(self, start: int) -> int:
        """Over each patch's sum and first value, which is several times as fast as over every byte."""
        pixels = np.ascontiguousarray(self.arrays[PIXELS])
        sums = pixels.view(f"u{pixels.itemsize}").sum(axis=1, dtype=np.uint32)
        return zlib.crc32(b"".join(x.tobytes() for x in (self.sizes, self.position_shifts, sums, pixels[:, 0])), start)


@dataclasses.dataclass(frozen=True)
class MediaFormat:
    """What a model takes. `read(input_ids, inputs)` checks whichever inputs of these `names` a Datum has."""

    names: tuple[str, ...]
    read: Callable[[np.ndarray, Mapping[str, np.ndarray]], Media | None]
    forms: Mapping[str, tuple[Any, tuple[int, ...]]]  # The type of each array, and its shape for one patch.
    merge: int
    position_axes: int = 0

    def in_type(self, dtype: Any) -> "MediaFormat":
        """With pixels that travel in the compute type."""
        return dataclasses.replace(self, forms={**self.forms, PIXELS: (dtype, self.forms[PIXELS][1])})


class MediaWriter:
    """Fills a Batch's arrays, which lead with [capacity, data shards]. See `Batch.patches`."""

    def __init__(self, format_: MediaFormat, lead: tuple[int, int], tokens: int, patches: int, stages: int) -> None:
        self._merge, self._used = format_.merge, np.zeros(lead, int)
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []
        self.rows: Any = np.full((*lead, tokens), -1, np.int32)
        # None in place of an empty array, on which XLA's partitioner crashes for several GPUs.
        axes = format_.position_axes
        self.position_shifts: Any = np.zeros((*lead, tokens, axes), np.int32) if axes else None
        # A patch of padding sees only itself.
        self.spans: Any = Spans(*np.tile(np.arange(patches, dtype=np.int32), (2, *lead, 1)))
        self._arrays = {
            name: np.zeros((*lead, stages * patches, *shape), dtype) for name, (dtype, shape) in format_.forms.items()
        }

    def add(self, cell: tuple[int, int], first_token: int, media: Media) -> None:
        start = self._used[cell]
        self._used[cell] += media.patches
        own, ends = (*cell, slice(start, self._used[cell])), start + np.cumsum(media.sizes)
        self.rows[cell][first_token + media.places] = start // self._merge + np.arange(len(media.places))
        if self.position_shifts is not None:
            self.position_shifts[cell][first_token : first_token + len(media.position_shifts)] = media.position_shifts
        self.spans.first[own], self.spans.last[own] = (x.repeat(media.sizes) for x in (ends - media.sizes, ends - 1))
        self._copies += [(self._arrays[name][own], x) for name, x in media.arrays.items()]

    def arrays(self) -> dict[str, Any]:
        """A step's pixels take hundreds of megabytes, so threads copy and cast them."""

        def copy(pair: tuple[np.ndarray, np.ndarray]) -> None:
            np.copyto(*pair, casting="unsafe")

        with concurrent.futures.ThreadPoolExecutor(_COPYING_THREADS) as pool:
            list((pool.map if self._arrays[PIXELS].nbytes > _THREADED_BYTES else map)(copy, self._copies))
        return self._arrays
