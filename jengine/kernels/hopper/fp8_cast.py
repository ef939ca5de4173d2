"""Cast to FP8 in one pass over memory, along with the transpose that a weight's gradient needs and the rows' maxima.

The values may be worked out on the way, from several inputs of their shape.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jengine.kernels.hopper import common
from jengine.kernels.hopper.common import ROWS, Ref, div, plgpu, rem

Make = Callable[..., Sequence[jax.Array]]
_TILE = 128
TILES = {1: (128, 128), 2: (64, 128), 3: (64, 64)}


def takes(shape: tuple[int, ...]) -> bool:
    return all(side % _TILE == 0 for side in shape)


def cast(make: Make, inputs: Sequence[jax.Array], scales: jax.Array, dtype: jnp.dtype) -> list[tuple[jax.Array, ...]]:
    """For each of `make`'s results and its scale: the cast, its transpose, and each row's largest value before it.

    `make` takes and gives float32 tiles.
    """
    (tokens, width), count = inputs[0].shape, len(scales)
    rows, columns = TILES[len(inputs)]
    across, limit = width // columns, float(jnp.finfo(dtype).max)

    def kernel(inputs: Sequence[Ref], scales: Ref, *outputs: Any, loaded: Any, staged: Any, arrived: Ref) -> None:
        block = lax.axis_index("block")
        top, column = div(block, across) * rows, rem(block, across)
        place = pl.ds(top, rows), pl.ds(column * columns, columns)
        for source, tile in zip(inputs, loaded, strict=True):
            plgpu.copy_gmem_to_smem(source.at[place], tile, arrived)
        factors = [1 / scales[number] for number in range(count)]
        plgpu.barrier_wait(arrived)
        for row in range(0, rows, ROWS):
            maxima: list[Any] = [None] * count
            for start in range(0, columns, ROWS):
                part = pl.ds(row, ROWS), pl.ds(start, ROWS)
                tiles = (plgpu.load(tile.at[part], layout=plgpu.Layout.WGMMA).astype(jnp.float32) for tile in loaded)
                for number, made in enumerate(make(*tiles)):
                    x = made if len(inputs) == 1 else made.astype(jnp.bfloat16).astype(jnp.float32)
                    largest = jnp.abs(x).max(axis=1)
                    maxima[number] = jnp.maximum(maxima[number], largest) if start else largest
                    # The last term turns infinity into NaN.
                    scaled = jnp.clip(x * factors[number], -limit, limit) + 0 * x
                    plain, turned = staged[number]
                    plain[part] = scaled.astype(dtype)
                    across_lanes = plgpu.layout_cast(scaled.astype(jnp.bfloat16), plgpu.Layout.WGMMA_TRANSPOSED)
                    turned.at[part[::-1]].transpose((1, 0))[...] = across_lanes.astype(jnp.float32).astype(dtype)
            for number, largest in enumerate(maxima):
                outputs[3 * number + 2][column, pl.ds(top + row, ROWS)] = largest
        plgpu.commit_smem()
        for number, (plain, turned) in enumerate(staged):
            plgpu.copy_smem_to_gmem(plain, outputs[3 * number].at[place])
            plgpu.copy_smem_to_gmem(turned, outputs[3 * number + 1].at[place[::-1]])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    shapes = ((tokens, width), dtype), ((width, tokens), dtype), ((across, tokens), jnp.float32)
    scratch = {
        "loaded": [common.tiles((rows, columns), jnp.bfloat16) for _ in inputs],
        "staged": [[common.tiles(x, dtype, 64) for x in ((rows, columns), (columns, rows))] for _ in range(count)],
        "arrived": plgpu.Barrier(num_arrivals=len(inputs)),
    }
    out_type = [jax.ShapeDtypeStruct(*x) for x in shapes] * count
    found = common.launch_small("fp8_cast", kernel, out_type, tokens // rows * across, scratch)(list(inputs), scales)
    return [(found[at], found[at + 1], found[at + 2].max(axis=0)) for at in range(0, 3 * count, 3)]
