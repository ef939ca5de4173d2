"""load_model is strict, and says what is wrong."""

import http.server
import json
import logging
import os
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from safetensors.numpy import save_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import jengine
from jengine_models.layers.config import require_fixed
from support import DEEPSEEK, TINY, make_engine, write_config
from vision_support import TINY_QWEN3_VL

EMBEDDING = "model.embed_tokens.weight"
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.fixture
def tensors(engine, state):
    return engine.weights(state)


def load(folder, tensors, **overrides):
    save_file(tensors, write_config(folder, TINY) / "model.safetensors")
    return jengine.load_model(folder, **overrides)


def rope(folder, stored, **overrides):
    return jengine.load_model(
        write_config(folder, TINY | stored), pretrained=False, **overrides
    ).architecture.positional


@pytest.mark.quick
def test_bfloat16_weights_stream_into_float32_shards(tmp_path, tensors):
    narrow = {name: x.astype(jnp.bfloat16) for name, x in tensors.items()}
    engine = make_engine(load(tmp_path, narrow), mesh={"data": 4})
    state = engine.init()
    assert state.params[EMBEDDING].addressable_shards[0].data.shape == (263, 8)
    for name, x in engine.weights(state).items():
        np.testing.assert_array_equal(x, narrow[name].astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "lacks tensor.*'model.norm.weight'"),
        ({"model.extra.weight": np.ones(2, np.float32)}, "unused tensor.*'model.extra.weight'"),
        ({"model.norm.weight": np.ones(3, np.float32)}, r"'model.norm.weight'.*\(32,\).*\(3,\)"),
        ({"model.norm.weight": np.ones(32, np.int8)}, "'model.norm.weight'.*I8"),
        ({"lm_head.weight": np.ones((263, 32), np.float32)}, "ties 'lm_head.weight'.*differ"),
    ],
)
def test_a_checkpoint_that_does_not_fit_names_the_tensor(tmp_path, tensors, change, message):
    with pytest.raises(jengine.ConfigError, match=message):
        load(tmp_path, {name: x for name, x in (tensors | change).items() if x is not None})


def test_a_stored_copy_of_the_tied_head_and_rope_frequencies_are_accepted(tmp_path, tensors):
    extra = {"lm_head.weight": tensors[EMBEDDING].copy(), "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4)}
    assert load(tmp_path, tensors | extra).architecture.tensors.keys() == tensors.keys()


def test_missing_or_truncated_weight_files_are_named(tmp_path, tensors):
    with pytest.raises(jengine.ConfigError, match="no model.safetensors"):
        jengine.load_model(write_config(tmp_path, TINY))
    load(tmp_path, tensors)
    os.truncate(tmp_path / "model.safetensors", 5000)
    with pytest.raises(jengine.ConfigError, match="model.safetensors: cannot be read"):
        jengine.load_model(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"model_type": "gpt2"},
            "'gpt2' is not supported.*llama, ministral3, mistral, mistral3, mixtral, "
            "nemotron_h, olmo3, phi3, qwen2, qwen3",
        ),
        ({"hidden_act": "gelu"}, "hidden_act.*'gelu'"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types.*sliding_attention"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_key_value_heads": 3}, "num_key_value_heads.*divisor"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window: expected an integer of at least 1"),
        ({"model_type": "mistral", "layer_types": ["sliding_attention"]}, "for each of the 2 layers"),
        ({"model_type": "mistral", "sliding_window": None, "layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"layer_types": 3}, "layer_types.*got 3"),
        ({"max_position_embeddings": None}, "max_position_embeddings"),
        ({"pad_token_id": 10**11}, "pad_token_id: expected a token's id"),
        ({"hidden_size": "32"}, "hidden_size.*integer"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type.*'longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "linear RoPE: factor"),
        ({"rope_scaling": {"factor": 2.0}}, "default RoPE takes no 'factor'"),
        ({"rope_scaling": YARN | {"beta_fst": 2}}, "did you mean 'beta_fast'"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 2}}, "extrapolation_factor: only 1 is supported"),
        ({"rope_scaling": YARN | {"attn_factor": "big"}}, "attn_factor: only 1 is supported"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": YARN | {"type": "linear"}}, "conflicting.*yarn.*linear"),
        ({"rope_theta": 1e4, "rope_parameters": {"rope_theta": 1e6}}, "conflicting.*rope_theta"),
    ],
)
def test_an_unsupported_config_value_is_named(tmp_path, settings, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(write_config(tmp_path, TINY | settings), pretrained=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_hiden_layers": 1}, "did you mean 'num_hidden_layers'"),
        ({"dtype": "float16"}, "dtype: 'float16'"),
        ({"dtype": "bf16"}, "did you mean 'bfloat16'"),
        ({"fp8": "e4m3"}, "fp8"),
    ],
)
def test_a_bad_argument_is_named(tiny_folder, arguments, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(tiny_folder, pretrained=False, **arguments)


def test_both_rope_spellings_and_overrides_give_the_same_frequencies(tmp_path):
    old, new = {"rope_theta": 1e6}, {"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}}
    plain = 1e6 ** -np.array([0, 0.25, 0.5, 0.75])
    for found in (
        rope(tmp_path, old),
        rope(tmp_path, new),
        rope(tmp_path, {"rope_parameters": {"rope_theta": 5.0}}, rope_theta=1e6),
    ):
        np.testing.assert_allclose(found.frequencies, plain)
    for found in (
        rope(tmp_path, old | {"rope_scaling": {"type": "linear", "factor": 2}}),
        rope(tmp_path, {"rope_parameters": {"rope_theta": 1e6, "rope_type": "linear", "factor": 2}}),
        rope(tmp_path, new, rope_scaling={"type": "linear", "factor": 2}),
        rope(tmp_path, old, rope_parameters={"rope_type": "linear", "factor": 2}),
    ):
        np.testing.assert_allclose(found.frequencies, plain / 2)
    np.testing.assert_allclose(rope(tmp_path, new, rope_scaling=YARN).frequencies[[0, 3]], plain[[0, 3]] / [1, 4])


@pytest.mark.parametrize(
    ("scaling", "slowed", "axes"),
    [
        ({"rope_type": "linear", "factor": 2}, 2, [0, 1, 2, 0, 1, 2, 0, 0]),
        (None, 1, [0, 1, 2, 0, 1, 2, 0, 0]),
        ({"mrope_section": [6, 1, 1]}, 1, [0, 1, 2, 0, 0, 0, 0, 0]),
    ],
)
def test_a_new_scaling_keeps_the_mrope_section_unless_it_has_its_own(tmp_path, scaling, slowed, axes):
    folder = write_config(tmp_path, TINY_QWEN3_VL)
    found = jengine.load_model(folder, pretrained=False, text_config={"rope_scaling": scaling}).architecture.positional
    np.testing.assert_allclose(found.frequencies, 100 ** -(np.arange(8) / 8) / slowed)
    assert found.axes.tolist() == axes


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": YARN | {"original_max_position_embeddings": 64, "finetuned": True}},
        {"rope_scaling": YARN | {"original_max_position_embeddings": 64, "factor": None}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 64},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0, "original_max_position_embeddings": 64}},
    ],
    ids=["finetuned", "no-factor", "outer-length", "unread-length"],
)
def test_rare_rope_keys_are_read_as_in_transformers(tmp_path, settings):
    found = rope(tmp_path, settings | {"max_position_embeddings": 4096})
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
    np.testing.assert_allclose(found.frequencies, frequencies.numpy(), rtol=1e-6)
    assert found.amplitude == pytest.approx(amplitude)


def test_yarns_attn_factor_scales_the_amplitude_here_and_in_an_export(tmp_path, tensors):
    engine = make_engine(load(tmp_path / "base", tensors, rope_scaling=YARN | {"attn_factor": 0.5}))
    expected = 0.5 * (1 + 0.1 * np.log(4))
    assert engine.model.architecture.positional.amplitude == pytest.approx(expected)
    jengine.export_model(tmp_path / "tuned", engine, engine.init())
    config = transformers.AutoConfig.from_pretrained(tmp_path / "tuned")
    assert ROPE_INIT_FUNCTIONS["yarn"](config)[1] == pytest.approx(expected)
    assert jengine.load_model(tmp_path / "tuned").architecture.positional.amplitude == pytest.approx(expected)


def test_a_yarn_override_is_logged_and_its_export_has_the_longer_context(tmp_path, tensors, caplog):
    with caplog.at_level(logging.INFO, "jengine"):
        engine = make_engine(load(tmp_path / "base", tensors, rope_scaling=YARN))
    assert "YaRN stretches the context from 32768 to 131072 tokens" in caplog.text
    jengine.export_model(tmp_path / "tuned", engine, engine.init())
    config = transformers.AutoConfig.from_pretrained(tmp_path / "tuned")
    assert config.max_position_embeddings == 131072
    frequencies = ROPE_INIT_FUNCTIONS["yarn"](config)[0].numpy()
    np.testing.assert_allclose(engine.model.architecture.positional.frequencies, frequencies, rtol=1e-6)


def test_a_family_may_fix_a_key_to_a_list():
    require_fixed({"sizes": [1, 2]}, {"sizes": [1, 2]})
    with pytest.raises(jengine.ConfigError, match=r"sizes: only \[1, 2\] is supported, got \[3\]"):
        require_fixed({"sizes": [3]}, {"sizes": [1, 2]})


def test_swish_is_another_name_of_silu(tmp_path, tensors):
    found, expected = (load(tmp_path, tensors, hidden_act=name) for name in ("swish", "silu"))
    assert found.architecture.layers[0].blueprint == expected.architecture.layers[0].blueprint


def sizes_of(config):
    unread = ["rope_theta", *["num_key_value_heads", "head_dim"] * (config.get("model_type") == "deepseek_v3")]
    return [key for key, value in config.items() if type(value) is int and key not in unread]


@pytest.mark.parametrize(
    "config",
    [TINY | {"layer_types": ["full_attention"] * 2}, TINY | DEEPSEEK | {"model_type": "deepseek_v3"}, TINY_QWEN3_VL],
    ids=["dense", "experts", "vision"],
)
def test_every_absurd_size_is_refused(tmp_path, config):
    folder, sections = write_config(tmp_path, config), [key for key in config if key.endswith("_config")]
    for size in 10**8, 10**17, 10**400:
        changes = [{key: size} for key in sizes_of(config) if not key.endswith("_id")]
        changes += [{name: {key: size}} for name in sections for key in sizes_of(config[name])]
        # These fit in an index and take no memory on the host.
        free = ("'intermediate_size", "max_position_embeddings") if size == 10**8 else ()
        for change in (change for change in changes if not any(key in str(change) for key in free)):
            with pytest.raises(jengine.ConfigError, match="expected"):
                jengine.load_model(folder, pretrained=False, **change)


def test_sizes_that_are_absurd_only_together_are_refused(tmp_path):
    folder = write_config(tmp_path, TINY | DEEPSEEK | {"model_type": "deepseek_v3"})
    with pytest.raises(jengine.ConfigError, match="which no machine can hold"):
        jengine.load_model(folder, pretrained=False, hidden_size=2**24, intermediate_size=2**44)
    with pytest.raises(jengine.ConfigError, match="n_routed_experts: expected at most 131,072 in all"):
        jengine.load_model(folder, pretrained=False, n_routed_experts=2**16, num_hidden_layers=1000)


@pytest.mark.parametrize(("value", "name", "lora"), [(np.nan, "NaN", None), (-np.inf, "infinity", jengine.Lora(1))])
def test_a_weight_that_is_not_finite_is_named(tmp_path, tensors, value, name, lora):
    damaged = tensors[EMBEDDING].copy()
    damaged[200, 3] = value
    with pytest.raises(jengine.ConfigError, match=f"tensor '{EMBEDDING}' holds {name}"):
        make_engine(load(tmp_path, tensors | {EMBEDDING: damaged}, lora=lora)).init()


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "shard.safetensors", "config.json", "adapter_config.json", "adapter_model.safetensors"],
)
def test_a_git_lfs_pointer_is_named(tmp_path, tensors, name):
    save_file(tensors, write_config(tmp_path, TINY) / "shard.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "shard.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(jengine.ConfigError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        jengine.load_model(tmp_path, lora=tmp_path if "adapter" in name else None)


def test_a_missing_folder_or_broken_config_is_named(tmp_path):
    with pytest.raises(jengine.ConfigError, match="no such folder"):
        jengine.load_model(tmp_path / "absent")
    with pytest.raises(jengine.ConfigError, match="no such folder"):
        jengine.load_model("~absent/model")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(jengine.ConfigError, match="config.json: not valid JSON"):
        jengine.load_model(tmp_path)


def test_a_refused_download_shows_the_real_status(tmp_path):
    class Refuse(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

        do_HEAD = do_GET

    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "a"}))
    with http.server.HTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-m", "jengine", "train", "model.name=some/model", "data.train=rows.jsonl"]
        run = subprocess.run(command, cwd=tmp_path, env=os.environ | hub, capture_output=True, text=True, timeout=120)
        server.shutdown()
    assert run.returncode == 2
    assert "'some/model'" in run.stderr and "HTTP 403 Forbidden" in run.stderr and "Traceback" not in run.stderr
