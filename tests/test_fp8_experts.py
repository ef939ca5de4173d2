"""Routed experts in FP8: against PyTorch with rounded products, across layouts, and through checkpoints."""

import logging
import re
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P

import jengine
from jengine.kernels.experts import Experts
from jengine.parallel.expert import ExpertSplit
from resharding import OPTIMIZER, A, B, finish, write_model
from support import FP8_FLIPS, TINY, assert_matches, logprobs_by_datum, make_engine, rms_error, rollouts
from transformers_reference import score

# Its attention is too narrow for FP8, so only the experts round.
CONFIG = TINY | {"model_type": "qwen3_moe", "hidden_size": 24, "head_dim": 8, "initializer_range": 0.1}
CONFIG |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "router_aux_loss_coef": 0.0}
IN_FP8 = {"fp8": "delayed", "fp8_experts": True}


def rounded(x, scale, dtype=torch.float8_e4m3fn):
    return (x / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float() * scale


class Product(torch.autograd.Function):
    """`seen` gets the largest input and gradient. The gradient is rounded at `total` times its size."""

    @staticmethod
    def forward(kept, x, weight, scales, total, seen):
        seen[0] = max(seen[0], x.abs().max().item())
        kept.all = rounded(x, scales[0]), rounded(weight, scales[1]), scales[2], total, seen
        return kept.all[0] @ kept.all[1].T

    @staticmethod
    def backward(kept, dy):
        x, weight, scale, total, seen = kept.all
        seen[2] = max(seen[2], dy.abs().max().item() * total)
        dy = rounded(dy * total, scale, torch.float8_e5m2) / total
        return dy @ weight, dy.T @ x, None, None, None


def rounded_experts(x, chosen, weights, gate_up, down, scales, seen, total=1.0, bias=None):
    y = torch.zeros_like(x)
    for expert in chosen[chosen >= 0].unique():
        tokens, places = torch.where(chosen == expert)
        projected = Product.apply(x[tokens], gate_up[expert], scales[0], total, seen[0])
        gate, up = (projected if bias is None else projected + bias[expert]).chunk(2, dim=1)
        hidden = torch.nn.functional.silu(gate) * up * weights[tokens, places, None]
        y = y.index_add(0, tokens, Product.apply(hidden, down[expert], scales[1], total, seen[1]))
    return y


@pytest.mark.parametrize("shards", [1, 4])
def test_the_products_and_maxima_match_pytorch_however_skewed_the_routing(shards):
    rng, tokens, scales = np.random.default_rng(0), 96, 2.0 ** np.float32([[-5, -6, -9], [-2, -4, -11]])
    shapes = (tokens, 6), (tokens, 2), (8, 10, 6), (8, 6, 5), (8, 10), (tokens, 6)
    x, weights, gate_up, down, bias, dy = (
        torch.tensor(rng.normal(size=shape), dtype=torch.float32) for shape in shapes
    )
    held = [(rounded(weight, own[1]) / own[1]).numpy() for weight, own in zip((gate_up, down), scales, strict=True)]

    def mix(chosen, dy, *inputs):
        def apply(x, weights, gate_up, down, bias, scales):
            return ExpertSplit(shards).apply(x, chosen, weights, Experts(gate_up, down, bias, fp8_scales=scales))

        y, pull_back = jax.vjp(apply, *inputs, jnp.asarray(scales))
        return y, *pull_back(dy)

    mesh = jengine.make_mesh(expert=shards, devices=jax.devices()[:shards])
    run = jax.jit(jax.shard_map(mix, mesh=mesh, in_specs=P("expert"), out_specs=P("expert"), check_vma=False))
    # With every token on the same two experts, several shards take several rounds.
    for skew in (0, 100):
        chosen = np.argsort(rng.gumbel(size=(tokens, 8)) + skew * np.arange(8))[:, -2:]
        chosen[:9], x[:9], dy[:9] = -1, 1000, 0  # Padding, which must not count as the largest input.
        *found, maxima = run(chosen, dy.numpy(), x.numpy(), weights.numpy(), *held, bias.numpy())
        inputs, seen = [one.clone().requires_grad_() for one in (x, weights, gate_up, down, bias)], np.zeros((2, 3))
        y = rounded_experts(inputs[0], torch.tensor(chosen), *inputs[1:4], scales, seen, bias=inputs[4])
        expected = y.detach(), *torch.autograd.grad(y, inputs, dy)
        assert_matches(dict(enumerate(found)), {n: one.numpy() for n, one in enumerate(expected)})
        np.testing.assert_allclose(maxima.reshape(shards, 2, 3).max(axis=0), seen, rtol=1e-5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("fp8_experts"), CONFIG)


@pytest.fixture(scope="module")
def plain(folder):
    return make_engine(jengine.load_model(folder, **IN_FP8), OPTIMIZER)


def test_the_first_step_and_its_maxima_match_transformers_with_rounded_experts(folder, plain):
    state, layers = plain.init(), range(CONFIG["num_hidden_layers"])
    # A layer's rows are in the order of their names: down_proj, then gate_up_proj.
    scales, seen = [np.array(state.params[f"fp8.{n}.scales"])[::-1] for n in layers], np.zeros((len(layers), 2, 3))
    total = sum(float(datum.loss_fn_inputs["weights"].sum()) for datum in A + B)

    def round_experts(model):
        for n, layer in enumerate(model.model.layers):
            own = layer.mlp.experts
            own.forward = lambda *inputs, own=own, n=n: rounded_experts(
                *inputs, own.gate_up_proj, own.down_proj, scales[n], seen[n], total
            )

    state, result = plain.forward_backward(state, A + B)
    logprobs, gradients = score(folder, A + B, change=round_experts)
    assert_matches(logprobs_by_datum(result.outputs), logprobs, FP8_FLIPS / 10)
    assert_matches(plain.gradients(state), gradients, FP8_FLIPS / 10)
    assert FP8_FLIPS / 10 < rms_error(plain.gradients(state), score(folder, A + B)[1]) < 0.3
    state, _ = plain.optim_step(state)
    np.testing.assert_allclose([state.params[f"fp8.{n}.history"][::-1, :, 0] for n in layers], seen, rtol=1e-4)


@pytest.mark.parametrize("factor", [2.0**-7, 2.0**7])
def test_the_first_scales_leave_room_for_the_inputs_whatever_their_size(plain, factor):
    """The hidden values change by about the square of the factor."""
    weights = plain.weights(plain.init())
    weights["model.layers.0.post_attention_layernorm.weight"] *= factor
    with mock.patch.dict(plain.model.preset, weights):
        state = plain.init()
    room = 448 * np.array(state.params["fp8.0.scales"])[:, 0]
    largest = finish(plain, state).params["fp8.0.history"][:, 0, 0]
    assert all(largest < room) and all(room < 32 * largest)


@pytest.mark.meshes
@pytest.mark.parametrize("mesh", [{"expert": 2, "data": 2}, {"expert": 2, "pipeline": 2, "tensor": 2}], ids=str)
def test_two_steps_and_their_scales_agree_between_one_device_and_a_mesh(plain, mesh):
    split = make_engine(plain.model, OPTIMIZER, mesh)
    states = [plain.init(), split.init()]
    for _ in range(2):
        chex.assert_trees_all_equal(*({n: np.asarray(x.params[f"fp8.{n}.scales"]) for n in range(2)} for x in states))
        for datum in B:
            states[0], _ = plain.forward_backward(states[0], [datum])
        states[1], _ = split.forward_backward(states[1], B)
        assert_matches(split.gradients(states[1]), plain.gradients(states[0]), FP8_FLIPS / 10)
        states = [plain.optim_step(states[0])[0], split.optim_step(states[1])[0]]


@pytest.mark.meshes
def test_a_checkpoint_without_fp8_experts_continues_with_them_and_samples_what_it_scores(folder, plain, tmp_path):
    wide = make_engine(jengine.load_model(folder), OPTIMIZER)
    state = finish(wide, wide.init())
    weights = wide.weights(state)
    jengine.save_checkpoint(tmp_path, wide, state)
    state = jengine.load_checkpoint(tmp_path, plain)
    chex.assert_trees_all_equal(plain.weights(state), weights)
    state = finish(plain, state)
    assert state.step == 2
    completions = jengine.sample(plain, state, [[1, 2, 3], [4]], max_tokens=8, stop_tokens=[])
    ratios = plain.forward(state, list(rollouts(completions)), jengine.losses.importance_sampling).statistics
    assert [ratios["ratio_min"], ratios["ratio_max"]] == pytest.approx([1, 1], abs=FP8_FLIPS)


def test_the_log_lists_the_experts_and_says_when_they_have_no_kernel(plain, caplog):
    caplog.set_level(logging.INFO)
    with mock.patch("jengine.kernels.fp8.has_hardware", return_value=True):
        make_engine(plain.model)
    narrow, wide = re.search(r"scaling: (.*)\. Not in FP8: (.*)", caplog.text).groups()
    assert narrow == "mlp.experts.down_proj, mlp.experts.gate_up_proj" and "experts" not in wide
    assert "fp8_experts is emulated" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fp8": None}, 'needs fp8="delayed"'),
        ({"fp8": "current"}, 'needs fp8="delayed"'),
        ({"lora": jengine.Lora()}, "fp8_experts and lora"),
        ({"fp8_experts": "yes"}, "expected True or False, got 'yes'"),
        ({"mlp_only_layers": [0, 1]}, "no routed experts"),
    ],
)
def test_a_setting_that_the_experts_cannot_run_under_is_refused(folder, settings, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(folder, **IN_FP8 | settings)
