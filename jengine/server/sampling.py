"""Feed every client's sampling requests to the one Sampler, and collect their tokens."""

import asyncio
import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jengine.sampling.completion import Completion, Update
from jengine.server.device import Device
from jengine.server.prompts import Prompt
from jengine.server.refusal import Refusal
from jengine.server.snapshots import Snapshots, Weights
from jengine.server.turns import Lane, Turns

# Of one session. All chat requests count as one more.
MAX_OPEN, MAX_OPEN_BYTES = 8192, 2**28
_MOST_WEIGHTS = 8  # Of one client that run at once. Each takes a call of its own in every step.
_SMALL_SHARE = 1 / 16  # Of a batch. An idle client's request of up to this many samples goes first.


@dataclasses.dataclass(eq=False)
class Generation:
    """One request's samples, from when it is accepted until it is closed."""

    client: str
    size: int  # In bytes.
    weights: Weights | None  # None for the base.
    request: dict[str, Any] = dataclasses.field(default_factory=dict)  # The arguments of `Worker._request`.
    tokens: list[list[int]] = dataclasses.field(default_factory=list)
    completions: list[Completion | None] = dataclasses.field(default_factory=list)
    started: int = 0  # Samples that the Sampler has been given.
    ended: int = 0
    error: BaseException | None = None
    changed: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)

    @property
    def done(self) -> bool:
        return self.ended == len(self.completions)

    async def next_change(self) -> None:
        await self.changed.wait()
        self.changed.clear()
        if self.error is not None:
            raise self.error

    async def result(self) -> list[Completion]:
        while not self.done:
            await self.next_change()
        return [x for x in self.completions if x is not None]


@dataclasses.dataclass
class _Piece:
    """Some of a Generation's samples, which are one request to the Sampler."""

    generation: Generation
    weights: Weights | None
    first: int
    running: int


class Sampling(Lane):
    """Clients take turns to fill the batch, a whole batch's worth at a time.

    So a batch holds the samples of few sets of weights, and one client's backlog does not hold up the others.
    """

    def __init__(self, device: Device, turns: Turns, batch_size: int, snapshots: Snapshots) -> None:
        self._device, self._turns, self._batch_size, self._snapshots = device, turns, batch_size, snapshots
        self._open: dict[str, set[Generation]] = {}
        self._bytes = collections.Counter[str]()
        self._queues: dict[str, collections.deque[Generation]] = {}  # The first client has the turn.
        self._left_of_turn = batch_size
        self._pieces: dict[int, _Piece] = {}
        self._keys = itertools.count()
        self._released: list[int] = []  # Keys that the Worker has yet to forget.
        self._step: asyncio.Task[None] | None = None

    def open(self, client: str, size: int, weights: Weights | None) -> Generation:
        """Take a place in the client's queue. It must be given back with `close`."""
        if not self._batch_size:
            raise Refusal("this model's family does not run from a key-value cache, so it cannot be sampled")
        if len(self._open.get(client, ())) >= MAX_OPEN or self._bytes[client] + size > MAX_OPEN_BYTES:
            raise Refusal(f"{MAX_OPEN} sampling requests or {MAX_OPEN_BYTES >> 20} MiB of them are open already", 429)
        self._open.setdefault(client, set()).add(generation := Generation(client, size, weights))
        self._bytes[client] += size
        return generation

    def start(self, generation: Generation, prompt: Prompt, n: int, **settings: Any) -> None:
        """`settings` are those of a `jengine.Request`, with a seed."""
        generation.request = {"ids": prompt.ids, "images": prompt.images, **settings}
        generation.tokens, generation.completions = [[] for _ in range(n)], [None] * n
        if generation.error is not None:
            return
        client = generation.client
        if len(self._open[client]) == 1 and n <= max(_SMALL_SHARE * self._batch_size, 1):
            self._queues = {client: collections.deque(), **self._queues}
        self._queues.setdefault(client, collections.deque()).append(generation)
        self._turns.advance()

    def close(self, generation: Generation) -> None:
        client = generation.client
        self._open[client].remove(generation)
        self._bytes[client] -= generation.size
        if not self._open[client]:
            del self._open[client], self._bytes[client]
        if not generation.done:
            self._drop(generation)

    def abandon(self, reason: Refusal, client: str | None = None) -> None:
        """Fail the open requests of one client, or of all."""
        for name in [x for x in self._open if client in (None, x)]:
            self._queues.pop(name, None)
            for generation in self._open[name]:
                self._fail(generation, reason)

    def weights_in_use(self) -> set[str]:
        """Weights from a checkpoint count only while they run, since they can be read again."""
        waiting = (x.weights for own in self._open.values() for x in own if x.weights and x.weights.folder is None)
        return {weights.name for weights in (*waiting, *(piece.weights for piece in self._pieces.values())) if weights}

    def wants_turn(self) -> bool:
        return bool(self._queues or self._pieces or self._released)

    def take_turn(self) -> asyncio.Future | None:
        if self._step is not None and not self._step.done():
            return None
        self._step = asyncio.create_task(self._run_step())
        return self._step

    async def _run_step(self) -> None:
        released, self._released = self._released, []
        try:
            updates, refused = await self._device.call("sample", added=list(self._admit()), cancelled=released)
        except Exception as error:
            updates, refused = [], dict.fromkeys(self._pieces, error)
        for key, refusal in refused.items():
            if key in self._pieces:
                self._fail(self._pieces[key].generation, refusal)
        for update in updates:
            if update.request in self._pieces:
                self._record(update)

    def _admit(self) -> Iterator[dict[str, Any]]:
        """More than runs at once, so that the next prompts are there when rows come free.

        A request is not cut to fit the room, since each piece reads the prompt again.
        """
        room = math.ceil(1.25 * self._batch_size) - sum(piece.running for piece in self._pieces.values())
        running = collections.defaultdict[str, set[str | None]](set)
        for piece in self._pieces.values():
            running[piece.generation.client].add(piece.weights and piece.weights.name)
        while room > 0 and (client := next((x for x in self._queues if len(running[x]) < _MOST_WEIGHTS), None)):
            piece = self._next_piece(client)
            room -= piece.running
            running[client].add(piece.weights and piece.weights.name)
            self._pieces[key := next(self._keys)] = piece
            request = piece.generation.request | {"n": piece.running, "weights": piece.weights and list(piece.weights)}
            yield {"key": key, "numbers": list(range(piece.first, piece.first + piece.running)), "request": request}

    def _next_piece(self, client: str) -> _Piece:
        """From the client's queue, which goes to the back when its turn is over."""
        waiting = self._queues[client]
        generation = waiting[0]
        first, count = generation.started, min(len(generation.completions) - generation.started, self._batch_size)
        generation.started += count
        if generation.started == len(generation.completions):
            waiting.popleft()
        self._left_of_turn -= count
        if not waiting:
            del self._queues[client]
        elif self._left_of_turn <= 0:
            self._queues[client], self._left_of_turn = self._queues.pop(client), self._batch_size
        return _Piece(generation, generation.weights and self._snapshots.to_run(generation.weights), first, count)

    def _record(self, update: Update) -> None:
        piece = self._pieces[update.request]
        generation, sample = piece.generation, piece.first + update.sample
        generation.tokens[sample] += update.tokens
        generation.changed.set()
        if (completion := update.completion) is None:
            return
        if np.isnan(completion.logprobs).any():
            self._fail(generation, Refusal("these weights give NaN, so their training has diverged"))
            return
        unused: dict[str, Any] = {"prompt_logprobs": None, "prompt_top": None} if sample else {}
        generation.completions[sample] = dataclasses.replace(completion, model_inputs={}, **unused)
        generation.ended += 1
        piece.running -= 1
        if not piece.running:
            self._release(update.request)

    def _fail(self, generation: Generation, error: BaseException) -> None:
        generation.error = error
        generation.changed.set()
        self._drop(generation)

    def _drop(self, generation: Generation) -> None:
        waiting = self._queues.get(generation.client)
        if waiting and generation in waiting:
            waiting.remove(generation)
            if not waiting:
                del self._queues[generation.client]
        for key in [key for key, piece in self._pieces.items() if piece.generation is generation]:
            self._release(key)

    def _release(self, key: int) -> None:
        del self._pieces[key]
        self._released.append(key)
