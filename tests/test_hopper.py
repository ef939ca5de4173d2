"""The Hopper kernels against their formulas in float32, on a stand-in for the card."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mosaic_stand_in
from jengine.doctor.portable import dense_attention
from jengine.kernels.attention import HOPPER
from jengine.kernels.experts import Experts
from jengine.kernels.low_rank import LowRank
from jengine.kernels.mlp import adapted_mlp, gated_mlp
from jengine.kernels.norm import rms_norm, rms_norm_and_residual
from jengine.kernels.spans import Spans
from jengine.parallel.expert import ExpertSplit
from support import assert_matches, every_expert

EPS = 0.01


def normal(seed, *shape, std=1.0):
    """Float32 values that bfloat16 holds exactly."""
    return (np.random.default_rng(seed).normal(size=shape) * std).astype(jnp.bfloat16).astype(np.float32)


def values_and_gradients(function, *arguments):
    outputs, pull_back = jax.vjp(function, *arguments)
    return *outputs, *pull_back(tuple(jnp.asarray(normal(9 + i, *y.shape), y.dtype) for i, y in enumerate(outputs)))


@pytest.fixture
def check(monkeypatch):
    jitted = jax.jit(values_and_gradients, static_argnums=0)

    def compare(kernel, formula, activations, weights=()):
        with jax.default_matmul_precision("highest"):
            expected = jitted(formula, *activations, *weights)
        arguments = *(jnp.asarray(x, jnp.bfloat16) for x in activations), *map(jnp.asarray, weights)
        card = mosaic_stand_in.install(monkeypatch)
        found = values_and_gradients(kernel, *arguments)
        assert card.CompilerParams.called
        for one, reference in zip(found, expected, strict=True):
            assert_matches({0: np.asarray(one, np.float32)}, {0: np.asarray(reference)}, 2**-6)
        return found

    # Traced for a mesh, as in the engine, which is how kernels are chosen.
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("data",))):
        yield compare


@pytest.mark.parametrize(
    "lengths,queries,heads,width",
    [
        ([30, 400, 1, 69], np.s_[:], (2, 1), 128),
        ([130, 300, 210], np.r_[100:150, 500:600], (3, 3), 40),
        ([30, 1, 200], np.s_[:], (2, 1), 192),
        ([100, 70, 50], np.r_[60:100, 180:220], (2, 2), 512),
    ],
)
def test_attention(check, lengths, queries, heads, width):
    owner = np.repeat(np.arange(len(lengths)), lengths)
    last, visible = np.arange(len(owner))[queries], np.tril(owner[:, None] == owner[None, :])[queries]
    spans, scale = Spans(jnp.asarray(np.searchsorted(owner, owner[last])), jnp.asarray(last)), width**-0.5
    q, k, v = normal(0, len(last), heads[0], width), *(normal(seed, len(owner), heads[1], width) for seed in (1, 2))
    check(
        lambda *qkv: (HOPPER.over_spans(*qkv, spans, scale),),
        lambda *qkv: (dense_attention(*qkv, visible, scale),),
        (q, k, v),
    )


@pytest.mark.parametrize("lengths,window", [([30, 470], 150)])
def test_attention_within_a_window(check, lengths, window):
    owner = np.repeat(np.arange(len(lengths)), lengths)
    visible = np.triu(np.tril(owner[:, None] == owner[None, :]), 1 - window)
    check(
        lambda *qkv: (HOPPER.apply(*qkv, jnp.array([lengths]), 0.125, window),),
        lambda *qkv: (dense_attention(*qkv, visible, 0.125),),
        [normal(seed, len(owner), 1, 64) for seed in range(3)],
    )


def test_attentions_logsumexp_has_a_gradient(check):
    spans, visible = Spans.causal(jnp.array([[100, 1]]), 101), np.tri(101, dtype=bool)
    visible[100, :100] = False

    def formula(q, k, v):
        scores = jnp.where(visible[:, None], 0.125 * jnp.einsum("qhd,khd->qhk", q, k), -jnp.inf)
        return dense_attention(q, k, v, visible, 0.125), jax.nn.logsumexp(scores, axis=2)

    check(lambda *qkv: HOPPER.with_logsumexp(*qkv, spans, 0.125), formula, [normal(n, 101, 2, 64) for n in range(3)])


@pytest.mark.parametrize("sizes,heads,width", [([24, 300, 1, 1, 130], 1, 64)])
def test_attention_both_ways_within_images(check, sizes, heads, width):
    owner, scale = np.repeat(np.arange(len(sizes)), sizes), width**-0.5
    spans = Spans(jnp.asarray(np.searchsorted(owner, owner)), jnp.asarray(np.searchsorted(owner, owner, "right") - 1))
    check(
        lambda *qkv: (HOPPER.over_spans(*qkv, spans, scale),),
        lambda *qkv: (dense_attention(*qkv, owner[:, None] == owner[None, :], scale),),
        [normal(seed, len(owner), heads, width) for seed in range(3)],
    )


def norm(x, weight):
    return x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + EPS) * jnp.broadcast_to(weight, x.shape)


@pytest.mark.parametrize("tokens,width", [(32, 256)])
def test_the_norm_with_and_without_a_residual(check, tokens, width):
    arguments = [normal(0, tokens, width, std=0.3)], [normal(1, width)]
    check(lambda x, w: rms_norm_and_residual(x, w, EPS), lambda x, w: (norm(x, w), x), *arguments)
    check(lambda x, w: (rms_norm(x, w, EPS),), lambda x, w: (norm(x, w),), *arguments)
    check(lambda x, w: (rms_norm(x, w, EPS, offset=1.0),), lambda x, w: (norm(x, 1 + w),), *arguments)


@pytest.mark.parametrize("tokens,width", [(32, 64)])
def test_the_rotated_norm(check, tokens, width):
    angles = normal(2, tokens, 1, width // 2, std=3)
    signed = jnp.stack([-angles, angles], axis=2)

    def formula(x, weight):
        turned = jax.lax.complex(*jnp.split(norm(x, weight), 2, axis=-1)) * jnp.exp(1j * angles)
        return (jnp.concatenate([turned.real, turned.imag], axis=-1),)

    rotation, x = (jnp.cos(signed), jnp.sin(signed)), normal(0, tokens, 3, width, std=0.3)
    check(lambda x, w: (rms_norm(x, w, EPS, rotation),), formula, [x], [normal(1, width)])


@pytest.mark.parametrize("tokens,width,inner,activation", [(512, 128, 512, "silu"), (256, 64, 256, "gelu")])
def test_the_gated_mlp(check, tokens, width, inner, activation):
    gate, up = (normal(seed, inner, width, std=2 * width**-0.5) for seed in (1, 2))
    check(
        lambda *inputs: (gated_mlp(*inputs, activation),),
        lambda x, gate, up, down: ((getattr(jax.nn, activation)(x @ gate.T) * (x @ up.T)) @ down.T,),
        [normal(0, tokens, width)],
        [gate, up, normal(3, width, inner, std=inner**-0.5)],
    )


def test_the_gated_mlp_with_adapters_of_their_own_ranks(check):
    shapes = (256, 64, 16), (256, 64, 56), (64, 256, 8)
    weights = [normal(seed, rows, columns, std=columns**-0.5) for seed, (rows, columns, _) in enumerate(shapes, 1)]
    a = [normal(seed, rank, columns, std=columns**-0.5) for seed, (_, columns, rank) in enumerate(shapes, 4)]
    b = [normal(seed, rows, rank, std=0.1) for seed, (rows, _, rank) in enumerate(shapes, 7)]

    def kernel(x, *factors):
        return (adapted_mlp(x, weights, [LowRank(a, b, 1.5) for a, b in zip(factors[:3], factors[3:], strict=True)]),)

    def formula(x, *factors):
        gate, up, down = (w + 1.5 * b @ a for w, a, b in zip(weights, factors[:3], factors[3:], strict=True))
        return ((jax.nn.silu(x @ gate.T) * (x @ up.T)) @ down.T,)

    check(kernel, formula, [normal(0, 256, 64)], a + b)


@pytest.mark.parametrize(
    "loads,k,width,inner", [([5, 0, 131, 0], 1, 128, 128), ([6, 0, 4, 2], 2, 256, 128), ([9, 0], 1, 192, 320)]
)
def test_experts(check, loads, k, width, inner):
    chosen = np.random.default_rng(0).permutation(np.repeat(np.arange(len(loads)), loads).reshape(k, -1).T)
    chosen = np.insert(chosen, [0, 3], -1, axis=0)  # Padding.
    gate_up, down = normal(2, len(loads), 2 * inner, width, std=width**-0.5), normal(3, len(loads), width, inner)
    *_, d_gate_up, d_down = check(
        lambda x, weights, *experts: (ExpertSplit(1).apply(x, jnp.asarray(chosen), weights, Experts(*experts)),),
        lambda x, weights, *experts: (every_expert(x, chosen, weights, *experts),),
        [normal(0, len(chosen), width)],
        [normal(1, len(chosen), k), gate_up, down],
    )
    for gradient in (d_gate_up, d_down):
        assert np.asarray(gradient).any(axis=(1, 2)).tolist() == [load > 0 for load in loads]
