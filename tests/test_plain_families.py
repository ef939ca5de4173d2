"""Families with plain or latent attention. tests/test_families.py has each of them against transformers."""

import importlib
import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import jengine
from jengine.testing import check_family
from resharding import write_model
from support import (
    DEEPSEEK,
    MINISTRAL3,
    OLMO3,
    PHI3,
    TINY,
    assert_matches,
    logprobs_by_datum,
    make_engine,
    random_datums,
    write_config,
)
from test_families import CASES, assert_agrees_with_transformers
from test_gemma import assert_fp8_matches_one_datum_at_a_time
from test_hybrid import assert_both_exports_match_transformers, rewrite
from test_lora import FUSED, assert_exports_score_alike, assert_moved_by_pefts_gradient, save_random_adapter
from test_sampling import assert_rescored_alike
from transformers_reference import load, save_random_model, score

DATUMS = random_datums(0, [5, 1, 64, 33, 2, 40])
PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
PIXTRAL |= {"num_attention_heads": 2, "head_dim": 8, "image_size": 8, "patch_size": 2}


def save_case(folder, case):
    family, settings = CASES[case]
    return save_random_model(folder, family, **settings)


def save_mistral3(folder, text, *, tied=False, **settings):
    text = TINY | text | {"tie_word_embeddings": tied}
    both = {"text_config": text, "vision_config": PIXTRAL, "tie_word_embeddings": tied}
    return save_random_model(folder, "mistral3", **both, **settings)


@pytest.mark.meshes
@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("phi3", {"context": 2, "tensor": 2}),
        ("olmo3", {"pipeline": 2, "tensor": 2}),
        ("ministral3", {"context": 2, "tensor": 2}),
    ],
)
def test_the_blocks_pass_check_family(tmp_path, case, mesh):
    check_family(save_case(tmp_path, case), meshes=[mesh])


@pytest.mark.meshes
def test_fp8_on_fused_projections_matches_one_datum_at_a_time(tmp_path):
    config = TINY | PHI3 | {"model_type": "phi3", "intermediate_size": 48}
    assert_fp8_matches_one_datum_at_a_time(write_model(tmp_path, config), {"data": 2})


@pytest.mark.parametrize(
    ("text", "tied", "fused"),
    [(MINISTRAL3 | {"model_type": "ministral3"}, True, False), ({"model_type": "mistral"}, False, True)],
    ids=["ministral3-as-published", "mistral-as-transformers-holds-it"],
)
def test_mistral3_trains_on_text_and_its_tower_reaches_both_exports(tmp_path, text, tied, fused):
    source = save_mistral3(tmp_path / "source", text, tied=tied, fused=fused)
    before = load_file(source / "model.safetensors")
    assert ("language_model.model.norm.weight" in before) != fused
    config = json.loads((source / "config.json").read_text())
    del config["text_config"]["pad_token_id"]  # As published. Each type then has its own default.
    write_config(source, config)
    datums = [*DATUMS, jengine.Datum.from_tokens([1, 11, 5, 11, 2])]
    engine = make_engine(jengine.load_model(source), optax.sgd(0.5))
    state, _ = assert_agrees_with_transformers(engine, datums, fused=fused)
    tower = before.keys() - engine.gradients(state).keys()
    assert_both_exports_match_transformers(engine, state, datums, tmp_path)
    after = load_file(tmp_path / "later/model.safetensors")
    for name in tower:
        np.testing.assert_array_equal(after[name], before[name], strict=True)
    with pytest.raises(jengine.DatumError, match="takes only 'input_ids', got 'pixel_values'"):
        engine.collate([jengine.Datum({"input_ids": [1], "pixel_values": [[0.0]]}, {"weights": [1]})])


def test_mistral3s_stored_sizes_survive_an_override_of_its_language_models_type(tmp_path):
    write_config(tmp_path, {"model_type": "mistral3", "text_config": TINY | MINISTRAL3 | {"model_type": "ministral3"}})
    model = jengine.load_model(tmp_path, pretrained=False, text_config={"model_type": "ministral3"})
    assert (len(model.architecture.layers), model.architecture.sizes.vocab_size) == (2, TINY["vocab_size"])


def test_ministral3_in_fp8_as_published_is_decoded(tmp_path):
    source = save_mistral3(tmp_path, MINISTRAL3 | {"model_type": "ministral3"})
    held = load_file(source / "model.safetensors")
    linears = [name for name in held if name.startswith("language_model") and name.endswith("_proj.weight")]
    narrow = {name: (64 * held[name]).astype(jnp.float8_e4m3fn) for name in linears}
    rewrite(source, lambda _: held | {name: x.astype(np.float32) / 64 for name, x in narrow.items()})
    expected = score(source, DATUMS, backward=False)[0]
    for name in linears:
        held[f"{name}_scale_inv"] = np.array(1 / 64, jnp.bfloat16)
        held[name.replace(".weight", ".activation_scale")] = np.array(0.3, jnp.bfloat16)
    save_file(held | narrow, source / "model.safetensors")
    quantised = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    write_config(source, json.loads((source / "config.json").read_text()) | {"quantization_config": quantised})
    engine = make_engine(jengine.load_model(source))
    assert_matches(logprobs_by_datum(engine.forward(engine.init(), DATUMS).outputs), expected, 1e-4)


@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ("phi3", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": FUSED}),
        ("mistral3", {"target_modules": r".*language_model.*\.(q|down)_proj"}),
    ],
)
def test_an_adapter_goes_to_and_from_peft(tmp_path, case, targets):
    base = tmp_path / "base"
    save_mistral3(base, {"model_type": "mistral"}) if case == "mistral3" else save_case(base, case)
    adapter = save_random_adapter(base, tmp_path / "start", **targets)
    engine = make_engine(jengine.load_model(base, lora=adapter), optax.sgd(1.0), max_grad_norm=None, donate=False)
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    assert_exports_score_alike(engine, engine.optim_step(state)[0], tmp_path)
    assert_moved_by_pefts_gradient(base, adapter, tmp_path / "adapter", DATUMS)


def test_longrope_goes_by_a_datums_own_length_when_padded_and_when_sampled(tmp_path):
    engine = make_engine(jengine.load_model(save_case(tmp_path, "phi3")), packing=False)
    state, datums = engine.init(), random_datums(0, [33, 34, 5])
    found = logprobs_by_datum(engine.forward(state, datums).outputs)
    assert_matches(found, score(tmp_path, datums, backward=False)[0], 1e-4)
    # The first one's Datum has 33 tokens, since the last sampled token is no input.
    completions = jengine.sample(engine, state, [[7] * 26, [9] * 34], max_tokens=8, stop_tokens=[])
    assert_rescored_alike(engine, state, completions, 1.0)
    for length, most in ((27, 7), (33, 1)):
        with pytest.raises(jengine.DatumError, match=rf"prompts\[1\]: .* over 33 tokens .* set max_tokens={most}$"):
            jengine.sample(engine, state, [[7], [9] * length], max_tokens=8)


@pytest.mark.parametrize(
    "model_type", ["ministral3", "glm4_moe", "glm4_moe_lite", "smollm3", "mixtral", "granite", "phi3", "olmo3"]
)
def test_a_config_that_gives_no_size_has_transformers_tensors_and_numbers(tmp_path, model_type):
    given = {"head_dim": 128} if model_type == "glm4_moe" else {}  # Its default heads do not divide its width.
    ours = jengine.load_model(write_config(tmp_path, {"model_type": model_type, **given}), pretrained=False)
    config = transformers.AutoConfig.for_model(model_type, **given)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: ours.architecture.tensors[name].shape for name in ours.architecture.trainable}
    assert shapes == {name: tuple(x.shape) for name, x in theirs.named_parameters()}
    defaults = importlib.import_module(f"jengine_models.{model_type}").DEFAULTS
    stated = {key: x for key, x in (config.to_dict() | config.rope_parameters).items() if key in defaults}
    known = {key: x for key, x in stated.items() if defaults[key] is not None and key not in given}
    assert {key: defaults[key] for key in known} == known


@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        ("smollm3", {"no_rope_layer_interval": 1}),
        ("smollm3", {"num_hidden_layers": 1}),
        ("glm4_moe_lite", {"num_hidden_layers": 3}),
        ("olmo3", {"rope_scaling": None}),
    ],
)
def test_an_override_of_what_transformers_saved_reaches_an_export(tmp_path, case, overrides):
    engine = make_engine(jengine.load_model(save_case(tmp_path / "source", case), pretrained=False, **overrides))
    jengine.export_model(tmp_path / "export", engine, state := engine.init())
    found = logprobs_by_datum(engine.forward(state, DATUMS).outputs)
    assert_matches(found, score(tmp_path / "export", DATUMS, backward=False)[0], 1e-4)
    config = load(tmp_path / "export").config
    if "no_rope_layer_interval" in overrides:
        assert config.no_rope_layers == [0, 0]
    if case == "olmo3":
        assert config.rope_parameters["full_attention"]["rope_type"] == "default"


def long_rope(**changes):
    return PHI3 | {"rope_scaling": PHI3["rope_scaling"] | changes}


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise: only 0"),
        ("mixtral", {"layer_types": ["full_attention"] * 2}, "layer_types: only None"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers: expected 0 or 1 for each of the 2 layers"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window"),
        ("glm4_moe_lite", DEEPSEEK | {"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types: expected 'dense' and"),
        ("glm4_moe_lite", DEEPSEEK | {"first_k_dense_replace": 0}, "first_k_dense_replace: only 1"),
        ("ministral3", {"rope_scaling": {"rope_type": "default"}}, "expected it to have llama_4_scaling_beta"),
        ("mistral3", {"text_config": {"model_type": "llama"}}, "text_config.model_type"),
        ("olmo3", OLMO3 | {"rope_theta": 1e4}, "rope_theta: only 500000"),
        ("olmo3", {"rope_parameters": {"sliding_attention": {"rope_theta": 1e4}}}, "rope_theta: only 500000"),
        ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop: only 0"),
        ("phi3", long_rope(type="yarn"), "rope_type"),
        ("phi3", long_rope(long_factor=[1.0]), "long_factor: expected a list of 3 numbers"),
        ("phi3", long_rope(short_factor=[1.0, 0, 1.0]), "short_factor"),
        ("phi3", long_rope(original_max_position_embeddings=64), "conflicting values: original_max.* 33, and 64"),
        ("phi3", long_rope(long_mscale=1.2), "longrope takes no 'long_mscale'"),
    ],
)
def test_a_setting_that_the_layers_do_not_implement_is_refused(tmp_path, model_type, settings, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(write_config(tmp_path, TINY | settings | {"model_type": model_type}), pretrained=False)
