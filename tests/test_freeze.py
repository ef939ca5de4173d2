"""Freezing and learning rates by tensor name."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import jengine
from support import DEEPSEEK, EXPERTS, TINY, assert_matches, make_engine, random_datums, write_config

DATUMS = random_datums(0, [5, 30, 17, 9])
FREEZE = ["embed_tokens", "layers.0.mlp", "*_layernorm"]


def is_frozen(name):
    return "embed_tokens" in name or "layers.0.mlp" in name or "_layernorm" in name


def test_frozen_tensors_keep_their_bits_and_hold_no_gradient_or_moments(tiny_folder, engine, state, tmp_path):
    model = jengine.load_model(tiny_folder, pretrained=False, freeze=FREEZE)
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    frozen = make_engine(model, optimizer, {"pipeline": 2, "data": 2})
    start, _ = frozen.forward_backward(frozen.init(), DATUMS)
    expected = engine.gradients(engine.forward_backward(state, DATUMS)[0])
    assert_matches(frozen.gradients(start), {name: x for name, x in expected.items() if not is_frozen(name)})

    trained = sum(x.size for name, x in expected.items() if not is_frozen(name))
    assert sum(x.size for x in jax.tree.leaves(start.opt_state) if x.ndim) == 2 * trained
    assert sum(x.size for x in frozen._programs.gradient_sums(start.accumulator.gradients).values()) == trained
    name, signed = "model.layers.0.mlp.up_proj.weight", np.full((45, 32), -0.0, np.float32)
    start = dataclasses.replace(
        start, params=start.params | {name: jax.device_put(signed, start.params[name].sharding)}
    )
    before = frozen.weights(start)
    jengine.save_checkpoint(tmp_path, frozen, frozen.optim_step(start)[0])
    after = engine.weights(jengine.load_checkpoint(tmp_path, engine, weights_only=True))
    assert all((after[name].tobytes() == x.tobytes()) == is_frozen(name) for name, x in before.items())


def test_a_frozen_tensor_is_exported_unrounded_from_a_bfloat16_run(tiny_folder, engine, state, tmp_path):
    narrow = make_engine(jengine.load_model(tiny_folder, pretrained=False, dtype="bfloat16", freeze="mlp"))
    jengine.export_model(tmp_path, narrow, narrow.init(), dtype="float32")
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), engine.weights(state))


def test_a_frozen_router_bias_is_kept_from_its_own_update(tmp_path):
    config = TINY | DEEPSEEK | {"model_type": "deepseek_v3", "num_hidden_layers": 1, "first_k_dense_replace": 0}
    model = jengine.load_model(write_config(tmp_path, config), pretrained=False, freeze="e_score_correction_bias")
    engine = make_engine(model, optax.sgd(0.1), donate=False)
    start = engine.init()
    before, after = map(engine.weights, (start, engine.optim_step(engine.forward_backward(start, DATUMS)[0])[0]))
    kept = [name for name, x in before.items() if np.array_equal(x, after[name])]
    assert kept == ["model.layers.0.mlp.gate.e_score_correction_bias"]


def test_each_tensor_takes_the_rate_of_the_first_pattern_that_fits(model, engine, state):
    scales = {"layers.0.mlp.up_proj": 3, "mlp": 0.25}
    scaled = make_engine(model, optax.sgd(0.1), max_grad_norm=None, microbatch_tokens=160, learning_rate_scales=scales)
    before, opened = engine.weights(state), scaled.forward_backward(scaled.init(), DATUMS)[0]
    gradients, after = scaled.gradients(opened), scaled.weights(scaled.optim_step(opened)[0])
    for name, x in gradients.items():
        rate = 0.3 if name == "model.layers.0.mlp.up_proj.weight" else 0.025 if ".mlp." in name else 0.1
        np.testing.assert_allclose(after[name], before[name] - rate * x, rtol=0, atol=2e-7)


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("layers.1", 11), ("model.layers.*.q_proj.weight", 12), ("layers.[01].mlp", 6), ("lm_head", 1), ("norm", 1)],
)
def test_a_pattern_fits_whole_words_of_a_name(tiny_folder, pattern, count):
    model = jengine.load_model(tiny_folder, pretrained=False, freeze=pattern, num_hidden_layers=12)
    assert len(model.architecture.tensors) - len(model.architecture.trainable) == count


@pytest.mark.parametrize("pattern", ["mlp.gate", "block_sparse_moe.router"])
def test_a_tensor_answers_to_its_own_name_and_to_the_checkpoints(tmp_path, pattern):
    folder = write_config(tmp_path, TINY | {"model_type": "granitemoe", "num_hidden_layers": 1})
    architecture = jengine.load_model(folder, pretrained=False, freeze=pattern).architecture
    assert architecture.tensors.keys() - architecture.trainable == {"model.layers.0.mlp.gate.weight"}


@pytest.mark.parametrize(("freeze", "warns"), [("layers.[0-3]", True), ("mlp", False)])
def test_freezing_some_stages_layers_warns_of_the_memory(tiny_folder, caplog, freeze, warns):
    model = jengine.load_model(tiny_folder, pretrained=False, freeze=freeze, num_hidden_layers=8, vocab_size=8)
    make_engine(model, mesh={"pipeline": 2})
    assert ("each has room for 8, not 4" in caplog.text) == warns


@pytest.mark.parametrize(
    ("freeze", "message"),
    [
        (["mlp", "self_atn"], "'self_atn' matches no tensor; did you mean 'self_attn'"),
        ("", "matches no tensor"),
        ("*", "leaves nothing to train"),
        ([3], "expected a pattern"),
        (True, "expected a list"),
        ("experts.0", "matches only a part of 'model.layers.0.mlp.experts.down_proj'"),
    ],
)
def test_a_pattern_that_cannot_be_met_is_an_error(tmp_path, freeze, message):
    folder = write_config(tmp_path, TINY | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4})
    with pytest.raises(jengine.ConfigError, match=f"freeze: .*{message}"):
        jengine.load_model(folder, pretrained=False, freeze=freeze)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"visual": 0.1}, "matches no tensor"),
        ({"mlp": 0.1, "up_proj": 2}, "'up_proj' matches only tensors that are frozen or fit an earlier pattern"),
        ({"mlp": 0}, "expected a positive number"),
        (["mlp"], "expected a dict"),
    ],
)
def test_a_rate_that_would_change_nothing_is_an_error(model, scales, message):
    with pytest.raises(jengine.ConfigError, match=message):
        make_engine(model, optax.sgd(0.1), learning_rate_scales=scales)
