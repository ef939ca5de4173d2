"""Random inputs for a kernel's case. They are made on the device, because a wide layer's weights take gigabytes."""

import math

import jax
import jax.numpy as jnp
import numpy as np

# A prime, so that no two tiles of an input are alike.
_POOL_SIZE = 65521
_POOLS = 12


def pools() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_POOLS, _POOL_SIZE), np.float32)


class Noise:
    """Each input repeats a pool of its own. bfloat16 holds the values exactly, so every compute type sees the same."""

    def __init__(self, pools: jax.Array, dtype: jax.typing.DTypeLike) -> None:
        self._pools, self._dtype = iter(pools), dtype

    def weight(self, *shape: int, std: float = 1.0) -> jax.Array:
        pool = jax.lax.reduce_precision(std * next(self._pools), exponent_bits=8, mantissa_bits=7)
        size = math.prod(shape)
        return jnp.tile(pool, math.ceil(size / _POOL_SIZE))[:size].reshape(shape)

    def activation(self, *shape: int, std: float = 1.0) -> jax.Array:
        return self.weight(*shape, std=std).astype(self._dtype)
