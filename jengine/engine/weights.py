"""Fill the master weights and a frozen base, a shard at a time."""

import functools
import numbers
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jengine.errors import ConfigError
from jengine.kernels.codes import WORD
from jengine.kernels.quantise import quantise
from jengine.model import Model, Role, Tensors, TensorSpec
from jengine.model.loaded import require_finite
from jengine.parallel.group import to_host
from jengine.parallel.layout import WeightLayout, stack_rows


def initial_tensor(
    model: Model, layout: WeightLayout, key: jax.Array, faults: list[ConfigError], name: str
) -> jax.Array:
    """In the logical view, as float32 or as a quantised tensor's words.

    A fault is only noted, since other processes read other shards and go on.
    """
    spec = layout.tensors[name]
    if spec.form is not None:
        return _initial_words(model, layout, key, faults, name)
    sharding = layout.logical_sharding(spec.shape, name)
    if name in model.preset:
        return jax.make_array_from_callback(spec.shape, sharding, lambda index: model.preset[name][index].copy())
    if model.source is not None and name in model.source.spellings:
        source = model.source

        def read(index: Any) -> np.ndarray:
            shard = source.read(name, index)
            try:
                # A tensor that starts infinite is a limit, and may stay so.
                require_finite(model.name, name, shard if np.isfinite(spec.mean) else shard[~np.isinf(shard)])
            except ConfigError as error:
                faults.append(error.with_traceback(None))
            return shard

        # Copies to a device do not wait, and each holds its host array until it is done.
        return jax.block_until_ready(jax.make_array_from_callback(spec.shape, sharding, read))
    return _random_tensor(layout, key, name)


def _initial_words(
    model: Model, layout: WeightLayout, key: jax.Array, faults: list[ConfigError], name: str
) -> jax.Array:
    """The host quantises each shard, so only words reach a device."""
    spec = layout.tensors[name]
    shape = spec.held.shape
    sharding = layout.logical_sharding(shape)
    words = functools.partial(model.read_words, name)
    if name in model.preset or model.source is None:
        assert spec.form is not None
        values = model.preset[name] if name in model.preset else to_host(_random_tensor(layout, key, name))
        words = functools.partial(quantise, spec.form, spec.shape, values.__getitem__)

    def read(index: Any) -> np.ndarray:
        try:
            return words(index)
        except ConfigError as error:
            faults.append(error.with_traceback(None))
            return np.zeros(sharding.shard_shape(shape), WORD)

    return jax.block_until_ready(jax.make_array_from_callback(shape, sharding, read))


def _random_tensor(layout: WeightLayout, key: jax.Array, name: str) -> jax.Array:
    """Keyed by name, so a tensor's values depend on neither the mesh nor the other tensors."""
    spec = layout.tensors[name]
    return _sampler(spec, layout.logical_sharding(spec.shape, name))(key, jnp.uint32(zlib.crc32(name.encode())))


def base_view(layout: WeightLayout, read: Callable[[str], jax.Array]) -> Tensors:
    """The part of the compute view that has no masters. One tensor at a time is held in float32."""
    view = {}
    for key, at in layout.placements.items():
        if at.spec.role is Role.BASE:
            stack = _placer(NamedSharding(layout.mesh, at.partition), at.spec.held_type(layout.dtype), at.staged)
            view[key] = stack([None if name is None else read(name) for name in at.members]).block_until_ready()
    return view


def as_key(key: Any) -> jax.Array:
    if isinstance(key, jax.Array | np.ndarray) and not key.shape and jnp.issubdtype(key.dtype, jnp.integer):
        return jax.random.key(jnp.asarray(key).astype(jnp.uint32))
    if key is None or isinstance(key, numbers.Integral):
        return jax.random.key(int(key or 0) % 2**32)
    if isinstance(key, jax.Array) and (key.shape, key.dtype) == ((2,), jnp.uint32):
        return jax.random.wrap_key_data(key)
    if not isinstance(key, jax.Array) or key.shape or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise ConfigError(f"key: expected a JAX random key or an integer seed, got {key!r}")
    return key


@functools.lru_cache(maxsize=256)
def _sampler(spec: TensorSpec, sharding: NamedSharding) -> Any:
    def sample(key: jax.Array, salt: jax.Array) -> jax.Array:
        if not spec.std:
            return jnp.full(spec.shape, spec.mean, jnp.float32)
        return spec.mean + spec.std * jax.random.normal(jax.random.fold_in(key, salt), spec.shape, jnp.float32)

    return jax.jit(sample, out_shardings=sharding)


@functools.lru_cache(maxsize=256)
def _placer(sharding: NamedSharding, dtype: jnp.dtype, staged: bool) -> Any:
    return jax.jit(lambda rows: stack_rows(rows, staged).astype(dtype), out_shardings=sharding)
