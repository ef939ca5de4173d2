"""FP8's scaling state, on layers whose inputs and gradients the Datums dictate."""

import dataclasses

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jengine
from jengine.fp8.convert import with_fp8
from jengine.kernels.fp8 import Recipe, product
from jengine.model import Blueprint, LayerOutput, Part
from jengine_models.layers.basic import Linear
from support import DEEPSEEK, make_engine

LAYERS = 5


class Dictated(nnx.Module):
    """Its linear's input is the token's id, and 999 on padding. The gradient of each output is the token's weight."""

    def __init__(self):
        self.proj = Linear(16, 16, bias=False, std=0.0)

    def __call__(self, hidden, context):
        tokens = context.tokens
        y = self.proj(jnp.where(tokens.datum >= 0, tokens.input_ids, 999.0)[:, None] * jnp.ones((1, 16)))
        return LayerOutput(hidden, {"outputs": y.sum(axis=1) @ tokens.weights})


def dictated(tiny_folder, *, delayed=True, experts=False, **settings):
    """Layer n starts with every weight at n + 1."""
    overrides = DEEPSEEK | {"model_type": "deepseek_v3", "first_k_dense_replace": 0, "hidden_size": 8}
    model = jengine.load_model(tiny_folder, pretrained=False, **overrides if experts else {})
    layers = [Part.under(f"layer.{n}", Blueprint.of(Dictated())) for n in range(LAYERS)]
    plain = dataclasses.replace(model.architecture, layers=[*layers, *model.architecture.layers[:experts]], links={})
    preset = {f"layer.{n}.proj.weight": np.full((16, 16), n + 1, np.float32) for n in range(LAYERS)}
    model = dataclasses.replace(model, architecture=with_fp8(plain, Recipe(delayed, product), None), preset=preset)
    optimizer = optax.inject_hyperparams(optax.sgd)(0.0)
    return make_engine(model, optimizer, max_grad_norm=None, microbatch_tokens=8, donate=False, **settings)


def one(token, weight=1.0, length=7):
    """A micro-batch with padding, in which one token stands out."""
    ids, weights = np.ones(length + 1, int), np.full(length, min(weight, 1.0))
    ids[length // 2], weights[-1] = token, weight
    return jengine.Datum.from_tokens(ids, weights)


def step(engine, state, *calls, **hyperparameters):
    for datums in calls:
        state, _ = engine.forward_backward(state, datums)
    return engine.optim_step(state, **hyperparameters)


def of_layers(state, kind):
    return np.stack([state.params[f"fp8.{n}.{kind}"][0] for n in range(LAYERS)])


@pytest.fixture(scope="module")
def staged(tiny_folder):
    engine = dictated(tiny_folder, mesh={"pipeline": 2, "data": 2}, pipeline_chunks=2)
    return engine, engine.init()


@pytest.mark.parametrize(
    "settings",
    [
        {"recompute": "none"},
        pytest.param(None, id="pipeline x data", marks=pytest.mark.quick),
        pytest.param(
            {"mesh": {"context": 2, "replica": 2, "expert": 2}, "experts": True, "recompute": "full"},
            marks=pytest.mark.meshes,
        ),
    ],
    ids=str,
)
def test_maxima_2_100_and_3_record_100_once(tiny_folder, request, settings):
    engine = dictated(tiny_folder, **settings) if settings else request.getfixturevalue("staged")[0]
    start, datums = engine.init(), [one(2, 3), one(100, 2), one(3, 100)]
    expected = np.zeros((LAYERS, 3, 16))
    expected[:, [0, 2], 0] = 100
    for calls in ([datums], [datums[:1], datums[1:2], datums[2:]], [datums * 3, datums[:1]]):
        np.testing.assert_array_equal(of_layers(step(engine, start, *calls)[0], "history"), expected)


def test_every_scale_is_refreshed_after_step_1_and_used_in_step_2(staged):
    engine, start = staged
    # The weights' gradient is the mean input, here 1, so they go from n + 1 to n + 1000.
    state, _ = step(engine, start, [one(1, 1.0)], learning_rate=-999.0)
    # 2 x 1 / 448, 1000 / 448 and 16 x 1 / 57344, each rounded up to a power of two.
    np.testing.assert_array_equal(of_layers(state, "scales"), [[2**-7, 4, 2**-11]] * LAYERS)
    assert (of_layers(state, "scales") != of_layers(start, "scales")).all()

    # Under these scales an input saturates at 3.5 and a gradient at 28, and a weight of about 1000 rounds to 1024.
    state, result = engine.forward_backward(state, [one(100, 50.0, length=1)])
    assert result.info["outputs"] == LAYERS * 16 * 16 * 3.5 * 1024
    for n in range(LAYERS):
        np.testing.assert_allclose(engine.gradients(state)[f"layer.{n}.proj.weight"], 3.5 * 28 / 50, rtol=1e-6)


def test_a_maximum_counts_for_16_steps(staged):
    engine, state = staged
    scales = []
    for token in [100] + [3] * 16 + [0] * 17:
        state, _ = step(engine, state, [one(token, length=1)])
        scales.append(of_layers(state, "scales")[0, 0])
    assert scales == [0.5] * 16 + [2**-6] * 18  # Zeros tell nothing.


def test_forward_a_discarded_window_and_a_skipped_step_change_nothing(staged):
    engine, start = staged
    start, _ = step(engine, start, [one(5)])
    expected, _ = step(engine, start, [one(2)])
    engine.forward(start, [one(200, 200)])
    state = engine.discard_gradients(engine.forward_backward(start, [one(200, 200)])[0])
    for bad in ([one(200, 0.0)], [one(200, 3e38)]):
        state, result = step(engine, state, bad, learning_rate=1.0)
        assert result.skipped
        chex.assert_trees_all_equal((state.params, state.compute), (start.params, start.compute))
    chex.assert_trees_all_equal(step(engine, state, [one(2)])[0], expected)


def test_current_scaling_follows_each_micro_batch_without_its_padding_and_says_so(tiny_folder, caplog):
    engine = dictated(tiny_folder, delayed=False)
    assert "results depend on how Datums are split" in caplog.text
    state, _ = step(engine, engine.init(), [one(1)], learning_rate=-999.0)
    assert not any("history" in name for name in state.params)
    state, result = engine.forward_backward(state, [one(100, 50.0, length=1)])
    assert result.info["outputs"] == LAYERS * 16 * 16 * 96 * 1024  # Fp8Tensor, and not saturated.
    np.testing.assert_allclose(engine.gradients(state)["layer.0.proj.weight"], 96 * 48 / 50, rtol=1e-6)
