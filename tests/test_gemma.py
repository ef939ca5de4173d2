"""Gemma 3 and Gemma 4. tests/test_families.py has their text models against transformers."""

import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import jengine
from jengine.planning.run import Run
from jengine.planning.traffic import traffic
from jengine.testing import check_family
from resharding import assert_continues, save_in_a_window, write_model
from support import (
    GEMMA4_MOE,
    GEMMA4_SHARED,
    TINY,
    assert_matches,
    logprobs_by_datum,
    make_engine,
    one_at_a_time,
    random_datums,
    rms_error,
    write_config,
)
from test_families import YARN
from test_hybrid import assert_both_exports_match_transformers, rewrite
from test_lora import assert_exports_score_alike, assert_moved_by_pefts_gradient, save_random_adapter
from test_sampling import assert_greedy_equals_transformers
from transformers_reference import save_random_model, score
from vision_support import (
    IMAGE,
    TINY_GEMMA3,
    TINY_GEMMA4_MOE,
    TINY_GEMMA4_SHARED,
    VIDEO,
    gemma3_datum,
    gemma4_datum,
    with_model_inputs,
)

DATUMS = random_datums(0, [5, 1, 64, 33, 2, 40])
PLAIN, LINEAR = {"rope_type": "default", "rope_theta": 50.0}, {"rope_type": "linear", "factor": 8.0}
SHARED = TINY | GEMMA4_SHARED | {"model_type": "gemma4_text"}


# The last two are an image and nothing else, so that two images touch across a Datum's edge.
TILES = [gemma3_datum(0, 4, 0), gemma3_datum(1, 7, 2), gemma3_datum(2, 0, 1), gemma3_datum(3, 0, 1)]
GRIDS = [
    gemma4_datum(0, 4),
    gemma4_datum(1, 9, (6, 15), (9, 3)),
    gemma4_datum(2, 0, (3, 6)),
    gemma4_datum(3, 0, (6, 6)),
]
WITH_IMAGES = {
    "gemma3": (TINY_GEMMA3, TILES),
    "gemma4-experts": (TINY_GEMMA4_MOE, GRIDS),
    "gemma4-shared": (TINY_GEMMA4_SHARED, GRIDS),
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("shared"), "gemma4_text", **GEMMA4_SHARED)


@pytest.mark.parametrize("case", WITH_IMAGES)
def test_with_images_gradients_and_exports_match_transformers(tmp_path, case):
    config, datums = WITH_IMAGES[case]
    source = save_random_model(tmp_path / "source", **config)
    engine = make_engine(jengine.load_model(source), optax.sgd(0.5))
    logprobs, gradients = score(source, datums)
    state, result = engine.forward_backward(engine.init(), datums)
    assert_matches(logprobs_by_datum(result.outputs), logprobs, 1e-4)
    assert_matches(engine.gradients(state), gradients, 1e-4)
    assert_both_exports_match_transformers(engine, state, datums, tmp_path)


@pytest.mark.meshes
@pytest.mark.parametrize(
    ("case", "meshes"),
    [
        ("gemma4-experts", [{"context": 2, "data": 2, "expert": 2}, {"context": 2, "tensor": 2, "replica": 2}]),
        ("gemma4-shared", [{"pipeline": 2, "context": 2, "tensor": 2}]),
    ],
)
def test_the_blocks_pass_check_family(tmp_path, case, meshes):
    """Images lie across context shards under both strategies, and a stage borrows the keys of the one before."""
    config, datums = WITH_IMAGES[case]
    check_family(save_random_model(tmp_path, **config), datums=datums[:3], meshes=meshes)


@pytest.mark.parametrize("prefix", ["vision_tower.vision_model.", "model.vision_tower."])
def test_gemma3_keeps_the_names_that_its_files_have(tmp_path, prefix):
    """The first are the published ones. These files also hold the tied head, and SigLIP's own."""
    config = TINY_GEMMA3 | {"vision_config": TINY_GEMMA3["vision_config"] | {"vision_use_head": True}}
    source = save_random_model(tmp_path / "source", **config)
    rewrite(source, lambda held: {name.replace("vision_tower.", prefix): x for name, x in held.items()})
    expected, table = load_file(source / "model.safetensors"), "language_model.model.embed_tokens.weight"
    rewrite(source, lambda held: held | {"language_model.lm_head.weight": held[table].copy()})
    engine = make_engine(jengine.load_model(source))
    jengine.export_model(tmp_path / "again", engine, engine.init())
    assert_matches(load_file(tmp_path / "again/model.safetensors"), expected, 0)


def test_gemma4s_audio_tower_and_unused_key_projections_reach_the_export(tmp_path):
    """As published, all is bfloat16, and the towers' limits have no axis."""
    source = save_random_model(tmp_path / "source", **TINY_GEMMA4_SHARED, dtype=torch.bfloat16)
    names = "audio_tower.layers.0.input_min", "embed_audio.w", "language_model.layers.3.self_attn.k_norm.weight"
    rewrite(source, lambda held: held | {f"model.{name}": np.array(-2.5, jnp.bfloat16) for name in names})
    engine = make_engine(jengine.load_model(source))
    jengine.export_model(tmp_path / "again", engine, engine.init())
    found, expected = (load_file(folder / "model.safetensors") for folder in (tmp_path / "again", source))
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("gemma3", {"target_modules": ["q_proj", "down_proj"]}),
        (
            "gemma4-experts",
            {"target_modules": r".*language_model.*k_proj", "target_parameters": ["gate_up_proj", "experts.down_proj"]},
        ),
    ],
)
def test_an_adapter_goes_to_and_from_peft(tmp_path, case, settings):
    config, datums = WITH_IMAGES[case]
    base = save_random_model(tmp_path / "base", **config)
    adapter = save_random_adapter(base, tmp_path / "start", **settings)
    engine = make_engine(jengine.load_model(base, lora=adapter), optax.sgd(1.0), max_grad_norm=None, donate=False)
    state, _ = engine.forward_backward(engine.init(), datums)
    jengine.export_adapter(tmp_path / "adapter", engine, engine.optim_step(state)[0])
    assert_moved_by_pefts_gradient(base, adapter, tmp_path / "adapter", datums)


def test_an_adapter_on_the_scaled_and_tied_tables_exports_what_it_trained(shared, tmp_path):
    lora = jengine.Lora(rank=2, targets=["embed_tokens", "lm_head", "per_layer_model_projection"], tokens=[5])
    engine = make_engine(jengine.load_model(shared, lora=lora), optax.sgd(1.0), donate=False)
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    assert_exports_score_alike(engine, engine.optim_step(state)[0], tmp_path)


def test_greedy_samples_with_borrowed_keys_equal_transformers(shared):
    engine = make_engine(jengine.load_model(shared))
    assert_greedy_equals_transformers(engine, engine.init())


def test_bfloat16_is_about_as_close_to_float32_as_transformers_bfloat16(shared):
    engine = make_engine(jengine.load_model(shared, dtype="bfloat16"))
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    exact, theirs = score(shared, DATUMS)[1], score(shared, DATUMS, change=lambda model: model.bfloat16())[1]
    assert rms_error(engine.gradients(state), exact) < 1.2 * rms_error(theirs, exact)


@pytest.mark.meshes
def test_fp8_matches_one_datum_at_a_time(tmp_path):
    wide = {"intermediate_size": 48, "hidden_size_per_layer_input": 16, "initializer_range": 0.05}
    assert_fp8_matches_one_datum_at_a_time(write_model(tmp_path, SHARED | wide), {"data": 2})


def assert_fp8_matches_one_datum_at_a_time(folder, mesh):
    """A value may round to its FP8 neighbour, which these layers magnify. In most short batches none does."""
    model, errors = jengine.load_model(folder, fp8="delayed"), []
    alone, engine = (make_engine(model, mesh=x, donate=False, microbatch_tokens=32) for x in ({}, mesh))
    starts = alone.init(), engine.init()
    for seed in range(7):
        datums = random_datums(seed, [5, 1, 22])
        state, _ = engine.forward_backward(starts[1], datums)
        errors.append(rms_error(engine.gradients(state), one_at_a_time(alone, starts[0], datums)[0]))
    assert np.median(errors) < 1e-5, errors


@pytest.mark.meshes
def test_a_checkpoint_goes_on_under_another_mesh(shared, tmp_path):
    assert_continues(save_in_a_window(jengine.load_model(shared), tmp_path), {})


@pytest.mark.parametrize("model_type", ["gemma3", "gemma3_text", "gemma4", "gemma4_text", "gpt_oss"])
def test_a_config_that_gives_no_size_has_transformers_tensors(tmp_path, model_type):
    given = {"gemma3": {"vision_use_head": False, "image_size": 256}, "gemma4": {}}.get(model_type)
    given = {} if given is None else {"vision_config": given}
    ours = jengine.load_model(write_config(tmp_path, {"model_type": model_type, **given}), pretrained=False)
    kind = transformers.AutoModelForImageTextToText if given else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        theirs = kind.from_config(transformers.AutoConfig.for_model(model_type, **given))
    expected = {name: sorted(x.shape) for name, x in theirs.state_dict().items()}
    shapes = {name: sorted(spec.shape) for name, spec in ours.architecture.tensors.items()}
    assert (
        shapes | {name: expected[name] for name in ours.architecture.checkpoint.aliases.keys() & expected} == expected
    )


@pytest.mark.parametrize(
    ("model_type", "published"),
    [
        ("gemma4_text", GEMMA4_MOE | {"layer_types": ["full_attention", "sliding_attention"]}),
        (
            "gemma3_text",
            {"sliding_window": 9, "sliding_window_pattern": 2, "rope_theta": 50.0, "rope_local_base_freq": 7.0}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
    ],
)
def test_the_published_keys_mean_what_transformers_saves_for_them(tmp_path, model_type, published):
    source = save_random_model(tmp_path, model_type, **json.loads(json.dumps(published)))
    expected = score(source, DATUMS[2:3], backward=False)[0][0]
    write_config(source, TINY | published | {"model_type": model_type})
    model, datum = jengine.load_model(source), DATUMS[2]
    logits = jengine.apply(model, load_file(source / "model.safetensors"), datum.model_inputs["input_ids"])
    found = -optax.softmax_cross_entropy_with_integer_labels(logits, datum.loss_fn_inputs["target_tokens"])
    assert_matches({0: found}, {0: expected}, 1e-4)


@pytest.mark.parametrize(
    ("overrides", "full", "sliding"),
    [
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 1e6}, 1e4),
        ({"rope_theta": 50.0, "rope_local_base_freq": 7.0}, LINEAR | {"rope_theta": 50.0}, 7.0),
        ({"rope_parameters": {"sliding_attention": PLAIN}}, LINEAR | {"rope_theta": 1e6}, 50.0),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, LINEAR | {"factor": 2.0, "rope_theta": 1e6}, 1e4),
    ],
)
def test_an_override_of_gemma3s_rope_wins_over_what_transformers_saved(tmp_path, overrides, full, sliding):
    transformers.Gemma3TextConfig(rope_scaling=LINEAR).save_pretrained(tmp_path)
    model = jengine.load_model(tmp_path, pretrained=False, **overrides)
    exported = transformers.AutoConfig.from_pretrained(write_config(tmp_path, dict(model.config)))
    assert exported.rope_parameters == {"full_attention": full, "sliding_attention": PLAIN | {"rope_theta": sliding}}
    ropes = model.architecture.positional.ropes
    assert ropes["sliding_attention"].frequencies[64] == pytest.approx(sliding**-0.5)
    assert ropes["full_attention"].frequencies[64] == pytest.approx(full["rope_theta"] ** -0.5 / full.get("factor", 1))


def test_a_gemma4_that_transformers_saved_keeps_its_wide_heads_at_another_depth(shared, tmp_path):
    assert "per_layer_config" in json.loads((shared / "config.json").read_text())
    model = jengine.load_model(shared, pretrained=False, num_hidden_layers=6)
    exported = transformers.AutoConfig.from_pretrained(write_config(tmp_path, dict(model.config)))
    widths = [exported.per_layer_config[layer].head_dim for layer in range(6)]
    assert [spec.head_dim for spec in model.architecture.sizes.attention] == widths == [8, 16] * 3


def test_an_adapter_on_key_projections_that_are_not_run_loads_without_them(shared, tmp_path, caplog):
    file = save_random_adapter(shared, tmp_path, target_modules=["k_proj"]) / "adapter_model.safetensors"
    held = load_file(file)
    save_file(held | {name.replace(".0.", ".2."): x.copy() for name, x in held.items()}, file)
    assert len(jengine.load_model(shared, lora=tmp_path).preset) == len(held)
    assert "layers.2.self_attn.k_proj.lora_A" in caplog.text


def test_the_plan_counts_the_keys_and_inputs_that_pass_between_stages(shared):
    run = Run(jengine.load_model(shared), {"pipeline": 2}, 4, 64, 64)
    per_token = 4 * (32 + 2 * 2 * (8 + 16) + 4 * 6)  # Hidden states, keys and values of two kinds, and four inputs.
    assert traffic(run)["between stages"] == 2 * len(run.schedule.forward) * 64 * per_token


def test_the_flop_count_has_the_window_and_no_table(shared):
    flops = jengine.load_model(shared).architecture.flops_per_token
    # Queries and outputs in all four layers, keys and values in two; the MLPs; each layer's own input; the head.
    attention = 32 * (2 * 2 * (32 + 64) + 2 * (16 + 32))
    assert flops(0) == 6 * (attention + 3 * 32 * 45 * (2 + 4) + 4 * 3 * 32 * 6 + 32 * 263)
    assert flops(10) - flops(0) == 6 * 10 * 2 * 2 * (32 + 64)
    windowed = np.minimum(np.arange(100) + 0.5, 20).mean()
    assert flops(50) - flops(0) == pytest.approx(6 * 2 * 2 * (32 * windowed + 64 * 50))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers: expected a layer of each type before the last 3"),
        ({"num_kv_shared_layers": 9}, "num_kv_shared_layers: expected a layer of each type"),
        ({"vocab_size": 264}, "vocab_size: expected at most vocab_size_per_layer_input=263, .* <unused>"),
        ({"per_layer_config": {"1": {"head_dim": 16}}}, "per_layer_config: expected the same head_dim"),
        ({"per_layer_config": {n: {"sliding_window": 4} for n in "13"}}, "per_layer_config: expected the same"),
        (TINY_GEMMA4_MOE | {"vision_config": None}, "vision_config: expected a vision tower"),
        ({"global_head_dim": 15}, "head_dim: RoPE needs an even head size"),
        ({"enable_moe_block": True}, "num_experts: expected an integer"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "silu"}, "hidden_activation: only 'gelu_pytorch_tanh'"),
        ({"final_logit_softcapping": 0}, "final_logit_softcapping"),
        ({"rope_parameters": {"rope_theta": 5.0}}, "expected 'sliding_attention' to have rope_type, rope_theta"),
        ({"rope_parameters": {"sliding_attention": PLAIN}}, "expected 'full_attention' to have"),
        ({"rope_parameters": {"sliding_attention": PLAIN | {"rope_type": None}}}, "to have rope_type"),
        ({"rope_parameters": {"sliding_attention": PLAIN | YARN}}, "to have .* original_max_position_embeddings"),
        ({"rope_parameters": {"sliding_attention": PLAIN | {"rope_type": "dynamic"}}}, "rope_type: 'dynamic'"),
        ({"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": YARN}}, "to have the default RoPE"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping: only None"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention: only False"),
        ({"model_type": "gemma3_text", "rope_scaling": "linear"}, "rope_scaling: expected a dict"),
        (TINY_GEMMA3 | {"mm_tokens_per_image": 16}, "mm_tokens_per_image: expected the square of a divisor of 6"),
    ],
)
def test_a_setting_that_the_layers_do_not_implement_is_refused(tmp_path, settings, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(write_config(tmp_path, SHARED | settings), pretrained=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"image_position_ids": None}, "expected both of 'pixel_values' and 'image_position_ids'"),
        (lambda x: {"image_position_ids": x["image_position_ids"][0]}, r"shape \(images, patches, 2\)"),
        (lambda x: {"image_position_ids": x["image_position_ids"][..., ::-1]}, r"image 0's patches as \(x, y\)"),
        (lambda x: {"image_position_ids": x["image_position_ids"] * 0 - 1}, "image 0's patches"),
        (lambda x: {"pixel_values": x["pixel_values"][:, :80]}, r"pixel_values: expected floats of shape \(2, 90, 12"),
        (lambda x: {"input_ids": np.where(x["input_ids"] == IMAGE, 3, x["input_ids"])}, "expected 13 image placeh"),
        (lambda x: {"input_ids": np.r_[VIDEO, x["input_ids"][1:]]}, "no audio or video placeholder"),
    ],
)
def test_images_that_are_not_as_gemma4s_processor_gives_them_are_refused(tmp_path, change, message):
    engine = make_engine(jengine.load_model(write_config(tmp_path, TINY_GEMMA4_MOE), pretrained=False))
    with pytest.raises(jengine.DatumError, match=message):
        engine.collate([with_model_inputs(GRIDS[1], **change(GRIDS[1].model_inputs))])
