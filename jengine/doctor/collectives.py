"""Each collective that the step uses, over all of this machine's devices: its result, and its bandwidth."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jengine.doctor.cases import Figures
from jengine.errors import require
from jengine.kernels.attention import Attention
from jengine.parallel import fsdp, pipeline
from jengine.parallel.context import ContextSplit
from jengine.parallel.exchange import Transfer
from jengine.parallel.layout import Split
from jengine.parallel.mesh import make_mesh
from jengine.parallel.reduce import fold_over_mesh
from jengine.step.platform import compiler_options

_WIDTH, _REPEATS = 1024, 10
# The float32 rows of a device's input: 32 MiB on a GPU, which is about a layer's shard.
_ROWS = {"gpu": 8192, "cpu": 64}
_BY_DATA = Split(0, ("data",))


class Collective(NamedTuple):
    """`run` takes a device's [parts, rows, width], with a part for each device. `expected` takes every device's."""

    axis: str
    run: Callable[[jax.Array, Mesh], jax.Array]
    expected: Callable[[np.ndarray], np.ndarray]
    parts_sent: Callable[[int], int]  # By each device, given their number.


def _trade_heads(x: jax.Array, mesh: Mesh) -> jax.Array:
    """Each part is a head. Reversing the tokens of all shards shows that they met."""
    reverse = Attention("reverse", lambda q, k, v, *_: jnp.flip(q + k + v, axis=0))
    heads = x.swapaxes(0, 1)
    spans: Any = None
    return (
        ContextSplit(reverse, mesh.size, "all_to_all").over_spans(heads, heads + 1, heads + 2, spans, 1).swapaxes(0, 1)
    )


def _trade_rows(x: jax.Array, mesh: Mesh, *, padded: bool) -> jax.Array:
    """Each device sends all but the last row of part n to device n."""
    parts, rows, width = x.shape
    sizes, own = jnp.full(parts, rows - 1), lax.axis_index("expert")
    transfer = Transfer(jnp.arange(parts) * rows, sizes, jnp.full(parts, own * rows), sizes)
    return transfer.fill(x.reshape(-1, width), parts * rows, padded=padded).reshape(x.shape)


COLLECTIVES = {
    "all-gather": Collective(
        "data",
        lambda x, _: fsdp.gather(x[:1], _BY_DATA),
        lambda x: np.broadcast_to(x[None, :, 0], x.shape),
        lambda n: n - 1,
    ),
    "reduce-scatter": Collective(
        "data", lambda x, _: fsdp.scatter(x, _BY_DATA), lambda x: x.sum(axis=0)[:, None], lambda n: n - 1
    ),
    "all-reduce": Collective(
        "data", fold_over_mesh, lambda x: np.broadcast_to(x.sum(axis=0), x.shape), lambda n: 2 * (n - 1)
    ),
    "collective-permute": Collective(
        "pipeline", lambda x, _: pipeline.send(x, 1), lambda x: np.roll(x, 1, axis=0), lambda n: n
    ),
    "all-to-all": Collective("context", _trade_heads, lambda x: 3 * x[::-1, :, ::-1] + 3, lambda n: 4 * (n - 1)),
    **{
        f"{kind}-all-to-all": Collective(
            "expert",
            functools.partial(_trade_rows, padded=kind == "padded"),
            lambda x: np.pad(x.swapaxes(0, 1)[:, :, :-1], ((0, 0), (0, 0), (0, 1), (0, 0))),
            lambda n: n - 1,
        )
        for kind in ("padded", "ragged")
    },
}


def check(name: str) -> Figures:
    devices = jax.local_devices()
    compiled, shape = compile_collective(name, devices)
    # Whole numbers, so that a sum is exact in any order.
    whole = np.random.default_rng(0).integers(1000, size=shape.shape).astype(np.float32)
    x = jax.device_put(whole, shape.sharding)
    require(np.array_equal(compiled(x), COLLECTIVES[name].expected(whole)), "its result is wrong")
    seconds = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        compiled(x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    sent = COLLECTIVES[name].parts_sent(len(devices)) * whole[0, 0].nbytes
    return {"gb_per_second": sent / statistics.median(seconds) / 1e9}


def compile_collective(name: str, devices: list[Any]) -> tuple[jax.stages.Compiled, jax.ShapeDtypeStruct]:
    """The program, and its input: [devices, parts, rows, width]."""
    collective, count = COLLECTIVES[name], len(devices)
    mesh, spec = make_mesh(**{"data": 1, collective.axis: count}, devices=devices), P(collective.axis)
    rows = max(2, _ROWS.get(devices[0].platform, _ROWS["gpu"]) // count)
    shape = jax.ShapeDtypeStruct((count, count, rows, _WIDTH), jnp.float32, sharding=NamedSharding(mesh, spec))
    run = jax.shard_map(
        lambda x: collective.run(x[0], mesh)[None], mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    return jax.jit(run).lower(shape).compile(compiler_options(mesh)), shape
