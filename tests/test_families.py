"""Each family against transformers."""

import types

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import jengine
from jengine_models.layers.rope import Rope
from support import assert_matches, logprobs_by_datum, make_engine, random_datums
from transformers_reference import save_random_model, score

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64, "rope_theta": 500.0}
CASES = {
    "llama-tied": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL, "pad_token_id": 2}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "num_key_value_heads": 4},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": False, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "qwen3": ("qwen3", {"head_dim": 16, "max_position_embeddings": 256, "rope_parameters": YARN | ORIGINAL}),
}


def assert_agrees_with_transformers(folder, datums, **engine_settings):
    engine = make_engine(jengine.load_model(folder, dtype="float32"), **engine_settings)
    state, result = engine.forward_backward(engine.init(), datums)
    logprobs, gradients = score(folder, datums)
    assert_matches(logprobs_by_datum(result.outputs), logprobs, 1e-4)
    assert_matches(engine.gradients(state), gradients, 1e-4)


@pytest.mark.parametrize("case", CASES)
def test_logprobs_and_every_gradient_match_transformers(tmp_path, case):
    family, settings = CASES[case]
    folder = save_random_model(tmp_path, family, max_shard_size="20KB", **settings)
    with_pad_ids = jengine.Datum.from_tokens([1, 5, 2, 1, 7, 2, 2])
    assert_agrees_with_transformers(folder, [*random_datums(0, [5, 1, 150, 70, 33]), with_pad_ids], mesh={"data": 2})


@pytest.mark.slow
def test_the_real_smollm2_matches_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [
        "The capital of France is Paris, and that of Peru is Lima.",
        "def add(a, b):\n    return a + b\n" * 7,
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello there.<|im_end|>",
    ]
    tokens = [tokenizer.encode(text) for text in texts]
    datums = [jengine.Datum.from_tokens(ids, np.linspace(0, 1, len(ids))) for ids in tokens]
    assert_agrees_with_transformers(name, datums)


@pytest.mark.parametrize("case", ["llama-tied", "qwen2", "qwen3"])
def test_a_trained_export_gives_the_same_logprobs_in_transformers(tmp_path, monkeypatch, case):
    monkeypatch.setattr("jengine.io.export.FILE_BYTES", 40_000)
    family, settings = CASES[case]
    source = save_random_model(tmp_path / "source", family, **settings)
    engine, datums = make_engine(jengine.load_model(source), optax.sgd(0.5)), random_datums(0, [90, 9])
    state, before = engine.forward_backward(engine.init(), datums)
    state, _ = engine.optim_step(state)
    jengine.export_model(tmp_path / "tuned", engine, state)
    state, after = engine.forward_backward(state, datums)
    assert after.loss < before.loss - 0.1
    assert len(list((tmp_path / "tuned").glob("model-*.safetensors"))) > 1
    assert_matches(logprobs_by_datum(after.outputs), score(tmp_path / "tuned", datums, backward=False)[0], 1e-4)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0},
        LLAMA3 | {"original_max_position_embeddings": 8192},
        YARN,
        YARN | {"original_max_position_embeddings": 4096, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"original_max_position_embeddings": 4096, "mscale": 0.7, "mscale_all_dim": 1.0},
        YARN | {"attention_factor": 1.5},
    ],
)
def test_rope_frequencies_match_transformers(scaling):
    config = transformers.LlamaConfig(
        head_dim=128, max_position_embeddings=16384, rope_parameters=scaling | {"rope_theta": 5e5}
    )
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config)
    rope = Rope.from_config({"rope_theta": 5e5, "rope_scaling": scaling, "max_position_embeddings": 16384}, 128)
    np.testing.assert_allclose(rope.frequencies, frequencies.numpy(), rtol=2e-6)
    assert rope.amplitude == pytest.approx(amplitude)


def test_far_positions_keep_distinct_rotations_close_to_float64():
    positions = np.array([65536, 65537])
    cos, sin = Rope(1e4 ** -np.linspace(0, 1, 8))(types.SimpleNamespace(positions=jnp.array(positions)))
    angles = positions[:, None] * 1e4 ** -np.linspace(0, 1, 8)[None]
    np.testing.assert_allclose(cos[:, 0, 1], np.cos(angles), atol=4e-3)
    np.testing.assert_allclose(sin[:, 0, 1], np.sin(angles), atol=4e-3)
