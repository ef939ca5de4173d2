"""All that the server does on the devices. Every process runs the same methods in the same order.

The methods' arguments travel between the processes, so they are only numbers, text, bytes, arrays, lists and dicts.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jengine.data.chat import Renderer
from jengine.engine.engine import Engine
from jengine.engine.results import ForwardResult
from jengine.engine.state import Snapshot, TrainState
from jengine.errors import ConfigError, JengineError, LifecycleError
from jengine.io.checkpoint import load_checkpoint, load_snapshot, save_checkpoint
from jengine.io.companions import companions_of, model_tokenizer
from jengine.io.tokenizer import has_tokenizer
from jengine.parallel.group import Group
from jengine.recipes.config.data import RowConfig
from jengine.recipes.renderer import model_renderer
from jengine.sampling.completion import Update
from jengine.sampling.request import Request
from jengine.sampling.sampler import Sampler
from jengine.server import wire
from jengine.server.config import ServerConfig
from jengine.server.kinds import CLIENTS_SHARE, Engines, Kind, size_of, trained_weights
from jengine.server.passes import check_pass, with_sequence_ratio
from jengine.server.prompts import model_inputs
from jengine.server.snapshots import kept_count

_CPU_CACHE_TOKENS = 2**14  # A CPU tells no limit, and one long request must not fill the host's memory.
_FLOAT32_BYTES = 16  # Of a trained weight: its master, two moments and its gradient.


class Later(NamedTuple):
    """A result that another thread waits for, so that the next command can be prepared meanwhile."""

    read: Callable[[], Any]


class Stepped(NamedTuple):
    updates: list[Update]  # Each `request` is the caller's key.
    refused: dict[int, Exception]


@dataclasses.dataclass
class _Client:
    kind: Kind
    engine: Engine
    state: TrainState


class Worker:
    def __init__(self, config: ServerConfig, mesh: Mesh) -> None:
        self.config, self.group, self._mesh = config, Group.of(mesh), mesh
        self._engines = Engines(config, mesh)
        self.model = model = self._engines.model
        self.renderer: Renderer | None = None
        if has_tokenizer(model.folder) or companions_of(model).edited:
            tokenizer = model_tokenizer(model, config.data.chat_template)
            self.renderer = model_renderer(model, RowConfig(**config.data.model_dump()), tokenizer)
        self._room = CLIENTS_SHARE * self._engines.free
        self.cache_tokens = config.serve.cache_tokens or (_CPU_CACHE_TOKENS if math.isinf(self._room) else None)
        self._clients: dict[str, _Client] = {}
        self._snapshots: dict[str, tuple[Kind, Snapshot]] = {}
        self._numbers: dict[int, int] = {}  # The Sampler's number for each key.
        self._sampler = self._new_sampler() if model.architecture.traits.attends_only else None
        self.batch_size = 0 if self._sampler is None else self._sampler.batch_size

    def create(self, model_id: str, kind: list[Any], seed: int, folder: str | None, with_optimizer: bool) -> None:
        engine = self._engine(own := Kind(*kind))
        held = sum(map(self._client_bytes, (engine, *(client.engine for client in self._clients.values()))))
        if self._clients and held * self._mesh.shape["replica"] > self._room * self._mesh.size:
            raise ConfigError("the devices have no room for another client of this rank; lower it, or close a client")
        # Rank 0 has its own copy of the base. If that is random, the default seed draws it again.
        base, seed = (self._engines.base, seed) if own.rank else (None, 0)
        if folder is None:
            state = engine.init(seed, base=base)
        else:
            state = load_checkpoint(folder, engine, weights_only=not with_optimizer, base=base)
        self._clients[model_id] = _Client(own, engine, state)

    def retain(self, models: list[str], snapshots: list[str]) -> None:
        """Free all others."""
        self._clients = {name: self._clients[name] for name in models if name in self._clients}
        self._snapshots = {name: self._snapshots[name] for name in snapshots if name in self._snapshots}

    def forward_backward(self, model_id: str, body: bytes) -> Later:
        checked = check_pass(body, self.renderer, self.config.serve.max_length)
        # The engine sends the first process's Datums where they are needed, and brings their outputs back.
        datums = checked.datums if self.group.first else []
        with self._client(model_id) as client:
            engine = client.engine
            if checked.needs_sequence_ratios:
                scored = engine.forward(client.state, datums, checked.loss_fn).outputs
                datums = [with_sequence_ratio(x, found["logprobs"]) for x, found in zip(datums, scored, strict=True)]
            result: ForwardResult
            if checked.backward:
                client.state, result = engine.forward_backward(client.state, datums, checked.loss_fn, denominator=1)
            else:
                result = engine.forward(client.state, datums, checked.loss_fn)
        return Later(lambda: wire.pass_result(checked.logprobs(result.outputs), float(result.loss_sum)))

    def optim_step(self, model_id: str, adam: dict[str, float], max_grad_norm: float | None) -> Later:
        with self._client(model_id) as client:
            if not client.state.status.calls:
                return Later(lambda: {"skipped": 1.0})
            client.state, result = client.engine.optim_step(client.state, max_grad_norm=max_grad_norm, **adam)

        def metrics() -> dict[str, float]:
            found = {"grad_norm": float(result.grad_norm), "skipped": float(result.skipped)}
            return {name: value for name, value in found.items() if math.isfinite(value)}  # JSON has no NaN.

        return Later(metrics)

    def save(self, model_id: str, folder: str, weights_only: bool) -> Later:
        with self._client(model_id) as client:
            saving = save_checkpoint(folder, client.engine, client.state, wait=False, weights_only=weights_only)
        return Later(saving.result)

    def snapshot(self, model_id: str, name: str) -> int:
        """Gives its size in bytes."""
        with self._client(model_id) as client:
            self._snapshots[name] = client.kind, client.engine.snapshot(client.state)
        return size_of(self._snapshots[name][1])

    def sample(self, added: list[dict[str, Any]], cancelled: list[int]) -> Stepped:
        """One step of the Sampler. If it raises, all running samples are lost."""
        assert self._sampler is not None
        refused = {}
        try:
            for key in cancelled:
                if key in self._numbers:
                    self._sampler.cancel(self._numbers.pop(key))
            for piece in added:
                try:
                    request = self._request(**piece["request"])
                    self._numbers[piece["key"]] = self._sampler.add(request, sample_numbers=piece["numbers"])
                except Exception as error:
                    if not (self.group.alone or isinstance(error, JengineError)):
                        raise
                    refused[piece["key"]] = error.with_traceback(None)
            keys = {number: key for key, number in self._numbers.items()}
            return Stepped([x._replace(request=keys[x.request]) for x in self._sampler.step()], refused)
        except Exception:
            self._sampler.close()
            self._numbers, self._sampler = {}, self._new_sampler()
            raise

    def _request(self, ids: np.ndarray, images: list[bytes], weights: list[Any] | None, **settings: Any) -> Request:
        """`weights` are a snapshot's name, and the Kind and the folder from which to read it if it is not held."""
        snapshot = None
        if weights is not None:
            name, kind, folder = weights
            if name not in self._snapshots:
                if folder is None:
                    raise LifecycleError("this sampler's weights could not be saved")
                self._snapshots[name] = Kind(*kind), load_snapshot(folder, self._engine(Kind(*kind)))
            _, snapshot = self._snapshots[name]
        return Request(model_inputs(ids, images, self.renderer), weights=snapshot, **settings)

    def _client_bytes(self, engine: Engine) -> int:
        """Over one replica's devices, with all the snapshots that it may keep."""
        weights = trained_weights(engine)
        copy = weights * self.model.dtype.itemsize
        return weights * _FLOAT32_BYTES + copy * (1 + kept_count(copy, self.config.serve.snapshots))

    def _new_sampler(self) -> Sampler:
        serve = self.config.serve
        return Sampler(
            self._engines.base_engine,
            self._engines.base_state,
            batch_size=serve.batch_size,
            cache_tokens=self.cache_tokens,
            tokenizer=self.renderer and self.renderer.tokenizer,
            memory_share=serve.sampling_memory,
        )

    def _engine(self, kind: Kind) -> Engine:
        in_use = {x.kind for x in self._clients.values()} | {kind for kind, _ in self._snapshots.values()}
        return self._engines.of(kind, in_use)

    @contextlib.contextmanager
    def _client(self, model_id: str) -> Iterator[_Client]:
        if model_id not in self._clients:
            raise LifecycleError("an earlier error took this model's weights; resume from its last save_state")
        client = self._clients[model_id]
        try:
            yield client
        except Exception:
            if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(client.state)):
                del self._clients[model_id]
            raise
