"""Fill the master weights, a shard at a time."""

import functools
import numbers
import zlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jengine.errors import ConfigError
from jengine.model import Model, Tensors, TensorSpec
from jengine.parallel.layout import WeightLayout


def initial_weights(model: Model, layout: WeightLayout, key: Any) -> Tensors:
    key = _as_key(key)
    weights = {}
    for name, spec in layout.tensors.items():
        sharding = layout.logical_sharding(spec.shape)
        if model.source is None:
            # Keyed by name, so a tensor's values depend on neither the mesh nor the other tensors.
            weights[name] = _sampler(spec, sharding)(key, jnp.uint32(zlib.crc32(name.encode())))
        else:
            read = functools.partial(model.source.read, name)
            weights[name] = jax.make_array_from_callback(spec.shape, sharding, read)
    return weights


def _as_key(key: Any) -> jax.Array:
    if key is None or isinstance(key, numbers.Integral):
        return jax.random.key(int(key or 0))
    if not isinstance(key, jax.Array):
        raise ConfigError(f"key: expected a JAX random key or an integer seed, got {key!r}")
    return key


@functools.lru_cache(maxsize=256)
def _sampler(spec: TensorSpec, sharding: NamedSharding) -> Any:
    def sample(key: jax.Array, salt: jax.Array) -> jax.Array:
        if not spec.std:
            return jnp.full(spec.shape, spec.mean, jnp.float32)
        return spec.mean + spec.std * jax.random.normal(jax.random.fold_in(key, salt), spec.shape, jnp.float32)

    return jax.jit(sample, out_shardings=sharding)
