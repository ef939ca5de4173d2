"""The Hopper norm and MLP kernels against the formulas in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jengine.kernels.mlp import gated_mlp
from jengine.kernels.norm import rms_norm, rms_norm_and_residual
from support import assert_matches

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_hopper")]
EPS = 0.01


def normal(seed, *shape, std=1.0):
    """Float32 values that bfloat16 holds exactly."""
    return (jax.random.normal(jax.random.key(seed), shape) * std).astype(jnp.bfloat16).astype(jnp.float32)


def check(kernel, formula, x, *weights):
    def values_and_gradients(function, x, *weights):
        outputs, pull_back = jax.vjp(function, x, *weights)
        return *outputs, *pull_back(tuple(normal(9 + i, *y.shape).astype(y.dtype) for i, y in enumerate(outputs)))

    run, low = jax.jit(values_and_gradients, static_argnums=0), x.astype(jnp.bfloat16)
    assert "mosaic_gpu" in run.lower(kernel, low, *weights).as_text()
    with jax.default_matmul_precision("highest"):
        expected = run(formula, x, *weights)
    for found, reference in zip(run(kernel, low, *weights), expected, strict=True):
        assert_matches({0: np.asarray(found, np.float32)}, {0: np.asarray(reference)}, 2**-6)


def norm(x, weight):
    return x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + EPS) * jnp.broadcast_to(weight, x.shape)


@pytest.mark.parametrize("width", [256, 1536, 2048, 5120])
def test_the_norm_with_and_without_a_residual(width):
    x, weight = normal(0, 96, width, std=0.3), normal(1, width)
    check(lambda x, w: rms_norm_and_residual(x, w, EPS), lambda x, w: (norm(x, w), x), x, weight)
    check(lambda x, w: (rms_norm(x, w, EPS),), lambda x, w: (norm(x, w),), x, weight)


@pytest.mark.parametrize("width", [64, 128])
def test_the_rotated_norm(width):
    angles = normal(2, 96, 1, width // 2, std=3)
    signed = jnp.stack([-angles, angles], axis=2)

    def formula(x, weight):
        turned = jax.lax.complex(*jnp.split(norm(x, weight), 2, axis=-1)) * jnp.exp(1j * angles)
        return (jnp.concatenate([turned.real, turned.imag], axis=-1),)

    rotation = jnp.cos(signed), jnp.sin(signed)
    check(lambda x, w: (rms_norm(x, w, EPS, rotation),), formula, normal(0, 96, 3, width, std=0.3), normal(1, width))


@pytest.mark.parametrize(("tokens", "width", "inner"), [(256, 64, 256), (768, 576, 1536), (4352, 1024, 2816)])
def test_the_gated_mlp(tokens, width, inner):
    gate, up = (normal(seed, inner, width, std=2 * width**-0.5) for seed in (1, 2))
    check(
        lambda *inputs: (gated_mlp(*inputs),),
        lambda x, gate, up, down: ((jax.nn.silu(x @ gate.T) * (x @ up.T)) @ down.T,),
        *(normal(0, tokens, width), gate, up, normal(3, width, inner, std=inner**-0.5)),
    )
