"""`jengine.Sampler`: serve requests from a state's weights, a step at a time."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax

from jengine.engine.engine import Engine
from jengine.engine.lifecycle import tracing
from jengine.engine.state import TrainState
from jengine.errors import ConfigError, DatumError, LifecycleError, require_positive, unboxed
from jengine.io.companions import model_tokenizer
from jengine.io.generation import stop_tokens_of
from jengine.kernels.paged import PAGE
from jengine.model import Tensors
from jengine.sampling.cache import Cache
from jengine.sampling.completion import Completion, Draft, Update, piece_for
from jengine.sampling.inputs import decode_inputs, numbered, prefill_inputs
from jengine.sampling.programs import MEMORY_SHARE, Programs
from jengine.sampling.request import Checked, Request, Source, check_request
from jengine.sampling.scheduler import Row, Scheduler
from jengine.sampling.sizes import bucket
from jengine.sampling.steps import Results

_PREFILL_CALLS = 8  # The most between two bursts, so that a long prompt does not hold up the samples that run.
_OWN = Source()


class Sampler:
    """Samples join and leave a running batch, and keep their keys and values in pages.

    It reads the weights of one state, so make a new one after each `optim_step`. Use it in a `with` block, at whose
    end its memory is free. On several processes, all make the same calls with the same requests, and get every result.

    Args:
        engine: The engine that made `state`.
        state: The weights to sample from.
        batch_size: The most samples at once. By default, 256 for each copy of the weights on GPUs, and 64 on CPUs.
        cache_tokens: The room in the cache. By default, what those samples need, as far as the free memory allows.
        tokenizer: For stop strings, and for the token that ends a turn. By default, the model's own finds stop strings.
        memory_share: The most that it takes of a device's free memory, for the cache and any copy of the weights.
    """

    def __init__(
        self,
        engine: Engine,
        state: TrainState,
        *,
        batch_size: int | None = None,
        cache_tokens: int | None = None,
        tokenizer: Any = None,
        memory_share: float = MEMORY_SHARE,
    ) -> None:
        check_engine(engine, state)
        self._step = int(state.step)  # This waits for the last update, whose buffers would hide free memory.
        batch_size, cache_tokens = unboxed(batch_size), unboxed(cache_tokens)
        for setting, limit in (("batch_size", batch_size), ("cache_tokens", cache_tokens)):
            if limit is not None:
                require_positive(setting, limit, integer=True)
        require_positive("memory_share", memory_share)
        if memory_share > 1:
            raise ConfigError(f"memory_share: expected at most 1, got {memory_share!r}")
        self._model, self._group, self._tokenizer = engine.model, engine.runtime.group, tokenizer
        self._programs = engine.runtime.once(Programs, float(memory_share))
        self._budget = self._programs.budget(batch_size, cache_tokens)
        self._sizes = self._budget.sizes(longest=1)
        two_way = any(spec.two_way_images for spec in engine.model.architecture.sizes.attention)
        self._schedulers = [Scheduler(self._sizes, two_way_images=two_way) for _ in range(self._programs.shards)]
        self._stop_tokens = stop_tokens_of(engine.model, tokenizer)
        self._requests = self._checksum = 0
        self._compared = True
        self._cache: Cache | None = None
        self._weights = {_OWN: self._programs.lay_out(state.compute)}

    def __enter__(self) -> "Sampler":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the cache and any copy of the weights. Samples that have not ended are dropped."""
        self._cache, self._weights, self._schedulers = None, {}, []

    @property
    def busy(self) -> bool:
        """Whether any sample has not ended."""
        return any(scheduler.load for scheduler in self._schedulers)

    @property
    def batch_size(self) -> int:
        """The most samples that run at once."""
        return self._sizes.rows * self._programs.shards

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """The `n` completions of each request, in order. If a request is refused, none is run."""
        checked = self._group.together(lambda: self._check_all(requests))
        groups: dict[int, list[Any]] = {self._queue(x): [None] * len(x.max_tokens) for x in checked}
        self._compare_requests()
        while self.busy:
            for update in self.step():
                groups[update.request][update.sample] = update.completion
        return list(groups.values())

    def add(self, request: Request, *, sample_numbers: Sequence[int] | None = None) -> int:
        """Queue a request, and return the number that its updates will have.

        Args:
            request: It joins the batch as soon as there is room.
            sample_numbers: A sample's draws follow from the seed and its number. By default these are 0 to n - 1.
        """
        checked = self._check(request, self._requests)
        if sample_numbers is not None:
            numbers = [x for x in map(unboxed, sample_numbers) if isinstance(x, int) and 0 <= x < 2**32]
            if not len(numbers) == len(sample_numbers) == len(checked.max_tokens):
                raise ConfigError(
                    f"sample_numbers: expected a natural number for each sample, got {sample_numbers!r:.80}"
                )
        return self._queue(checked, sample_numbers)

    def cancel(self, request: int) -> None:
        """Drop the samples of the request with this number. Any that have ended are left as they are."""
        for scheduler in self._schedulers:
            scheduler.cancel(request)
        self._release_snapshots()

    def step(self) -> list[Update]:
        """Read some of the waiting prompts, and add a few tokens to every running sample.

        Returns:
            For each sample that grew: `request`, `sample`, its new `tokens`, and its `completion` if it has ended.
        """
        self._check_usable()
        try:
            if not self._compared:
                self._compare_requests()
            programs = self._programs_of(next(iter(self._schedulers[0].sources), _OWN))
            with programs.compiling_decode(self._sizes, self._sizes.height_for(self._schedulers[0].load)):
                for _ in range(_PREFILL_CALLS):
                    if not self._fill():
                        break
                    self._prefill()
            self._fill()
            for scheduler in self._schedulers:
                scheduler.reserve()
            sources = dict.fromkeys(row.draft.request.source for x in self._schedulers for row in x.rows)
            updates = [update for source in sources for update in self._decode(source)]
            self._release_snapshots()
            return updates
        except BaseException:
            self.close()  # The cache may have been donated to the call that failed.
            raise

    def _check_usable(self) -> None:
        if not self._weights:
            raise LifecycleError("this Sampler is closed; make a new one")
        if any(x.is_deleted() for x in self._weights[_OWN].values()):
            raise LifecycleError("this Sampler's state was donated to optim_step; make a new one from the new state")

    def _check_all(self, requests: Sequence[Request]) -> list[Checked]:
        if not isinstance(requests, Sequence) or isinstance(requests, str):
            raise ConfigError(f"generate: expected a list of jengine.Request, got {requests!r:.80}")
        if self.busy:
            raise LifecycleError("generate: earlier requests have not ended; call step until the sampler is not busy")
        checked = []
        for index, request in enumerate(requests):
            try:
                checked.append(self._check(request, self._requests + index))
            except (ConfigError, DatumError) as error:
                raise type(error)(f"requests[{index}]: {error}") from None
        return checked

    def _check(self, request: Request, number: int) -> Checked:
        self._check_usable()
        checked = check_request(request, self._model, (self._step, number), self._stop_tokens)
        if checked.stop_strings and self._tokenizer is None:
            self._tokenizer = model_tokenizer(self._model)
        self._budget.sizes(checked.longest)  # It refuses what cannot fit.
        self._programs_of(checked.source)  # It refuses a snapshot of another base.
        return checked

    def _queue(self, request: Checked, numbers: Sequence[int] | None = None) -> int:
        sizes = self._budget.sizes(request.longest)
        if sizes.width > self._sizes.width or sizes.pages > self._sizes.pages:
            self._sizes, self._cache = sizes, None
            for scheduler in self._schedulers:
                scheduler.resize(sizes)
        numbers = range(len(request.max_tokens)) if numbers is None else numbers
        drafts = [Draft(request, self._requests, index, int(number)) for index, number in enumerate(numbers)]
        # Samples share pages only within a shard, so a group is split only where it would not run at once.
        for start in range(0, len(drafts), self._sizes.rows):
            min(self._schedulers, key=lambda scheduler: scheduler.load).add(drafts[start : start + self._sizes.rows])
        if not self._group.alone:
            self._checksum = zlib.crc32(ascii([x.number for x in drafts]).encode(), request.checksum(self._checksum))
            self._compared = False
        self._requests += 1
        return self._requests - 1

    def _compare_requests(self) -> None:
        """Processes with different requests would run different programs, and hang."""
        self._compared = True
        if self._group.gather(lambda: [self._checksum, *self._sizes], lambda x: x.count(x[0]) < len(x)):
            self.close()
            raise ConfigError("Sampler: the processes were given different requests or sizes; all need the same")

    def _fill(self) -> bool:
        """Whether any prompt waits to be read."""
        for scheduler in self._schedulers:
            scheduler.fill()
        return any(scheduler.unread for scheduler in self._schedulers)

    def _prefill(self) -> None:
        source = next(prompt for scheduler in self._schedulers for prompt in scheduler.unread).request.source
        programs = self._programs_of(source)
        by_shard = [scheduler.pages_to_read(source) for scheduler in self._schedulers]
        height = bucket(max(map(len, by_shard)), self._sizes.prefill_pages)
        pages = list(numbered(by_shard, height))
        for _, (prompt, _) in pages:
            if prompt.request.media is not None and prompt.images is None:
                prompt.images = programs.encode(self._weights_of(source), prompt.request.media)
        inputs = prefill_inputs(by_shard, programs.idle_rows(height, PAGE, self._sizes.width))
        top = inputs.targets is not None and any(prompt.request.top_logprobs for _, (prompt, _) in pages)
        results = self._run(programs.prefill, source, inputs, top=top)
        for at, (prompt, number) in pages:
            if prompt.is_new:
                prompt.results.append(piece_for(prompt.request, results, at, 0 if number else prompt.first))
            prompt.read += 1
            if prompt.read == prompt.size:
                prompt.images = None

    def _decode(self, source: Source) -> list[Update]:
        by_shard = [[row for row in x.rows if row.draft.request.source == source] for x in self._schedulers]
        sizes, programs = self._sizes, self._programs_of(source)
        top = any(row.draft.request.top_logprobs for rows in by_shard for row in rows)

        def run(by_shard: Sequence[Sequence[Row]], height: int) -> Results:
            programs.has_decoded.add((sizes, height, top))
            inputs = decode_inputs(by_shard, programs.idle_rows(height, 1, sizes.width))
            return self._run(programs.decode, source, inputs, top=top, count=sizes.burst)

        height = sizes.height_for(max(map(len, by_shard)))
        results, updates = run(by_shard, height), []
        if (sizes, sizes.few_rows, top) not in programs.has_decoded:
            run([[]], sizes.few_rows)  # Compile it now. A run's first short tail may come after many steps.
        for at, row in numbered(by_shard, height):
            row.source = row.slot
            updates.append(row.draft.extend(piece_for(row.draft.request, results, at), self._detokenize))
            if updates[-1].completion is not None:
                self._schedulers[at // height].finish(row)
        return updates

    def _run(self, program: Any, source: Source, inputs: Any, **settings: Any) -> Results:
        if self._cache is None:
            self._cache = self._programs.empty_cache(self._sizes)
        self._cache, results = program(self._weights_of(source), self._cache, self._programs.placed(inputs), **settings)
        # A CPU mesh may deadlock behind a queue of calls, and a prefill may have no result to wait for.
        jax.block_until_ready(self._cache)
        return jax.device_get(results)

    def _programs_of(self, source: Source) -> Programs:
        return self._programs if source.snapshot is None else self._programs.of(source.snapshot.runtime)

    def _weights_of(self, source: Source) -> Tensors:
        if source not in self._weights:
            own, programs = self._weights[_OWN], self._programs_of(source)
            if source.snapshot is None:
                self._weights[source] = programs.without_adapter(own)
            else:
                laid_out = own | programs.lay_out(source.snapshot.compute)
                self._weights[source] = {key: laid_out[key] for key in programs.layout.placements}
        return self._weights[source]

    def _release_snapshots(self) -> None:
        in_use = {source for scheduler in self._schedulers for source in scheduler.sources}
        self._weights = {x: held for x, held in self._weights.items() if x.snapshot is None or x in in_use}

    def _detokenize(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def check_engine(engine: Engine, state: TrainState) -> None:
    if not isinstance(engine, Engine):
        raise ConfigError(f"sample: expected an Engine and a state, got {type(engine).__name__} first")
    engine.codec.check(state)
    if tracing():
        raise LifecycleError("sample cannot run under jit")
    if not engine.model.architecture.traits.attends_only:
        raise ConfigError(f"sample: the {engine.model.config['model_type']} family does not run from a key-value cache")
