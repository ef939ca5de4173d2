"""FP8 casts and products against NumPy."""

import importlib.util
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jengine
from jengine.kernels import fp8
from jengine.kernels.attention import TRANSFORMER_ENGINE, choose_attention
from jengine.kernels.fp8 import E4M3, E5M2
from support import assert_matches

pytestmark = pytest.mark.quick


def on_one_device(function):
    """As in the engine, whose mesh is how kernels are chosen."""
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False))


def rounded(x, scale, dtype):
    limit = float(jnp.finfo(dtype).max)
    return np.clip(np.float64(x) / scale, -limit, limit).astype(dtype).astype(np.float64) * scale


@pytest.mark.parametrize(("dtype", "limit"), [(E4M3, 448), (E5M2, 57344)], ids=str)
def test_a_cast_rounds_every_bfloat16_and_saturates(dtype, limit):
    def cast(x):
        return np.float64(jax.jit(lambda x: fp8.cast(x, jnp.float32(0.25), dtype))(x))

    every = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    finite = every[np.arange(2**16) & 0x7F80 != 0x7F80]
    np.testing.assert_array_equal(cast(finite), 4 * rounded(finite, 0.25, dtype))
    np.testing.assert_array_equal(cast(np.float32([1e5, -1e38, np.inf, np.nan])), [limit, -limit, np.nan, np.nan])


def test_a_scale_is_the_least_power_of_two_that_fits():
    maxima = jnp.array([448, 449, 100, 0.875, 0, 1e38])
    assert fp8.scale_for(maxima, E4M3).tolist() == [1, 2, 0.25, 2**-9, 2**-60, 2**60]
    assert fp8.scale_for(maxima[:2], E5M2).tolist() == [2**-7, 2**-6]


def check_linear(multiply, delayed, dtype, tolerance, tokens=200):
    """The scales given are too small for the largest input and gradient, which current scaling must not clip."""
    rng, recipe, scales = np.random.default_rng(0), fp8.Recipe(delayed, multiply), [2.0**-5, 2.0**-8, 2.0**-14]
    x, weight, dy = (rng.normal(size=size).astype(dtype) for size in ((tokens, 64), (96, 64), (tokens, 96)))
    x[3, 5], dy[7, 2], weight = 100, -9, np.float32(weight) / 4

    def run(x, weight, scales, dy):
        narrow = fp8.Fp8Tensor.of(x, fp8.largest(x), scales[0] if delayed else None, E4M3)
        y, pull_back = jax.vjp(lambda x, *rest: fp8.linear(recipe, False, x, narrow, *rest), x, weight, scales)
        return y, *pull_back(dy)

    *found, maxima = on_one_device(run)(x, weight, np.float32(scales), dy)
    assert [x.dtype for x in found] == [dtype, dtype, jnp.float32] and maxima.tolist() == [100, 0, 9]
    scales = scales if delayed else [0.25, 2**-8, 2**-12]
    x, weight, dy = map(rounded, (x, weight, dy), scales, (E4M3, E4M3, E5M2))
    for one, expected in zip(found, (x @ weight.T, dy @ weight, dy.T @ x), strict=True):
        assert_matches({0: np.float64(one)}, {0: expected}, tolerance)


@pytest.mark.parametrize("delayed", [True, False])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.float32, 1e-6), (jnp.bfloat16, 2**-8)], ids=["float32", "bfloat16"]
)
def test_a_linear_multiplies_the_rounded_operands_in_all_three_products(dtype, tolerance, delayed):
    check_linear(fp8.product, delayed, dtype, tolerance)


@pytest.mark.parametrize(("version", "expected"), [("8.0", False), ("8.9", True), ("10.0", True), ("gfx942", False)])
def test_fp8_hardware_starts_with_ada(monkeypatch, version, expected):
    card = types.SimpleNamespace(platform="gpu", compute_capability=version, device_kind="a card")
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    assert fp8.has_hardware(card) is expected


@pytest.mark.skipif(importlib.util.find_spec("transformer_engine_jax") is not None, reason="needs te to be missing")
def test_transformer_engine_is_refused_with_what_is_missing(tiny_folder, monkeypatch):
    def refused(message, **settings):
        with pytest.raises(jengine.ConfigError, match=message):
            jengine.load_model(tiny_folder, **{"pretrained": False, "dtype": "bfloat16", "kernels": "te"} | settings)

    refused("kernels: 'TE' is not supported", kernels="TE")
    refused("needs an NVIDIA GPU, and JAX found only a cpu")
    card = types.SimpleNamespace(platform="gpu", compute_capability="8.0", device_kind="A100")
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    refused("needs dtype bfloat16", dtype="float32")
    refused("A100 has no FP8 hardware", fp8="delayed")
    refused("needs jengine's te extra")
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    with pytest.raises(jengine.ConfigError, match="kernels='te' runs attention on cuDNN, and .* from Hopper on"):
        choose_attention(card, jnp.dtype("bfloat16"), 128, packing=True, kernels="te")
    chosen = choose_attention(card, jnp.dtype("bfloat16"), 128, packing=False, kernels="te")
    assert chosen == TRANSFORMER_ENGINE.without_packing()
