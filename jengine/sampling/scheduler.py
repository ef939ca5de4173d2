"""Continuous batching on one data shard: which prompts are read, which samples run, and whose pages are whose.

Prompts are served in order. When the pages run out, the newest sample gives its own back and waits. It is then read
again as a prompt, and draws what it would have drawn (Kwon et al., 2023).
"""

import collections
import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from jengine.kernels.paged import PAGE
from jengine.model.activations import Features
from jengine.sampling.completion import Draft
from jengine.sampling.request import Source
from jengine.sampling.sizes import Sizes
from jengine.sampling.steps import Results


class Prompt:
    """Tokens that are read once, and the samples that go on from them. Decoding reads the last token."""

    def __init__(self, drafts: Iterable[Draft], *, two_way_images: bool) -> None:
        self.waiting = collections.deque(drafts)
        self.request, self.ids = self.waiting[0].request, self.waiting[0].text()
        self.request_number = self.waiting[0].request_number
        self.is_new = not self.waiting[0].tokens  # Otherwise its results are known.
        self.first = -(len(self.ids) - 1) % PAGE
        self.size = (self.first + len(self.ids) - 1) // PAGE  # In pages.
        self.two_way_images = two_way_images
        self.pages: list[int] = []
        self.read = 0  # Pages.
        self.slot = 0
        self.rows: list[Row] = []
        self.results: list[Results] = []
        self.images: Features | None = None  # Only while it is being read.

    @functools.cached_property
    def image_ends(self) -> np.ndarray:
        """For each place, the place after its image, or 0 for text."""
        ends = np.zeros(self.size * PAGE + 1, np.int32)
        if self.request.media is not None:
            places = self.first + self.request.media.places
            for image in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
                ends[image] = image[-1] + 1
        return ends

    def stops(self) -> list[int]:
        """The page counts at which reading may pause. An image whose tokens attend both ways is read in one call."""
        counts = range(self.read + 1, self.size + 1)
        return [n for n in counts if not self.two_way_images or self.image_ends[n * PAGE - 1] <= n * PAGE]


@dataclasses.dataclass(eq=False)
class Row:
    draft: Draft
    prompt: Prompt
    slot: int
    source: int  # See `Decode`.
    pages: list[int] = dataclasses.field(default_factory=list)  # Those that follow the prompt's.

    @property
    def place(self) -> int:
        """Of the token that it reads next."""
        return self.prompt.first + len(self.draft.request.ids) + len(self.draft.tokens) - 1


class Scheduler:
    def __init__(self, sizes: Sizes, *, two_way_images: bool) -> None:
        self.sizes = sizes
        self._prompt = functools.partial(Prompt, two_way_images=two_way_images)
        self._queue: collections.deque[Prompt] = collections.deque()
        self._admitted: list[Prompt] = []  # They hold pages. The oldest is first.
        self._pages, self._slots = list(range(sizes.pages)), list(range(sizes.slots))
        self.load = 0  # Samples that have not ended.

    def add(self, drafts: list[Draft]) -> None:
        self._queue.append(self._prompt(drafts))
        self.load += len(drafts)

    def resize(self, sizes: Sizes) -> None:
        """For a new, empty cache. Everything is read again."""
        while self._admitted:
            self._evict()
        self.sizes, self._pages = sizes, list(range(sizes.pages))

    def cancel(self, request_number: int) -> None:
        """Drop a request's samples, wherever they are."""
        for prompt in [x for x in self._queue if x.request_number == request_number]:
            self._queue.remove(prompt)
            self.load -= len(prompt.waiting)
        for prompt in [x for x in self._admitted if x.request_number == request_number]:
            for row in list(prompt.rows):
                self.finish(row)
            if prompt.waiting:
                self.load -= len(prompt.waiting)
                self._slots.append(prompt.slot)
                self._drop(prompt)

    @property
    def sources(self) -> list[Source]:
        """Of each prompt with samples that have not ended, the oldest first."""
        return [prompt.request.source for prompt in (*self._admitted, *self._queue)]

    @property
    def rows(self) -> list[Row]:
        return [row for prompt in self._admitted for row in prompt.rows]

    def fill(self) -> None:
        """Give free rows to samples whose prompts have been read, and admit the prompts that are needed next."""
        running = self._start_rows()
        while self._queue and self._wants_prompt(running) and self._has_room(self._queue[0].size, running):
            prompt = self._queue.popleft()
            prompt.pages, prompt.slot = self._take(prompt.size), self._slots.pop()
            self._admitted.append(prompt)
            if not prompt.size:
                running = self._start_rows()

    @property
    def unread(self) -> list[Prompt]:
        return [prompt for prompt in self._admitted if prompt.read < prompt.size]

    def pages_to_read(self, source: Source) -> list[tuple[Prompt, int]]:
        """For one call: prompts, each with the number of a page. Only a long image makes it more than the usual."""
        pages: list[tuple[Prompt, int]] = []
        for prompt in (x for x in self.unread if x.request.source == source):
            stops, room = prompt.stops(), self.sizes.prefill_pages - len(pages)
            end = max((n for n in stops if n - prompt.read <= room), default=prompt.read if pages else stops[0])
            pages += [(prompt, number) for number in range(prompt.read, end)]
            if end < prompt.size:
                break
        return pages

    def reserve(self) -> None:
        """Give every row the pages for the next burst of tokens, the oldest first."""
        for row in self.rows:
            needed = (row.place + self.sizes.burst - 1) // PAGE + 1 - row.prompt.size - len(row.pages)
            while needed > len(self._pages) and row in row.prompt.rows:
                self._evict()
            if needed and row in row.prompt.rows:
                row.pages += self._take(needed)

    def finish(self, row: Row) -> None:
        self._release(row)
        self.load -= 1

    def _start_rows(self) -> int:
        running = len(self.rows)
        for prompt in self._admitted:
            while prompt.waiting and prompt.read == prompt.size and running < self.sizes.rows:
                if running and len(self._pages) <= running:
                    return running
                draft = prompt.waiting.popleft()
                if prompt.is_new:
                    draft.of_prompt = prompt.results
                # The last sample takes over the prompt's slot. A call reads every slot before it writes any.
                slot = self._slots.pop() if prompt.waiting else prompt.slot
                prompt.rows.append(Row(draft, prompt, slot, source=prompt.slot))
                running += 1
        return running

    def _wants_prompt(self, running: int) -> bool:
        """To fill a free row, or else a call that reads other prompts anyway."""
        waiting = [len(prompt.waiting) for prompt in self._admitted if prompt.waiting]
        unread = sum(prompt.size - prompt.read for prompt in self.unread)
        wanted = running + sum(waiting) < self.sizes.rows or 0 < unread < self.sizes.prefill_pages
        return wanted and len(waiting) < self.sizes.waiting_prompts

    def _has_room(self, pages: int, running: int) -> bool:
        """A page is left for each sample, so that the next burst need not evict what has just been read."""
        return not self._admitted or pages + running + len(self.unread) < len(self._pages)

    def _take(self, count: int) -> list[int]:
        return [self._pages.pop() for _ in range(count)]

    def _evict(self) -> None:
        prompt = self._admitted[-1]
        if not prompt.rows:
            self._queue.appendleft(self._prompt(prompt.waiting))
            self._slots.append(prompt.slot)
            self._drop(prompt)
            return
        self._queue.appendleft(self._prompt([prompt.rows[-1].draft]))
        self._release(prompt.rows[-1])

    def _release(self, row: Row) -> None:
        row.prompt.rows.remove(row)
        self._pages += row.pages
        self._slots.append(row.slot)
        if not (row.prompt.rows or row.prompt.waiting):
            self._drop(row.prompt)

    def _drop(self, prompt: Prompt) -> None:
        self._admitted.remove(prompt)
        self._pages += prompt.pages
