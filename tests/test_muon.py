"""Muon, against NumPy one matrix at a time."""

import jax
import numpy as np
import pytest

import jengine
from jengine.recipes.config.schema import OptimizerConfig
from jengine.recipes.optimizer import make_optimizer
from resharding import A, write_model
from support import DEEPSEEK, TINY, assert_matches, make_engine

RATE, DECAY, EPS = 0.01, 0.1, 1e-3
CONFIG = OptimizerConfig(name="muon", learning_rate=RATE, weight_decay=DECAY, eps=EPS, decay="constant")


def orthogonalised(matrix):
    """Five Newton-Schulz steps, which act on each singular value alone."""
    left, values, right = np.linalg.svd(np.float64(matrix), full_matrices=False)
    values /= np.linalg.norm(values) + 1e-8
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def first_update(name, weight, gradient):
    if weight.ndim == 1 or "embed_tokens" in name or name.endswith("mlp.gate.weight"):
        direction = gradient / (np.abs(gradient) + EPS)
    else:
        direction = 0.2 * max(weight.shape) ** 0.5 * orthogonalised(gradient)
    return -RATE * (direction + DECAY * weight * (weight.ndim > 1))


def test_sharded_weights_and_each_experts_matrices_get_their_own_update(tmp_path):
    config = TINY | DEEPSEEK | {"model_type": "deepseek_v3", "num_hidden_layers": 1, "first_k_dense_replace": 0}
    model = jengine.load_model(write_model(tmp_path, config))
    optimizer = make_optimizer(CONFIG, 1, model.architecture)
    engine = make_engine(model, optimizer, {"data": 2, "expert": 2}, max_grad_norm=None, recompute="none")
    state, _ = engine.forward_backward(engine.init(), A)
    before, gradients = engine.weights(state), engine.gradients(state)
    after = engine.weights(state := engine.optim_step(state)[0])
    assert "model.layers.0.mlp.experts.7.up_proj.weight" in gradients
    expected = {name: first_update(name, before[name], x) for name, x in gradients.items()}
    # Newton-Schulz multiplies the rounding of a matrix of low rank by up to 3.4445 ** 5, which is 485.
    assert_matches({name: after[name] - before[name] for name in gradients}, expected, 1e-3)
    assert not any(x.is_fully_replicated for x in jax.tree.leaves(state.opt_state) if x.ndim > 1)


def test_an_adapters_matrices_take_muon(tiny_folder):
    model = jengine.load_model(tiny_folder, pretrained=False, lora=jengine.Lora(2, targets=["layers.0.mlp.up_proj"]))
    rng, specs = np.random.default_rng(0), model.architecture.tensors
    weights, gradients = (
        {name: np.float32(rng.normal(size=specs[name].shape)) for name in model.architecture.trainable} for _ in "wg"
    )
    optimizer = make_optimizer(CONFIG, 1, model.architecture)
    updates, _ = jax.jit(lambda: optimizer.update(gradients, optimizer.init(weights), weights))()
    assert len(updates) == 2
    for name, update in updates.items():
        assert np.asarray(update) == pytest.approx(first_update(name, weights[name], gradients[name]), abs=1e-6)


def test_the_recipes_adamw_takes_each_of_its_numbers_from_the_config(model):
    numbers = {"beta1": 0.5, "beta2": 0.75, "eps": 0.25, "weight_decay": 0.125}
    optimizer = make_optimizer(OptimizerConfig(learning_rate=2, decay="constant", **numbers), 2, model.architecture)
    weights = {"matrix": np.full((1, 1), 8, np.float32), "vector": np.full(1, 8, np.float32)}
    state = optimizer.init(weights)
    for gradient in (1, 4):
        updates, state = optimizer.update({name: gradient * x / 8 for name, x in weights.items()}, state, weights)
    mean, square = (0.25 * 1 + 0.5 * 4) / (1 - 0.5**2), (0.1875 * 1 + 0.25 * 16) / (1 - 0.75**2)
    direction = mean / (square**0.5 + 0.25)
    assert [x.item() for x in updates.values()] == pytest.approx([-2 * (direction + 1), -2 * direction])
