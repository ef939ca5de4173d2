"""How many rows and pages a Sampler has. Few requests lead to other sizes, since those compile the programs again."""

import dataclasses
import math
from typing import NamedTuple

from jengine.errors import ConfigError, DatumError
from jengine.kernels.paged import PAGE

# In tokens: the shortest table of pages, and the shortest texts that a cache is made for. Both grow fourfold.
_SHORTEST_TABLE, _SHORTEST_TEXTS = 4096, 1024
_CPU_SHARE = 0.25  # Of the pages that the rows could use. A CPU takes time to clear them, and tells no limit.


class Sizes(NamedTuple):
    """Of each data shard."""

    rows: int  # Samples that decode at once.
    prefill_pages: int  # Read in one call.
    burst: int  # Tokens that one call decodes.
    pages: int = 0
    width: int = 0  # The most pages of one text.

    @property
    def few_rows(self) -> int:
        """Of the smaller batch that the last samples run in."""
        return self.rows // 4 if self.rows >= 32 else self.rows

    @property
    def waiting_prompts(self) -> int:
        """The most that hold pages and a slot while their samples wait for a row."""
        return min(self.rows, self.prefill_pages)

    @property
    def slots(self) -> int:
        return self.rows + self.waiting_prompts

    def height_for(self, samples: int) -> int:
        return self.few_rows if samples <= self.few_rows else self.rows

    def pages_for(self, length: int) -> int:
        """Enough for a text of this length, with its padding and what is decoded past its end."""
        return (length + self.burst) // PAGE + 2


# A GPU decodes long bursts, because it waits for the host between them. A CPU pays for every token past a row's end.
GPU_SIZES = Sizes(rows=256, prefill_pages=64, burst=16)
CPU_SIZES = Sizes(rows=64, prefill_pages=8, burst=4)


def bucket(size: int, least: int = 1, factor: int = 2) -> int:
    """The first of `least`, `least · factor` and so on that holds `size`."""
    while least < size:
        least *= factor
    return least


@dataclasses.dataclass(frozen=True)
class Budget:
    """What a Sampler's sizes follow from. The bytes are those of one device."""

    on_gpu: bool
    shards: int
    room: float
    page_bytes: int
    slot_bytes: int
    batch_size: int | None
    cache_tokens: int | None

    def sizes(self, longest: int) -> Sizes:
        """For texts of up to this many tokens."""
        if self.room <= 0:
            raise ConfigError("sampling: too little of a device's memory is free for its weights and its cache")
        sizes = GPU_SIZES if self.on_gpu else CPU_SIZES
        if self.batch_size is not None:
            sizes = sizes._replace(rows=math.ceil(self.batch_size / self.shards))
        while sizes.rows > 1 and self._state_bytes(sizes) > self.room / 2:
            sizes = sizes._replace(rows=sizes.rows // 2)
        width = sizes.pages_for(bucket(longest, _SHORTEST_TABLE, 4))
        if self.cache_tokens is None:
            of_rows = sizes.rows * sizes.pages_for(bucket(longest, _SHORTEST_TEXTS, 4))
            wanted = max(width, of_rows * (1 if self.on_gpu else _CPU_SHARE))
            pages = int(min(wanted, (self.room - self._state_bytes(sizes)) / max(self.page_bytes, 1)))
        else:
            pages = sizes.pages_for(math.ceil(self.cache_tokens / self.shards))
        if pages < sizes.pages_for(longest):
            limit = "the free memory" if self.cache_tokens is None else f"cache_tokens, over {self.shards} shard(s),"
            raise DatumError(
                f"the prompt and max_tokens come to {longest:,} tokens, and {limit} "
                f"has room for {max(pages - sizes.pages_for(0), 0) * PAGE:,}"
            )
        return sizes._replace(pages=pages, width=width)

    def _state_bytes(self, sizes: Sizes) -> int:
        """While it decodes, a call holds a second copy of its rows' recurrent states."""
        return (sizes.slots + sizes.rows) * self.slot_bytes
