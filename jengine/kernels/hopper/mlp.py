"""The two products of a gated MLP that touch the gate, with the gate worked out while they are in registers.

A multiprocessor makes 128 x 256 results at a time. Two of them form a cluster, and share each load of the weights.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jengine.kernels.hopper import common, product
from jengine.kernels.hopper.common import ROWS, Ref, div, plgpu
from jengine.kernels.hopper.product import DEPTH, TILE, Buffers, Job

_COLUMNS, _CLUSTER = 256, 2
# Clusters go down this many rows of tiles before they move across, so that those rows stay in the cache.
_BAND = 8
# GELU with tanh is x · sigmoid(a·x + b·x³).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def takes(tokens: int, width: int, inner: int) -> bool:
    return tokens % (_CLUSTER * TILE) == 0 and width % DEPTH == 0 and inner % _COLUMNS == 0


def forward(terms: Sequence[Sequence[jax.Array]], activation: str) -> list[jax.Array]:
    """gate, up and activation(gate) * up. Each term has an input and two [inner, width] weights, and they add up."""
    steps, half = _count_steps(terms), _COLUMNS // 2

    def load(inputs: Sequence[Any], buffers: Buffers, job: Job) -> None:
        def load_step(term: Sequence[Ref], depth: Any, slot: jax.Array, arrived: Ref) -> None:
            plgpu.copy_gmem_to_smem(term[0].at[pl.ds(job.row, TILE), depth], buffers.left.at[slot], arrived)
            for index, weight in enumerate(term[1:]):
                source = weight.at[pl.ds(job.column, half), depth]
                target = buffers.right[0].at[slot, pl.ds(index * half, half)]
                plgpu.copy_gmem_to_smem(source, target, arrived, collective_axes="cluster")

        _load_terms(inputs[0], buffers, job, load_step)

    def work(outputs: Sequence[Ref], buffers: Buffers, worker: jax.Array, job: Job) -> None:
        result = product.multiply(buffers, worker, job, steps, turn_right=True)
        for part, start in enumerate(range(0, half, DEPTH)):
            gate, up = (result[:, at + start : at + start + DEPTH] for at in (0, half))
            _store(outputs, buffers, worker, job, part, (gate, up, *gated(activation, gate, up)))

    x, gate_weight, _ = terms[0]
    return _launch("mlp_forward", load, work, (len(x), len(gate_weight)), half, steps, copies=3)(terms)


def backward(terms: Sequence[Sequence[jax.Array]], gate: jax.Array, up: jax.Array, activation: str) -> list[jax.Array]:
    """The gradients of gate and up, and activation(gate) * up again.

    Each term has a result's gradient and a [width, inner] weight, and they add up.
    """
    steps, parts = _count_steps(terms), _COLUMNS // DEPTH

    def load(inputs: Sequence[Any], buffers: Buffers, job: Job) -> None:
        terms, gate, up = inputs
        rows = pl.ds(job.row, TILE)

        def load_step(term: Sequence[Ref], depth: Any, slot: jax.Array, arrived: Ref) -> None:
            dy, weight = term
            plgpu.copy_gmem_to_smem(dy.at[rows, depth], buffers.left.at[slot], arrived)
            source = weight.at[depth, pl.ds(job.column, _COLUMNS)]
            plgpu.copy_gmem_to_smem(source, buffers.right[1].at[slot], arrived, collective_axes="cluster")

        _load_terms(terms, buffers, job, load_step)

        @pl.loop(0, parts)
        def _(part: jax.Array) -> None:  # The saved gate and up follow the product's tiles through the ring.
            slot, arrived = buffers.ring.claim(job.step + steps + part)
            columns = pl.ds(job.column + part * DEPTH, DEPTH)
            for source, target in ((gate, buffers.left), (up, buffers.right[0])):
                plgpu.copy_gmem_to_smem(source.at[rows, columns], target.at[slot, :TILE], arrived)

    def work(outputs: Sequence[Ref], buffers: Buffers, worker: jax.Array, job: Job) -> None:
        result = product.multiply(buffers, worker, job, steps)
        for part in range(parts):
            slot = buffers.ring.wait(job.step + steps + part)
            tiles = (x.at[slot, pl.ds(worker * ROWS, ROWS)] for x in (buffers.left, buffers.right[0]))
            gate, up = (plgpu.load(tile, layout=plgpu.Layout.WGMMA).astype(jnp.float32) for tile in tiles)
            plgpu.commit_smem()  # One thread releases the slot, so all must have read it.
            buffers.ring.release(job.step + steps + part)
            results = gradients(activation, result[:, part * DEPTH : (part + 1) * DEPTH], gate, up)
            _store(outputs, buffers, worker, job, part, results)

    return _launch("mlp_backward", load, work, gate.shape, _COLUMNS, steps + parts, copies=2)(terms, gate, up)


def _count_steps(terms: Sequence[Sequence[Any]]) -> int:
    return sum(left.shape[1] // DEPTH for left, *_ in terms)


def _load_terms(terms: Sequence[Sequence[Ref]], buffers: Buffers, job: Job, load_step: Callable[..., None]) -> None:
    """One term after the other, so that the workers see one long sum."""

    def run(term: Sequence[Ref], first: int, step: jax.Array) -> None:
        load_step(term, pl.ds(step * DEPTH, DEPTH), *buffers.ring.claim(job.step + first + step))

    for number, term in enumerate(terms):
        pl.loop(0, _count_steps([term]))(functools.partial(run, term, _count_steps(terms[:number])))


def gated(activation: str, gate: jax.Array, up: jax.Array) -> tuple[jax.Array]:
    """On a kernel's float32 tiles, as `gradients` is."""
    return (gate * _share(activation, gate) * up,)


def gradients(activation: str, d_hidden: jax.Array, gate: jax.Array, up: jax.Array) -> tuple[jax.Array, ...]:
    """Of gate and up, and then the hidden values themselves."""
    share = _share(activation, gate)
    activated = gate * share
    slope = activated if activation == "silu" else activated * (_GELU_LINEAR + 3 * _GELU_CUBIC * gate * gate)
    return d_hidden * up * (share + slope * (1 - share)), d_hidden * activated, activated * up


def _share(activation: str, gate: jax.Array) -> jax.Array:
    """Either activation is its input times a sigmoid. This is the sigmoid."""
    x = gate if activation == "silu" else gate * (_GELU_LINEAR + _GELU_CUBIC * gate * gate)
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)  # One special-function instruction instead of two.


def _store(
    outputs: Sequence[Ref], buffers: Buffers, worker: jax.Array, job: Job, part: int, values: Sequence[jax.Array]
) -> None:
    """Write 64 columns of each output."""
    place = pl.ds(job.row + worker * ROWS, ROWS), pl.ds(job.column + part * DEPTH, DEPTH)
    for number, (output, value) in enumerate(zip(outputs, values, strict=True), part * len(outputs)):
        product.store(buffers, worker, number, value, output.at[place])


def _launch(name: str, load: Any, work: Any, shape: tuple[int, ...], columns: int, steps: int, *, copies: int) -> Any:
    """A kernel with three outputs of `shape`. A job makes `columns` columns in `steps` steps of the ring."""
    grid = shape[0] // (_CLUSTER * TILE), shape[1] // columns
    jobs = grid[0] * grid[1]
    flops = 2 * jobs * _CLUSTER * steps * TILE * _COLUMNS * DEPTH
    clusters = min(common.blocks_for(flops) // _CLUSTER, jobs)

    def kernel(*refs: Ref, buffers: Buffers) -> None:
        first = lax.axis_index("first")
        count = div(jobs - first + clusters - 1, clusters)

        def for_each_job(body: Callable[[Job], None]) -> None:
            @pl.loop(0, count)
            def _(number: jax.Array) -> None:
                row, column = plgpu.planar_snake(first + number * clusters, grid, 0, min(_BAND, grid[0]))
                body(Job((row * _CLUSTER + lax.axis_index("cluster")) * TILE, column * columns, number * steps))

        def loader() -> None:
            for_each_job(functools.partial(load, refs[:-3], buffers))
            buffers.ring.drain(count * steps)

        def worker(index: jax.Array) -> None:
            for_each_job(functools.partial(work, refs[-3:], buffers, index))
            plgpu.wait_smem_to_gmem(0)

        common.specialize(loader, worker)

    buffers = Buffers.of(_COLUMNS, jnp.bfloat16, copies=copies, cluster="cluster")
    layout = {"grid": (clusters,), "grid_names": ("first",), "cluster": (_CLUSTER,), "cluster_names": ("cluster",)}
    return common.launch(
        name, kernel, [jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * 3, {"buffers": buffers}, flops=flops, **layout
    )
