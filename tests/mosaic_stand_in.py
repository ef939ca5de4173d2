"""Mosaic GPU's documented behaviour on a CPU, with a Python thread for each warpgroup.

It checks a kernel's arithmetic, indices and barriers. Copies and products finish at once, so it sees no missing wait
for one of them. h100/test_interpreter.py does for copies, on a newer JAX.
"""

import concurrent.futures
import dataclasses
import itertools
import math
import threading
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jengine.kernels import hopper

_thread, _atomic = threading.local(), threading.Lock()


class Ref:
    def __init__(self, array):
        self.array, self.shape, self.ndim, self.dtype = array, array.shape, array.ndim, array.dtype

    @property
    def at(self):
        return type("At", (), {"__getitem__": lambda _, index: Ref(self.array[self._index(index)])})()

    def _index(self, index):
        def plain(part):
            if isinstance(part, pl.Slice):
                return np.s_[int(part.start) : int(part.start) + part.size]
            return part if part is ... or isinstance(part, slice) else int(part)

        parts = tuple(map(plain, index if isinstance(index, tuple) else (index,)))
        assert all(getattr(part, "start", part) in (None, ...) or getattr(part, "start", part) >= 0 for part in parts)
        return parts if ... in parts else (*parts, ...)

    def transpose(self, order):
        return Ref(self.array.transpose(order))

    def __getitem__(self, index):
        return jnp.asarray(self.array[self._index(index)].copy())

    def __setitem__(self, index, value):
        target = self.array[self._index(index)]
        assert (target.shape, target.dtype) == (value.shape, value.dtype)
        target[...] = value


class Barrier:
    def __init__(self, arrivals):
        self.arrivals, self.arrived, self.seen, self.changed = arrivals, 0, {}, threading.Condition()

    def arrive(self):
        with self.changed:
            self.arrived += 1
            self.changed.notify_all()

    def wait(self):
        phase = self.seen[_thread.key] = self.seen.get(_thread.key, 0) + 1
        with self.changed:
            assert self.changed.wait_for(lambda: self.arrived >= phase * self.arrivals, 30), "deadlock"
            assert self.arrived // self.arrivals == phase, "a phase was missed, and a card tracks only its parity"


@dataclasses.dataclass
class Scratch:
    shape: tuple = ()
    dtype: object = None
    transforms: object = None
    num_arrivals: int = 1
    num_barriers: int = 0
    collective_axes: tuple = ()

    def make(self, blocks=1):
        if self.dtype is not None:
            return Ref(np.full(self.shape, np.nan, self.dtype))
        barriers = [Barrier(self.num_arrivals * blocks) for _ in range(self.num_barriers or 1)]
        return types.SimpleNamespace(at=barriers, shape=(len(barriers),)) if self.num_barriers else barriers[0]


def kernel(body, *, out_type, grid, grid_names, scratch_types=None, cluster=(), cluster_names=(), **settings):
    def warpgroup(place, refs, scratch):
        _thread.key = place
        _thread.index = dict(zip((*grid_names, *cluster_names, settings.get("thread_name")), place, strict=True))
        with jax.disable_jit():
            body(*refs, **scratch)

    def call(*inputs):
        outputs = jax.tree.map(lambda x: Ref(np.full(x.shape, np.nan, x.dtype)), out_type)
        refs = *jax.tree.map(lambda x: Ref(np.asarray(x)), inputs), *jax.tree.leaves(outputs)
        specs, structure = jax.tree.flatten(scratch_types or {})
        for position in np.ndindex(grid):
            shared = [spec.make(math.prod(cluster)) if spec.collective_axes else None for spec in specs]
            blocks = {
                block: structure.unflatten([one or spec.make() for one, spec in zip(shared, specs, strict=True)])
                for block in np.ndindex(cluster)
            }
            threads = list(itertools.product(blocks, range(settings.get("num_threads", 1))))
            with concurrent.futures.ThreadPoolExecutor(len(threads)) as pool:
                running = [pool.submit(warpgroup, (*position, *at, n), refs, blocks[at]) for at, n in threads]
                for done in concurrent.futures.as_completed(running):
                    done.result()
        return jax.tree.map(lambda ref: ref[...], outputs)

    return call


def copy(source, target, barrier=None, *, predicate=None, reduction_op=None, collective_axes=None):
    if predicate is None or predicate:
        with _atomic:
            target[...] = target[...] + source[...] if reduction_op == "add" else source[...]
    if barrier is not None:
        barrier.arrive()


def wgmma(acc, a, b):
    acc.array += np.asarray(a[...], np.float32) @ np.asarray(b[...], np.float32)


def loop(start, stop):
    return lambda body: [body(jnp.int32(step)) for step in range(int(start), int(stop))]


def install(monkeypatch):
    """Run the Hopper kernels here, outside jit, as on a card with three pairs of multiprocessors."""
    real = hopper.load("common").plgpu
    gpu = mock.Mock(
        kernel=kernel,
        **dict.fromkeys(("SMEM", "ACC", "Barrier", "ClusterBarrier"), Scratch),
        RefUnion=lambda *members: members,
        barrier_arrive=lambda barrier, predicate=True: barrier.arrive() if predicate else None,
        barrier_wait=Barrier.wait,
        copy_gmem_to_smem=copy,
        copy_smem_to_gmem=copy,
        wgmma=wgmma,
        wgmma_accumulator_load=lambda acc, wait_n: acc[...],
        load=lambda ref, **_: ref[...],
        layout_cast=lambda x, _: x,
        broadcasted_iota=lambda dtype, shape, axis, layout: jax.lax.broadcasted_iota(dtype, shape, axis),
        planar_snake=real.planar_snake,
    )
    pallas = types.SimpleNamespace(
        ds=lambda start, size: pl.Slice(int(start), size),
        loop=loop,
        when=lambda condition: lambda body: body() if condition else None,
        run_scoped=lambda body, *specs: body(*(Ref(np.zeros(spec.shape, spec.dtype)) for spec in specs)),
    )
    attention = "attention_plan", "attention_forward", "attention_backward", "wide_attention"
    for name in ("common", *attention, "product", "mlp", "grouped", "rows", "norm"):
        monkeypatch.setattr(hopper.load(name), "plgpu", gpu)
        monkeypatch.setattr(hopper.load(name), "pl", pallas)
    monkeypatch.setattr(hopper.load("common"), "multiprocessors", lambda: 6)
    monkeypatch.setattr(hopper, "serves", lambda dtype, device=None: dtype == jnp.bfloat16)
    monkeypatch.setattr(jax.lax, "axis_index", lambda name: jnp.int32(_thread.index[name]))
    monkeypatch.setattr(jax, "new_ref", lambda x: Ref(np.array(x)))
    monkeypatch.setattr(jax, "freeze", lambda ref: ref[...])
    return gpu
