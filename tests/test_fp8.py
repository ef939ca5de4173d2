"""Whole models in FP8: against transformers with rounded linears, across layouts, and through checkpoints."""

import logging
import re
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import jengine
from jengine.planning.memory import bytes_per_token, memory
from jengine.planning.run import Run
from resharding import ELSEWHERE, OPTIMIZER, A, B, assert_continues, finish, save_in_a_window, write_model
from support import (
    DEEPSEEK,
    FP8_FLIPS,
    LLAMA3_8B,
    TINY,
    assert_matches,
    equations,
    logprobs_by_datum,
    make_engine,
    rms_error,
    rollouts,
    write_config,
)
from transformers_reference import score

CONFIG = TINY | {"intermediate_size": 48, "initializer_range": 0.05, "num_hidden_layers": 3, "vocab_size": 272}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("fp8"), CONFIG)


@pytest.fixture(scope="module")
def saved(folder, tmp_path_factory):
    return save_in_a_window(jengine.load_model(folder, fp8="delayed"), tmp_path_factory.mktemp("saved"))


@pytest.fixture(scope="module")
def plain(saved):
    return make_engine(saved.engine.model, OPTIMIZER)


class RoundedLinear(torch.autograd.Function):
    @staticmethod
    def round(x, scale, dtype):
        return (x / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float() * scale

    @staticmethod
    def forward(kept, x, weight, scales):
        x, weight = (RoundedLinear.round(*pair, torch.float8_e4m3fn) for pair in ((x, scales[0]), (weight, scales[1])))
        kept.all = x, weight, scales[2]
        return x @ weight.T

    @staticmethod
    def backward(kept, dy):
        x, weight, scale = kept.all
        # The engine rounds the gradient of the sum, and the reference takes that of the mean.
        total = sum(float(datum.loss_fn_inputs["weights"].sum()) for datum in A + B)
        dy = RoundedLinear.round(dy * total, scale, torch.float8_e5m2) / total
        return dy @ weight, dy[0].T @ x[0], None


def test_the_first_step_matches_transformers_with_rounded_linears_and_is_near_float32(folder, plain):
    state = plain.init()
    scales = [state.params[f"fp8.{n}.scales"].tolist() for n in range(3)]

    def round_linears(model):
        for layer, rows in zip(model.model.layers, scales, strict=True):
            linears = [x for _, x in sorted(layer.named_modules()) if isinstance(x, torch.nn.Linear)]
            for linear, row in zip(linears, rows, strict=True):
                linear.forward = lambda x, linear=linear, row=row: RoundedLinear.apply(x, linear.weight, row)

    state, result = plain.forward_backward(state, A + B)
    logprobs, gradients = score(folder, A + B, change=round_linears)
    assert_matches(logprobs_by_datum(result.outputs), logprobs, FP8_FLIPS / 10)
    assert_matches(plain.gradients(state), gradients, FP8_FLIPS)
    assert FP8_FLIPS < rms_error(plain.gradients(state), score(folder, A + B)[1]) < 0.3


def test_the_first_scales_suit_a_layer_with_huge_inputs_and_one_with_tiny_ones(plain):
    """As in pretrained models. The two changes cancel, so FP8 gives the same results if its scales follow."""
    expected, weights = plain.forward(plain.init(), A).outputs, plain.weights(plain.init())
    for layer, factor in ((0, 2.0**14), (1, 2.0**-14)):
        weights[f"model.layers.{layer}.mlp.up_proj.weight"] *= factor
        weights[f"model.layers.{layer}.mlp.down_proj.weight"] /= factor
    with mock.patch.dict(plain.model.preset, weights):
        chex.assert_trees_all_equal(plain.forward(plain.init(), A).outputs, expected)


def test_two_steps_and_their_scales_agree_between_one_device_and_pipeline_by_data(saved, plain):
    states = [engine.init() for engine in (plain, saved.engine)]
    for _ in range(2):
        for datum in B:
            states[0], _ = plain.forward_backward(states[0], [datum])
        states[1], _ = saved.engine.forward_backward(states[1], B)
        assert_matches(saved.engine.gradients(states[1]), plain.gradients(states[0]), FP8_FLIPS)
        states = [plain.optim_step(states[0])[0], saved.engine.optim_step(states[1])[0]]
        histories = ({n: np.asarray(x.params[f"fp8.{n}.history"]) for n in range(3)} for x in states)
        assert_matches(*histories, FP8_FLIPS)


def test_weights_are_cast_once_a_step_and_gathered_in_fp8(saved):
    engine = saved.engine
    step = jax.make_jaxpr(engine.forward_backward)(saved.expected, engine.collate(B))
    gathered = {x.outvars[0].aval for x in equations(step.jaxpr) if x.primitive.name == "all_gather"}
    assert {x.shape for x in gathered if x.dtype == jnp.float8_e4m3fn} == {(32, 32), (16, 32), (48, 32), (32, 48)}
    assert {x.shape for x in gathered if x.dtype != jnp.float8_e4m3fn} == {(272, 32)}


@pytest.mark.meshes
@pytest.mark.parametrize("mesh", ELSEWHERE, ids=str)
def test_a_checkpoint_continues_on_another_mesh_with_its_scales_and_open_maxima(saved, mesh):
    state = assert_continues(saved, mesh, FP8_FLIPS)
    histories = ({n: np.asarray(x.params[f"fp8.{n}.history"]) for n in range(3)} for x in (state, saved.expected))
    assert_matches(*histories, FP8_FLIPS)


def test_a_checkpoint_without_fp8_continues_in_fp8_and_the_reverse(folder, saved, plain, tmp_path):
    wide = make_engine(jengine.load_model(folder, dtype="bfloat16"), OPTIMIZER)
    state = jengine.load_checkpoint(saved.folder, wide)
    weights = wide.weights(state)
    chex.assert_trees_all_equal(weights, {name: x for name, x in saved.kept[0].items() if "fp8" not in name})
    jengine.save_checkpoint(tmp_path, wide, state)
    state = jengine.load_checkpoint(tmp_path, plain)
    chex.assert_trees_all_equal(plain.weights(state), weights)
    state = finish(plain, state)
    assert state.step == 2
    assert_matches(plain.weights(state), saved.engine.weights(saved.expected), FP8_FLIPS)


def test_an_export_holds_the_unrounded_weights_alone(folder, plain, tmp_path):
    jengine.export_model(tmp_path, plain, plain.init())
    chex.assert_trees_all_equal(*(load_file(x / "model.safetensors") for x in (tmp_path, folder)))


def test_the_log_says_what_runs_in_fp8_and_that_it_is_emulated(tiny_folder, caplog):
    caplog.set_level(logging.INFO)
    make_engine(jengine.load_model(tiny_folder, pretrained=False, fp8="delayed"))  # Its MLP is 45 wide.
    assert "delayed scaling: self_attn.k_proj, self_attn.o_proj, self_attn.q_proj, self_attn.v_proj." in caplog.text
    assert "Not in FP8: mlp.down_proj, mlp.gate_proj, mlp.up_proj, the embedding, the head" in caplog.text
    assert "FP8 is emulated" in caplog.text and "split" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fp8": "delay"}, "did you mean 'delayed'"),
        ({"fp8": True}, "fp8: True"),
        ({"hidden_size": 24}, "multiples of 16"),
    ],
)
def test_a_recipe_or_a_model_that_fp8_cannot_serve_is_refused(tiny_folder, settings, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(tiny_folder, pretrained=False, **{"fp8": "current"} | settings)


@pytest.mark.meshes
def test_lora_on_an_moe_trains_and_samples_alike_on_the_expert_axis_and_keeps_its_base_whole(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    sizes = {"model_type": "deepseek_v3", "moe_intermediate_size": 16, "q_lora_rank": 16}
    sizes |= {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    folder = write_model(tmp_path, CONFIG | DEEPSEEK | sizes)
    model, gradients = jengine.load_model(folder, fp8="delayed", lora=jengine.Lora(rank=2)), []
    for mesh in ({}, {"expert": 2}):
        engine = make_engine(model, OPTIMIZER, mesh)
        state, _ = engine.forward_backward(finish(engine, engine.init()), B)
        gradients.append(engine.gradients(state))
    assert_matches(*gradients, FP8_FLIPS)
    narrow, wide = re.search(r"scaling: (.*)\. Not in FP8: (.*)", caplog.text).groups()
    assert "mlp.shared_experts.up_proj" in narrow
    assert {"mlp.experts.gate_up_proj", "mlp.gate", "the adapters"} <= set(wide.split(", "))
    base, weights = load_file(folder / "model.safetensors"), engine.weights(state)
    chex.assert_trees_all_equal({name: weights[name] for name in base}, base)

    completions = jengine.sample(engine, state, [[1, 2, 3], [4]], max_tokens=8, stop_tokens=[])
    ratios = engine.forward(state, list(rollouts(completions)), jengine.losses.importance_sampling).statistics
    assert [ratios["ratio_min"], ratios["ratio_max"]] == pytest.approx([1, 1], abs=FP8_FLIPS)


def test_the_plan_counts_one_byte_for_a_layers_weights_and_for_each_input_that_is_kept(tmp_path):
    config = write_config(tmp_path, LLAMA3_8B)
    models = (jengine.load_model(config, pretrained=False, dtype="bfloat16", fp8=fp8) for fp8 in (None, "delayed"))
    wide, narrow = (Run(model, {}, 1, 4096, recompute="none") for model in models)
    layers = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert memory(wide)["compute copy"] - memory(narrow)["compute copy"] == pytest.approx(layers, rel=1e-4)
    # The layer's input, attention and the sum after it; q and k twice, and v; gate and up; 64 float32 values.
    in_bfloat16 = 3 * 4096 + 2 * (4096 + 1024) + 1024 + 2 * 14336
    (kept,) = bytes_per_token(narrow, "none").values()
    assert kept == pytest.approx(2 * in_bfloat16 + (3 * 4096 + 14336) + 4 * 64, abs=16)
