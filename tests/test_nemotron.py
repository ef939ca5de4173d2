"""Nemotron-H. tests/test_families.py has its gradients against transformers."""

import math

import optax
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import jengine
from jengine.io.export import export_checkpoint
from jengine.testing import check_family
from resharding import assert_continues, save_in_a_window, write_model
from support import (
    NEMOTRON,
    TINY,
    assert_matches,
    make_engine,
    random_datums,
    rms_error,
    write_config,
)
from test_gemma import assert_fp8_matches_one_datum_at_a_time
from test_hybrid import assert_both_exports_match_transformers, rewrite
from test_lora import assert_exports_score_alike, assert_moved_by_pefts_gradient, save_random_adapter
from test_sampling import assert_greedy_equals_transformers
from transformers_reference import save_random_model, score

CONFIG = TINY | NEMOTRON | {"model_type": "nemotron_h"}
DATUMS = random_datums(0, [5, 1, 64, 33, 2, 40])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("base"), "nemotron_h", **NEMOTRON, moe_latent_size=16)


def load(folder, config, **overrides):
    return jengine.load_model(write_config(folder, config), pretrained=False, **overrides)


def test_a_checkpoint_as_published_keeps_its_names_and_its_predictor(tmp_path):
    """Its config has the pattern and a bare Infinity, which transformers no longer writes."""
    published = {"time_step_limit": [0.0, math.inf], "num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}
    source = write_model(tmp_path / "source", CONFIG | published)
    rewrite(source, lambda held: held | {"mtp.layers.0.enorm.weight": held["backbone.norm_f.weight"] + 1})
    names = {"embeddings.weight", "layers.0.mixer.conv1d.bias", "layers.1.mixer.experts.3.up_proj.weight"}
    assert {f"backbone.{name}" for name in names} | {"lm_head.weight"} < load_file(source / "model.safetensors").keys()
    engine = make_engine(jengine.load_model(source), optax.sgd(0.5))
    assert_both_exports_match_transformers(engine, engine.forward_backward(engine.init(), DATUMS)[0], DATUMS, tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "later").num_nextn_predict_layers == 1


def test_a_config_that_gives_no_size_has_transformers_tensors(tmp_path):
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("nemotron_h"))
    shapes = {name: x.shape for name, x in load(tmp_path, {"model_type": "nemotron_h"}).architecture.tensors.items()}
    assert shapes == {name: tuple(x.shape) for name, x in theirs.state_dict().items()}


@pytest.mark.parametrize(
    ("stored", "overrides", "pattern"),
    [
        ({"layers_block_type": ["mamba", "attention", "moe"]}, {}, "M*E"),
        ({}, {"num_hidden_layers": 3}, "ME*"),
        ({"layers_block_type": ["linear_attention", "full_attention"]}, {"num_hidden_layers": 3}, "M*M"),
        ({}, {"layer_types": ["mlp", "full_attention"]}, "-*"),
    ],
)
def test_transformers_reads_an_export_with_the_layers_that_were_asked_for(tmp_path, stored, overrides, pattern):
    model = load(tmp_path, CONFIG | {"num_hidden_layers": None} | stored, **overrides)
    exported = jengine.io.model_config.exported_config(model, "float32", untied=False, counts={})
    theirs = transformers.AutoConfig.from_pretrained(write_config(tmp_path, exported))
    assert (theirs.hybrid_override_pattern, len(model.architecture.layers)) == (pattern, len(pattern))


def test_a_checkpoint_exports_the_layers_of_an_overridden_depth(tmp_path):
    config = CONFIG | {"hybrid_override_pattern": "M-", "num_hidden_layers": 2}
    engine = make_engine(load(tmp_path, config, num_hidden_layers=3))
    jengine.save_checkpoint(tmp_path / "checkpoint", engine, engine.init())
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "export")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert theirs.config.hybrid_override_pattern == "M-M" and not any(report.values())


def test_an_adapter_on_the_linears_and_the_experts_matches_peft(base, tmp_path):
    targets = ["in_proj", "q_proj", "shared_experts.up_proj", "fc2_latent_proj"]
    experts = ["experts.up_proj", "experts.down_proj"]
    adapter = save_random_adapter(base, tmp_path / "start", target_modules=targets, target_parameters=experts)
    engine = make_engine(jengine.load_model(base, lora=adapter), optax.sgd(1.0), max_grad_norm=None, donate=False)
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    assert_exports_score_alike(engine, engine.optim_step(state)[0], tmp_path)
    assert_moved_by_pefts_gradient(base, adapter, tmp_path / "adapter", DATUMS)


def test_an_adapter_made_on_the_published_code_is_read(base, tmp_path):
    file = save_random_adapter(base, tmp_path, target_modules=["in_proj"]) / "adapter_model.safetensors"
    expected = jengine.load_model(base, lora=tmp_path).preset
    save_file({name.replace(".model.layers", ".backbone.layers"): x for name, x in load_file(file).items()}, file)
    assert all(".backbone." in name for name in load_file(file))
    assert_matches(jengine.load_model(base, lora=tmp_path).preset, expected, 0)


def test_the_projection_that_peft_refuses_is_adapted_only_if_named(base):
    def adapted(**settings):
        adapters = jengine.load_model(base, lora=jengine.Lora(**settings)).architecture.tuning.adapters
        return {name.split(".")[-2] for name in adapters if ".layers.0." in name}

    assert (adapted(), adapted(targets=["all-linear", "out_proj"])) == ({"in_proj"}, {"in_proj", "out_proj"})


def test_greedy_samples_of_prompts_of_many_lengths_equal_transformers(base):
    engine = make_engine(jengine.load_model(base))
    assert_greedy_equals_transformers(engine, engine.init())


def test_bfloat16_is_no_further_from_float32_than_transformers_bfloat16(tmp_path):
    folder = save_random_model(tmp_path, "nemotron_h", **NEMOTRON | {"hybrid_override_pattern": "*M-"})
    engine = make_engine(jengine.load_model(folder, dtype="bfloat16"))
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    exact, theirs = score(folder, DATUMS)[1], score(folder, DATUMS, change=lambda model: model.bfloat16())[1]
    assert rms_error(engine.gradients(state), exact) < rms_error(theirs, exact)


@pytest.mark.meshes
def test_the_blocks_pass_check_family(base):
    """Together these meshes have every axis, both context strategies and every recomputation."""
    meshes = [{"context": 2, "data": 2, "expert": 2}, {"pipeline": 2, "replica": 2}, {"context": 2, "tensor": 2}]
    check_family(base, meshes=meshes)


@pytest.mark.meshes
def test_fp8_matches_one_datum_at_a_time(tmp_path):
    wide = {"hybrid_override_pattern": "ME", "num_hidden_layers": 2, "n_groups": 2, "mamba_num_heads": 16}
    wide |= {"ssm_state_size": 8}
    folder = write_model(tmp_path, CONFIG | wide | {"moe_latent_size": 16, "moe_shared_expert_intermediate_size": 48})
    assert "model.layers.0.mixer.in_proj.weight" in jengine.load_model(folder, fp8="delayed").architecture.casts
    assert_fp8_matches_one_datum_at_a_time(folder, {"context": 2})


@pytest.mark.meshes
def test_a_checkpoint_goes_on_under_another_mesh(base, tmp_path):
    assert_continues(save_in_a_window(jengine.load_model(base), tmp_path), {})


def test_the_flop_count_knows_each_kind_of_layer(base):
    flops = jengine.load_model(base).architecture.flops_per_token
    # The gate, x, B, C and the step; the convolution; the output; two passes over the state.
    mamba = 32 * (24 + 24 + 30 + 30 + 6) + 84 * 4 + 24 * 32 + 2 * 6 * 10 * 4
    experts = 32 * 4 + 2 * 32 * 16 + 3 * 2 * 16 * 12 + 2 * 32 * 20
    assert flops(0) == 6 * (mamba + experts + 32 * (32 + 16 + 16 + 32) + 2 * 32 * 45 + 32 * 263)
    assert flops(10) - flops(0) == 6 * 10 * 2 * 32


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hybrid_override_pattern": "MX"}, "hybrid_override_pattern: expected one of M, E"),
        ({"hybrid_override_pattern": ""}, "hybrid_override_pattern: expected"),
        (
            {"hybrid_override_pattern": "M" * 2000, "num_hidden_layers": None},
            "num_hidden_layers: expected at most 1,024",
        ),
        ({"num_hidden_layers": 6}, "num_hidden_layers: expected the 4 layers of 'ME"),
        ({"hidden_dropout": 0.1}, "hidden_dropout: only 0"),
        ({"layers_block_type": ["mamba", ["moe"]]}, "layers_block_type: expected a list of 'moe'"),
        ({"n_groups": 4}, "n_groups: expected a divisor of mamba_num_heads=6"),
        ({"mamba_d_conv": 100}, "conv_kernel: expected at most 64"),
        ({"time_step_limit": [0.2, 0.1]}, "time_step_limit: expected a lower and an upper"),
        ({"time_step_limit": [0, "inf"]}, "time_step_limit: expected"),
        ({"time_step_limit": 5}, "time_step_limit: expected"),
        ({"moe_latent_size": 0}, "moe_latent_size: expected an integer"),
        ({"mlp_hidden_act": "silu"}, "mlp_hidden_act: only 'relu2'"),
        ({"sliding_window": 8}, "sliding_window: only None"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings: only False"),
    ],
)
def test_a_setting_that_the_layers_do_not_implement_is_refused(tmp_path, settings, message):
    with pytest.raises(jengine.ConfigError, match=message):
        load(tmp_path, CONFIG | settings)
