"""gpt-oss. tests/test_families.py has it against transformers."""

import json

import jax
import numpy as np
import optax
import pytest
import torch
from safetensors.numpy import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import jengine
from jengine.recipes.config.schema import OptimizerConfig
from jengine.recipes.optimizer import make_optimizer
from jengine.testing import check_family
from resharding import assert_continues, save_in_a_window, write_model
from support import (
    GPT_OSS,
    TINY,
    assert_matches,
    logprobs_by_datum,
    make_engine,
    random_datums,
    write_config,
)
from test_gemma import assert_fp8_matches_one_datum_at_a_time
from test_hybrid import rewrite
from test_lora import FUSED, assert_exports_score_alike, assert_moved_by_pefts_gradient, save_random_adapter
from transformers_reference import load, save_random_model, score

CONFIG = TINY | GPT_OSS | {"model_type": "gpt_oss"}
DATUMS = random_datums(0, [5, 1, 64, 33, 2, 40])


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    """As in the published models, an expert's down projection is square, so its shape does not tell its sides."""
    return save_random_model(tmp_path_factory.mktemp("square"), "gpt_oss", **GPT_OSS | {"intermediate_size": 32})


@pytest.mark.meshes
def test_the_blocks_pass_check_family(tmp_path):
    folder = save_random_model(tmp_path, "gpt_oss", **GPT_OSS | {"router_aux_loss_coef": 0.1})
    check_family(folder, meshes=[{"context": 2, "data": 2, "expert": 2}, {"pipeline": 2, "context": 2, "tensor": 2}])


def test_experts_in_mxfp4_train_as_transformers_decodes_them(tmp_path):
    source = save_random_model(tmp_path / "source", "gpt_oss", **GPT_OSS | {"intermediate_size": 32})
    rng, packed, decoded = np.random.default_rng(0), {}, {}
    for name, x in load_file(source / "model.safetensors").items():
        if x.ndim == 3:
            blocks = rng.integers(256, size=(4, x.shape[2], 1, 16), dtype=np.uint8)
            scales = rng.integers(121, 125, size=blocks.shape[:3], dtype=np.uint8)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            decoded[name] = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().numpy()
    rewrite(source, lambda held: held | decoded)
    logprobs, gradients = score(source, DATUMS)
    rewrite(source, lambda held: {name: x for name, x in held.items() if name not in decoded} | packed)
    config = json.loads((source / "config.json").read_text())
    write_config(source, config | {"quantization_config": {"quant_method": "mxfp4"}})

    engine = make_engine(jengine.load_model(source))
    state, result = engine.forward_backward(engine.init(), DATUMS)
    assert_matches(logprobs_by_datum(result.outputs), logprobs, 1e-4)
    assert_matches(engine.gradients(state), gradients, 1e-4)
    jengine.export_model(tmp_path / "export", engine, state)
    assert_matches(score(tmp_path / "export", DATUMS, backward=False)[0], logprobs, 1e-4)


def test_an_adapter_on_the_experts_matches_peft(square, tmp_path):
    adapter = save_random_adapter(square, tmp_path / "start", target_modules=["q_proj"], target_parameters=FUSED)
    engine = make_engine(jengine.load_model(square, lora=adapter), optax.sgd(1.0), max_grad_norm=None, donate=False)
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    assert_exports_score_alike(engine, engine.optim_step(state)[0], tmp_path)
    assert_moved_by_pefts_gradient(square, adapter, tmp_path / "adapter", DATUMS)


@pytest.mark.meshes
def test_fp8_matches_one_datum_at_a_time(tmp_path):
    assert_fp8_matches_one_datum_at_a_time(write_model(tmp_path, CONFIG), {"expert": 2})


@pytest.mark.meshes
def test_a_checkpoint_goes_on_under_another_mesh(square, tmp_path):
    assert_continues(save_in_a_window(jengine.load_model(square), tmp_path), {})


@pytest.mark.parametrize(
    ("settings", "applied"),
    [
        ({"router_aux_loss_coef": 0.9}, False),
        ({"router_aux_loss_coef": 0.9, "output_router_logits": True}, True),
        ({"router_aux_loss_coef": 0.01}, True),
    ],
)
def test_the_published_balance_loss_is_off_as_in_transformers(tmp_path, settings, applied):
    model = jengine.load_model(write_config(tmp_path, CONFIG | settings), pretrained=False)
    assert model.architecture.traits.auxiliary_gradient == applied


@pytest.mark.parametrize(
    ("stored", "overrides", "scaled"),
    [
        ({}, {}, True),
        ({"rope_scaling": None}, {}, True),
        ({"rope_parameters": {"rope_type": "default"}}, {}, False),
        ({}, {"rope_scaling": None}, False),
    ],
)
def test_yarn_is_the_default_here_and_in_an_export(tmp_path, stored, overrides, scaled):
    source = write_config(tmp_path / "source", CONFIG | stored)
    engine = make_engine(jengine.load_model(source, pretrained=False, **overrides))
    jengine.export_model(tmp_path / "export", engine, engine.init())
    theirs, ours = load(tmp_path / "export").model.rotary_emb, engine.model.architecture.positional
    assert (ours.amplitude > 1) == scaled and ours.amplitude == pytest.approx(theirs.attention_scaling)
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq.numpy(), rtol=2e-6)


def test_muon_takes_gate_and_up_apart_and_leaves_the_biases_to_adamw_without_decay(tmp_path):
    architecture = jengine.load_model(write_config(tmp_path, CONFIG), pretrained=False).architecture
    rng, experts = np.random.default_rng(0), "model.layers.0.mlp.experts"
    draw = {name: rng.standard_normal(spec.shape, np.float32) for name, spec in architecture.tensors.items()}
    settings = OptimizerConfig(name="muon", learning_rate=1.0, weight_decay=0.5, decay="constant")
    optimizer = make_optimizer(settings, 1, architecture)
    updates, _ = jax.jit(optimizer.update)(draw, optimizer.init(draw), draw)

    for name in (f"{experts}.gate_up_proj_bias", f"{experts}.down_proj_bias"):
        np.testing.assert_allclose(updates[name], -np.sign(draw[name]), atol=1e-3)
    muon = optax.contrib.muon(1.0, weight_decay=0.5, consistent_rms=0.2)
    up = draw[f"{experts}.gate_up_proj"][2, 1::2].T
    expected, _ = jax.jit(muon.update)(up, muon.init(up), up)
    assert_matches({"up": updates[f"{experts}.gate_up_proj"][2, 1::2].T}, {"up": expected}, 1e-4)
