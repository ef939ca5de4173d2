"""load_model is strict, and says what is wrong."""

import http.server
import json
import os
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jengine
from support import TINY, make_engine, write_config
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
        ({"model_type": "gpt2"}, "'gpt2' is not supported.*llama, mistral, qwen2, qwen3"),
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
        ({"hidden_size": "32"}, "hidden_size.*integer"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type.*'longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "linear RoPE: factor"),
        ({"rope_scaling": {"factor": 2.0}}, "default RoPE takes no 'factor'"),
        ({"rope_scaling": YARN | {"beta_fst": 2}}, "did you mean 'beta_fast'"),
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
