"""Qwen3.5, Qwen3-Next and Qwen3-VL with experts. tests/test_families.py has their text models against transformers."""

import json

import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import jengine
from jengine.cli.main import main
from jengine.testing import check_family
from resharding import assert_continues, save_in_a_window, write_model
from support import (
    FP8_FLIPS,
    HYBRID,
    SHARED_EXPERT,
    TINY,
    assert_matches,
    chat,
    logprobs_by_datum,
    make_engine,
    make_mesh,
    one_at_a_time,
    random_datums,
    rms_error,
    write_config,
    write_rows,
    write_tokenizer,
)
from test_families import YARN, tensor_shapes
from test_lora import FUSED, assert_exports_score_alike, assert_moved_by_pefts_gradient, save_random_adapter
from test_sampling import assert_greedy_equals_transformers
from transformers_reference import load, save_random_model, score
from vision_support import TINY_QWEN3_5, TINY_QWEN3_5_MOE, TINY_QWEN3_VL_MOE, qwen_datum

TEXT = TINY | HYBRID | {"model_type": "qwen3_5_text"}
DATUMS = random_datums(0, [5, 1, 64, 33, 2, 40])
# The second is longer than a chunk.
WITH_IMAGES = [qwen_datum(0, 4), qwen_datum(1, 25, (2, 10), (8, 4)), qwen_datum(2, 1, (4, 6))]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("text"), "qwen3_5_text", **HYBRID)


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("config", [TINY_QWEN3_5, TINY_QWEN3_5_MOE, TINY_QWEN3_VL_MOE], ids=lambda x: x["model_type"])
def test_with_images_gradients_and_exports_match_transformers(tmp_path, config):
    """The experts are stored as published: Qwen3.5's fused, and Qwen3-VL's fused and transposed."""
    fused = config["model_type"] == "qwen3_5_moe"
    source = save_random_model(tmp_path / "source", **config, fused=fused)
    if config is TINY_QWEN3_VL_MOE:
        gate_up = "model.language_model.layers.1.mlp.experts.gate_up_proj"
        rewrite(source, lambda held: {name: transposed(name, x) for name, x in held.items()})
        assert tensor_shapes(source)[gate_up] == (4, 32, 24)
    engine = make_engine(jengine.load_model(source), optax.sgd(0.5), {"data": 2})
    logprobs, gradients = score(source, WITH_IMAGES, fused=True)
    state, result = engine.forward_backward(engine.init(), WITH_IMAGES)
    assert_matches(logprobs_by_datum(result.outputs), logprobs, 1e-4)
    if config is TINY_QWEN3_VL_MOE:
        gradients = {name: transposed(name, x) for name, x in gradients.items()}
    assert_matches(engine.gradients(state), gradients, 1e-4)
    assert_both_exports_match_transformers(engine, state, WITH_IMAGES, tmp_path)


def assert_both_exports_match_transformers(engine, state, datums, tmp_path):
    """After a step: the engine's own export, and that of its checkpoint."""
    state, _ = engine.optim_step(state)
    jengine.export_model(tmp_path / "tuned", engine, state)
    jengine.save_checkpoint(tmp_path / "saved", engine, state)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "later")]) == 0
    after = logprobs_by_datum(engine.forward_backward(state, datums)[1].outputs)
    for folder in (tmp_path / "tuned", tmp_path / "later"):
        assert tensor_shapes(folder) == tensor_shapes(engine.model.folder)
        assert_matches(after, score(folder, datums, backward=False)[0], 1e-4)


def transposed(name, x):
    """[expert, out, in] becomes [expert, in, out], whichever way transformers saved it."""
    out_first = ".experts." in name and x.shape[1 if name.endswith("down_proj") else 2] == 32
    return x.swapaxes(1, 2).copy() if out_first else x


def test_qwen3_vls_experts_are_read_either_way_round_and_a_matrix_at_a_time(tmp_path):
    """Each device reads its own slice, and `apply` takes the weights as the files have them."""
    found = []
    for spelling in range(3):
        folder = write_model(tmp_path / str(spelling), TINY_QWEN3_VL_MOE, spelling)
        model = jengine.load_model(folder)
        name = "model.language_model.layers.1.mlp.experts.down_proj"
        whole = model.from_stored(load_file(folder / "model.safetensors"), [name])[name]
        part = slice(1, 3), slice(8, 32), slice(2, 5)
        np.testing.assert_array_equal(model.source.read(name, part), whole[part])
        found.append(model.source.read(name, ()))
        engine = make_engine(model)
        jengine.save_checkpoint(tmp_path / "saved", engine, engine.init())
        assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 0
        assert tensor_shapes(tmp_path / "out") == tensor_shapes(folder)
    assert found[0].shape == (4, 32, 12) and all(np.array_equal(x, found[0]) for x in found)


def test_a_language_model_that_transformers_took_out_of_a_whole_one_keeps_its_names(tmp_path):
    whole = save_random_model(tmp_path / "whole", **TINY_QWEN3_5_MOE)
    transformers.AutoModelForCausalLM.from_pretrained(whole).save_pretrained(alone := tmp_path / "alone")
    assert "model.language_model.norm.weight" in tensor_shapes(alone)
    engine = make_engine(jengine.load_model(alone))
    assert engine.model.config["model_type"] == "qwen3_5_moe_text"
    jengine.export_model(tmp_path / "again", engine, engine.init())
    expected, found = (load_file(folder / "model.safetensors") for folder in (alone, tmp_path / "again"))
    assert_matches(found, expected, 0)


def test_the_language_model_alone_takes_an_exports_type_and_gives_an_adapter(tmp_path):
    whole = save_random_model(tmp_path / "whole", **TINY_QWEN3_5)
    config = json.loads((whole / "config.json").read_text())
    as_published = {"dtype": "bfloat16", "tie_word_embeddings": True}
    write_config(whole, config | {"text_config": config["text_config"] | as_published})
    alone = transformers.AutoModelForCausalLM.from_pretrained(whole, dtype=torch.float32)
    settings = peft.LoraConfig(target_modules=["in_proj_qkv", "q_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(alone, settings)).save_pretrained(tmp_path / "adapter")
    engine = make_engine(jengine.load_model(whole, lora=tmp_path / "adapter"))
    jengine.export_model(tmp_path / "merged", engine, engine.init())
    merged, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.arange(20)[None]
    assert merged.dtype == torch.float32
    assert_matches(*({"logits": model(ids).logits.detach().numpy()} for model in (merged, adapted)), 1e-4)


def test_an_override_wins_over_the_keys_that_repeat_it(text):
    def tensors(**overrides):
        return jengine.load_model(text, pretrained=False, **overrides).architecture.tensors

    assert "model.layers.0.linear_attn.A_log" in tensors()
    assert "model.layers.0.self_attn.q_proj.weight" in tensors(full_attention_interval=1)
    with pytest.raises(jengine.ConfigError, match="partial_rotary_factor: .* got 0.2"):
        tensors(partial_rotary_factor=0.2)
    with pytest.raises(jengine.ConfigError, match="layer_types"):
        tensors(num_hidden_layers=1, layer_types=["linear_attention", "full_attention"])


def test_overrides_keep_the_rotated_share_and_the_pattern_of_layers(text, tmp_path):
    yarn = YARN | {"original_max_position_embeddings": 16}
    engine = make_engine(jengine.load_model(text, rope_scaling=yarn))
    state = engine.init()
    jengine.export_model(tmp_path, engine, state)
    assert load(tmp_path).model.rotary_emb.inv_freq.shape == (4,)
    found = logprobs_by_datum(engine.forward(state, DATUMS).outputs)
    assert_matches(found, score(tmp_path, DATUMS, backward=False)[0], 1e-4)
    deeper = jengine.load_model(text, pretrained=False, num_hidden_layers=3)
    assert deeper.config["layer_types"] == ["linear_attention", "full_attention", "linear_attention"]


def test_an_adapter_on_every_linear_and_the_experts_matches_peft(tmp_path):
    base = save_random_model(tmp_path / "base", "qwen3_next", **HYBRID | SHARED_EXPERT)
    targets = ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "shared_expert.up_proj", "shared_expert_gate"]
    adapter = save_random_adapter(base, tmp_path / "start", target_modules=targets, target_parameters=FUSED)
    engine = make_engine(jengine.load_model(base, lora=adapter), optax.sgd(1.0), max_grad_norm=None, donate=False)
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    assert_exports_score_alike(engine, engine.optim_step(state)[0], tmp_path)
    assert_moved_by_pefts_gradient(base, adapter, tmp_path / "adapter", DATUMS)


def test_greedy_samples_of_prompts_of_many_lengths_equal_transformers(text):
    engine = make_engine(jengine.load_model(text))
    assert_greedy_equals_transformers(engine, engine.init())


def test_bfloat16_is_no_further_from_float32_than_transformers_bfloat16(text):
    engine = make_engine(jengine.load_model(text, dtype="bfloat16"))
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    exact, theirs = score(text, DATUMS)[1], score(text, DATUMS, change=lambda model: model.bfloat16())[1]
    assert rms_error(engine.gradients(state), exact) < rms_error(theirs, exact)


@pytest.mark.meshes
def test_the_blocks_pass_check_family(tmp_path):
    """Together these meshes have every axis, both context strategies and every recomputation."""
    folder = save_random_model(tmp_path, "qwen3_5_moe_text", **HYBRID | SHARED_EXPERT | {"router_aux_loss_coef": 0.1})
    meshes = [{"context": 2, "data": 2, "expert": 2}, {"pipeline": 2, "replica": 2}]
    meshes += [{"context": 2, "tensor": 2, "pipeline": 2}]
    check_family(folder, meshes=meshes)


@pytest.mark.meshes
def test_fp8_leaves_the_decay_alone_and_matches_one_datum_at_a_time(tmp_path):
    wide = {"linear_num_key_heads": 4, "linear_num_value_heads": 16, "intermediate_size": 48, "initializer_range": 0.05}
    model = jengine.load_model(write_model(tmp_path, TEXT | wide), fp8="delayed")
    narrow = {name.split(".")[-2] for name in model.architecture.casts if "linear_attn" in name}
    assert narrow == {"in_proj_qkv", "in_proj_z", "out_proj"}
    alone, engine = make_engine(model, donate=False, microbatch_tokens=64), make_engine(model, mesh={"context": 2})
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    assert_matches(engine.gradients(state), one_at_a_time(alone, alone.init(), DATUMS)[0], FP8_FLIPS)


@pytest.mark.meshes
def test_a_checkpoint_goes_on_under_another_mesh(text, tmp_path):
    assert_continues(save_in_a_window(jengine.load_model(text), tmp_path), {})


def test_a_run_with_muon_learns_and_exports_the_predictor_that_vllm_needs(tmp_path, monkeypatch):
    source = write_tokenizer(write_model(tmp_path / "source", TEXT | {"mtp_num_hidden_layers": 1}))
    predictor = np.arange(64, dtype=np.float32).reshape(8, 8)
    rewrite(source, lambda held: held | {"mtp.fc.weight": predictor})
    monkeypatch.setattr("jengine.recipes.setup.make_mesh", lambda **_: make_mesh())
    rows = write_rows(tmp_path / "rows.jsonl", [chat("Hi", "Hello")] * 8)
    settings = {"optimizer": {"name": "muon", "learning_rate": 0.02}, "train": {"batch_size": 2, "epochs": 1}}
    jengine.train({"model.name": source, "data.train": rows, "output_dir": (run := tmp_path / "run"), **settings})
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] - 1
    np.testing.assert_array_equal(load_file(run / "model/model.safetensors")["mtp.fc.weight"], predictor)
    assert json.loads((run / "model/config.json").read_text())["mtp_num_hidden_layers"] == 1


@pytest.mark.parametrize(
    "model_type", ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next", "qwen3_vl_moe"]
)
def test_a_config_that_gives_no_size_has_transformers_tensors(tmp_path, model_type):
    """The defaults are real models' sizes: Qwen3.5-9B, Qwen3.5-35B-A3B and Qwen3-Next-80B-A3B."""
    width = {"qwen3_5": 4096, "qwen3_5_moe": 2048, "qwen3_vl_moe": 2048}.get(model_type)
    given = {"vision_config": {"out_hidden_size": width}} if width else {}
    ours = jengine.load_model(write_config(tmp_path, {"model_type": model_type, **given}), pretrained=False)
    kind = transformers.AutoModelForImageTextToText if width else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        theirs = kind.from_config(transformers.AutoConfig.for_model(model_type, **given))
    shapes = {name: spec.shape for name, spec in ours.architecture.tensors.items()}
    assert shapes == {name: tuple(x.shape) for name, x in theirs.named_parameters()}


def test_the_flop_count_has_attention_in_one_layer_and_the_state_in_the_other(text):
    flops = jengine.load_model(text).architecture.flops_per_token
    # Queries, keys, values, gates, the decay and beta; the convolution; the output; three passes over the state.
    deltanet = 32 * (24 + 24 + 24 + 24 + 6 + 6) + 72 * 4 + 24 * 32 + 3 * 6 * 8 * 4
    attention = 32 * (2 * 64 + 32 + 32) + 64 * 32
    assert flops(0) == 6 * (deltanet + attention + 2 * 3 * 32 * 45 + 32 * 263)
    assert flops(10) - flops(0) == 6 * 10 * 2 * 64


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"linear_num_key_heads": 4}, "linear_num_key_heads: expected a divisor of linear_num_value_heads=6"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim: expected an integer of at least 1"),
        ({"linear_conv_kernel_dim": 10**6}, "linear_conv_kernel_dim: expected at most 64"),
        ({"layer_types": ["linear_attention", "mamba"]}, "layer_types: expected 'linear_attention' or 'full_att"),
        ({"layer_types": None, "full_attention_interval": 0}, "full_attention_interval: expected an integer"),
        ({"rope_parameters": {"partial_rotary_factor": 0.2}}, "partial_rotary_factor: expected a share .* even"),
        ({"rope_parameters": {"partial_rotary_factor": 1e308}}, "partial_rotary_factor: expected a share"),
        ({"rope_parameters": {"partial_rotary_factor": "all"}}, "partial_rotary_factor: expected"),
        ({"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved: only True"),
        ({"attn_output_gate": False}, "attn_output_gate: only True"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type: only 'silu'"),
        ({"model_type": "qwen3_5_moe_text", "norm_topk_prob": False}, "norm_topk_prob: only True"),
        ({"model_type": "qwen3_5_moe_text", "mlp_only_layers": [0]}, r"mlp_only_layers: only \[\]"),
        ({"model_type": "qwen3_next", "shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size"),
    ],
)
def test_a_setting_that_the_layers_do_not_implement_is_refused(tmp_path, settings, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(write_config(tmp_path, TEXT | settings), pretrained=False)
