"""An engine's compiled sampling steps, with the layout of their weights and the shapes of their cache."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jengine.batching.media import Media
from jengine.engine import first_use
from jengine.engine.runtime import Program, Runtime
from jengine.engine.state import check_same_base
from jengine.model import Tensors
from jengine.model.activations import Features
from jengine.model.context import Patches
from jengine.parallel import serving
from jengine.parallel.context import ContextSplit
from jengine.parallel.group import place
from jengine.parallel.mesh import BATCH_AXES, batch_shards
from jengine.sampling import steps
from jengine.sampling.cache import Cache, Rows
from jengine.sampling.cached_model import CachedModel
from jengine.sampling.inputs import decode_inputs, idle_rows, patch_inputs
from jengine.sampling.sizes import Budget, Sizes
from jengine.step import platform

MEMORY_SHARE = 0.8  # Of the free memory, for a copy of the weights and the cache. The rest is for activations.
_WEIGHTS_SHARE = 0.625  # Of that share, the most for the copy.


class Programs:
    def __init__(self, runtime: Runtime, memory_share: float = MEMORY_SHARE, like: "Programs | None" = None) -> None:
        """`like` are those of another engine with the same base, whose cache these then work on."""
        self._runtime, self._model, self._trained = runtime, runtime.model, runtime.layout
        architecture = runtime.model.architecture
        self._group, self._share = runtime.group, memory_share
        self._free = self._free_now()
        if like is None:
            self.layout = serving.serving_layout(
                architecture, runtime.layout, _WEIGHTS_SHARE * memory_share * self._free
            )
        else:
            self.layout = serving.layout_like(architecture, like.layout)
        self._copied = serving.copied_bytes(runtime.layout, self.layout)
        self.shards = batch_shards(self.layout.mesh)
        self._position_axes = 0 if architecture.vision.media is None else architecture.vision.media.position_axes
        self._patch_mixer = ContextSplit(runtime.attention, 1, "all_to_all")
        self._by_device = P(self.layout.mesh.axis_names)  # A device's cache is its own affair.

        verdicts = first_use.judge(runtime, self._trace_one_page)
        kernels = dataclasses.replace(runtime.kernels, verdicts=verdicts)
        program = functools.partial(Program, dataclasses.replace(runtime, kernels=kernels))
        with kernels.in_force():
            self._one_page = self._trace_one_page()
        # Every process gets all the results, as each runs all the schedulers.
        to = self._sharding(self._by_device), self._sharding(P())
        on_cache = {"donate_argnums": 1, "out_shardings": to}
        self.prefill = program(self._on_rows(steps.prefill), static_argnames="top", **on_cache)
        self.decode = program(self._on_rows(steps.decode), static_argnames=("top", "count"), **on_cache)
        self.has_decoded: set[tuple[Sizes, int, bool]] = set()  # With this many rows, and with `top` or not.
        self.empty_cache = program(self._empty_cache, static_argnums=0, out_shardings=to[0])
        self._encode = program(self._on_mesh(self._encoded, (P(),), P()))

    def of(self, runtime: Runtime) -> "Programs":
        """Those that run this engine's snapshots on the same cache."""
        return self if runtime is self._runtime else runtime.once(self._alike)

    def _alike(self, runtime: Runtime) -> "Programs":
        check_same_base("weights", self._runtime, runtime)
        return Programs(runtime, self._share, self)

    def budget(self, batch_size: int | None, cache_tokens: int | None) -> Budget:
        """For a new Sampler. Small changes in the free memory are ignored, since other sizes would compile anew."""
        if math.isfinite(self._free) and not 0.9 * self._free <= (free := self._free_now()) <= 1.5 * self._free:
            self._free = free
        on_gpu, room = self.layout.mesh.devices.flat[0].platform == "gpu", self._share * self._free - self._copied
        page_bytes, slot_bytes = map(self._bytes_on_device, self._one_page)
        return Budget(on_gpu, self.shards, room, page_bytes, slot_bytes, batch_size, cache_tokens)

    @contextlib.contextmanager
    def compiling_decode(self, sizes: Sizes, height: int) -> Iterator[None]:
        """On one CPU device, compile it beside the block's work. A GPU's compiler times kernels, and needs quiet."""
        mesh = self.layout.mesh
        with ThreadPoolExecutor(1, "jengine-compile") as thread:
            if mesh.size == 1 and mesh.devices.flat[0].platform == "cpu" and not self.has_decoded:
                thread.submit(self.compile_decode, sizes, height)  # If it fails, so does the call, with the error.
            yield

    def compile_decode(self, sizes: Sizes, height: int) -> jax.stages.Compiled:
        inputs = decode_inputs([[]], self.idle_rows(height, 1, sizes.width))
        return self.decode.compile(*self.abstract_arguments(sizes, inputs), top=False, count=sizes.burst)

    def abstract_arguments(self, sizes: Sizes, inputs: Any) -> tuple[Any, ...]:
        """Of `prefill` or `decode`."""

        def on(spec: P, tree: Any) -> Any:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding(spec)), tree)

        cache = jax.eval_shape(functools.partial(self._empty_cache, sizes))
        return serving.abstract_weights(self.layout), on(self._by_device, cache), on(P(BATCH_AXES), inputs)

    def lay_out(self, compute: Tensors) -> Tensors:
        return serving.lay_out(self._trained, self.layout, compute)

    def without_adapter(self, weights: Tensors) -> Tensors:
        """An adapter of zeros, so that the base runs the same programs."""
        keys = (copy.key for name in self._model.architecture.adapter_tensors for copy in self.layout.copies[name])
        return weights | {key: jnp.zeros_like(weights[key]) for key in sorted(keys)}

    def idle_rows(self, height: int, new: int, width: int) -> Rows:
        return idle_rows(self.shards * height, new, width, self._position_axes)

    def placed(self, inputs: Any) -> Any:
        return place(inputs, self._sharding(P(BATCH_AXES)))

    def encode(self, weights: Tensors, media: Media) -> Features:
        """On the host: a row for each of the images' tokens, and then padding. Every device does the same work."""
        format_ = self._model.architecture.vision.media
        assert format_ is not None
        inputs = place(patch_inputs(format_.in_type(self._model.dtype), media), self._sharding(P()))
        return jax.device_get(self._encode(weights, inputs))

    def _free_now(self) -> float:
        """The same on every process, since it decides the programs' shapes."""
        return self._group.gather(lambda: platform.free_memory(self._trained.mesh), min)

    def _encoded(self, model: CachedModel, inputs: Any) -> Features:
        return steps.encode(model, Patches(inputs[0], inputs[1], self._patch_mixer))

    def _sharding(self, spec: P) -> NamedSharding:
        return NamedSharding(self.layout.mesh, spec)

    def _on_mesh(self, function: Callable[..., Any], in_specs: tuple[P, ...], out_specs: Any) -> Callable[..., Any]:
        """`function(model, ...)` on each device, as a function of the weights and the other arguments."""

        def on_device(weights: Tensors, *arguments: Any) -> Any:
            return function(CachedModel(self._model.architecture, self.layout, weights), *arguments)

        specs = self.layout.partitions(), *in_specs
        return jax.shard_map(on_device, mesh=self.layout.mesh, in_specs=specs, out_specs=out_specs, check_vma=False)

    def _on_rows(self, step: Callable[..., Any]) -> Callable[..., Any]:
        specs = self._by_device, P(BATCH_AXES)

        def run(weights: Tensors, cache: Cache, inputs: Any, **settings: Any) -> Any:
            return self._on_mesh(functools.partial(step, **settings), specs, specs)(weights, cache, inputs)

        run.__name__ = step.__name__  # For profiles.
        return run

    def _trace_one_page(self) -> Cache:
        """The shapes of a cache with one page and one slot on each device."""
        first_cache = self._on_mesh(lambda model, rows: model.advance(None, rows)[1], (P(BATCH_AXES),), self._by_device)
        return jax.eval_shape(first_cache, serving.abstract_weights(self.layout), self.idle_rows(1, 1, 1))

    def _bytes_on_device(self, tree: Any) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) // self.layout.mesh.size

    def _empty_cache(self, sizes: Sizes) -> Cache:
        def zeros(count: int, tree: Any) -> Any:
            return jax.tree.map(lambda x: jnp.zeros((count * x.shape[0], *x.shape[1:]), x.dtype), tree)

        return Cache(zeros(sizes.pages, self._one_page.pages), zeros(sizes.slots, self._one_page.states))
