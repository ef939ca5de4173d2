"""Each family against transformers."""

import json
import os
import types

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import transformers
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import jengine
from jengine_models.layers.rope import Rope
from support import (
    DEEPSEEK,
    EXPERTS,
    GEMMA,
    GEMMA4_MOE,
    GEMMA4_SHARED,
    GLM,
    GPT_OSS,
    HYBRID,
    MINISTRAL3,
    NEMOTRON,
    NGRAMS,
    OLMO3,
    PHI3,
    QWEN4,
    SHARED_EXPERT,
    assert_matches,
    logprobs_by_datum,
    make_engine,
    random_datums,
    write_config,
)
from transformers_reference import save_random_model, score

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64, "rope_theta": 500.0}
DEEPSEEK_YARN = YARN | ORIGINAL | {"mscale": 1.0, "mscale_all_dim": 0.7}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 1.5}
CASES = {
    "llama-tied": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL, "pad_token_id": 2}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "num_key_value_heads": 4},
    ),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {"tie_word_embeddings": False, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "qwen3": ("qwen3", {"head_dim": 16, "max_position_embeddings": 256, "rope_parameters": YARN | ORIGINAL}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 6, "pad_token_id": 2, "router_aux_loss_coef": 0.0}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 8, "mlp_only_layers": [0], "router_aux_loss_coef": 0.0}),
    "deepseek_v3": (
        "deepseek_v3",
        DEEPSEEK | {"n_shared_experts": 2, "max_position_embeddings": 256, "rope_parameters": DEEPSEEK_YARN},
    ),
    "deepseek_v3-plain": (
        "deepseek_v3",
        DEEPSEEK
        | {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 16, "attention_bias": True}
        | {"n_group": 1, "norm_topk_prob": False, "num_hidden_layers": 1, "first_k_dense_replace": 0, "fused": True},
    ),
    "qwen3_5_text": ("qwen3_5_text", HYBRID | {"attention_bias": True}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", HYBRID | SHARED_EXPERT | {"tie_word_embeddings": False}),
    "qwen3_next": (
        "qwen3_next",
        HYBRID
        | SHARED_EXPERT
        | {"mlp_only_layers": [1], "norm_topk_prob": False, "linear_conv_kernel_dim": 3, "max_position_embeddings": 256}
        | {"rope_parameters": YARN | ORIGINAL},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"pad_token_id": 2}),
    "nemotron_h-latent": (
        "nemotron_h",
        NEMOTRON
        | {"hybrid_override_pattern": "*EM", "moe_latent_size": 10, "n_routed_experts": 8, "n_group": 2, "fused": True}
        | {"mlp_bias": True, "use_bias": True, "use_conv_bias": False, "time_step_limit": [0.01, 0.1]},
    ),
    "qwen4_text": ("qwen4_text", QWEN4 | {"attention_bias": True, "pad_token_id": 2}),
    "qwen4_moe_text": (
        "qwen4_moe_text",
        QWEN4 | SHARED_EXPERT | NGRAMS | {"output_gate_type": "sigmoid", "tie_word_embeddings": False},
    ),
    "gpt_oss": ("gpt_oss", GPT_OSS | {"tie_word_embeddings": False, "pad_token_id": 2}),
    "gemma3_text": (
        "gemma3_text",
        GEMMA | {"query_pre_attn_scalar": 12, "final_logit_softcapping": 3.0, "rope_scaling": YARN | ORIGINAL},
    ),
    "gemma4_text-experts": ("gemma4_text", GEMMA4_MOE),
    "gemma4_text-shared": (
        "gemma4_text",
        GEMMA4_SHARED | {"attention_bias": True, "pad_token_id": 2, "initializer_range": 0.2},
    ),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 2}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 20, "router_aux_loss_coef": 0.0}),
    "glm4_moe": ("glm4_moe", GLM | {"attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": ("glm4_moe_lite", DEEPSEEK | {"n_group": 1}),
    "ministral3": ("ministral3", MINISTRAL3 | {"pad_token_id": 2}),
    "olmo3": ("olmo3", OLMO3 | {"attention_bias": True, "tie_word_embeddings": False, "pad_token_id": 2}),
    "phi3": ("phi3", PHI3 | {"sliding_window": 20}),
    # With one layer of experts, transformers' balance loss of a Datum is jengine's.
    "qwen3_moe-balanced": (
        "qwen3_moe",
        EXPERTS | {"num_experts": 4, "num_hidden_layers": 1, "norm_topk_prob": True, "router_aux_loss_coef": 0.5},
    ),
}


def assert_agrees_with_transformers(engine, datums, **reference):
    logprobs, gradients = score(engine.model.folder, datums, **reference)
    state, result = engine.forward_backward(engine.init(), datums)
    assert_matches(logprobs_by_datum(result.outputs), logprobs, 1e-4)
    assert_matches(engine.gradients(state), gradients, 1e-4)
    return state, result


def tensor_shapes(folder):
    return {name: x.shape for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


@pytest.mark.parametrize("case", CASES)
def test_logprobs_every_gradient_and_a_trained_export_match_transformers(tmp_path, monkeypatch, case):
    monkeypatch.setattr("jengine.io.export.FILE_BYTES", 30_000)
    (family, settings), tuned = CASES[case], tmp_path / "tuned"
    source = save_random_model(tmp_path / "source", family, max_shard_size="20KB", **settings)
    engine = make_engine(jengine.load_model(source), optax.sgd(0.5), {"data": 2})
    datums = [*random_datums(0, [5, 1, 150, 70, 33]), jengine.Datum.from_tokens([1, 5, 2, 1, 7, 2, 2])]  # With pad ids.
    state, before = assert_agrees_with_transformers(
        engine, datums, fused="fused" in settings, balance=settings.get("router_aux_loss_coef", 0)
    )
    state, _ = engine.optim_step(state)
    jengine.export_model(tuned, engine, state)
    state, after = engine.forward_backward(state, datums)
    assert after.loss < before.loss - 0.1
    assert len(list(tuned.glob("model-*.safetensors"))) > 1
    assert tensor_shapes(tuned) == tensor_shapes(source)
    assert_matches(logprobs_by_datum(after.outputs), score(tuned, datums, backward=False)[0], 1e-4)


def real_datums(tokenizer, marked):
    """Prose, code, and `marked`, a text with the tokenizer's special tokens."""
    texts = [
        "The capital of France is Paris, and that of Peru is Lima.",
        "def add(a, b):\n    return a + b\n" * 7,
        marked,
    ]
    return [jengine.Datum.from_tokens(ids, np.linspace(0, 1, len(ids))) for ids in map(tokenizer.encode, texts)]


@pytest.mark.slow
def test_the_real_smollm2_matches_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello there.<|im_end|>"
    datums = real_datums(transformers.AutoTokenizer.from_pretrained(name), chat)
    assert_agrees_with_transformers(make_engine(jengine.load_model(name)), datums)


@pytest.mark.slow
def test_the_real_granite_matches_transformers(tmp_path):
    """Its first layers, for the sake of memory. JENGINE_GRANITE_LAYERS=24 takes them all, and over 23 GB."""
    name, layers = "ibm-granite/granite-3.1-1b-a400m-instruct", int(os.environ.get("JENGINE_GRANITE_LAYERS", "2"))
    model = jengine.load_model(name)
    write_config(tmp_path, json.loads((model.folder / "config.json").read_text()) | {"num_hidden_layers": layers})
    cut = tuple(f"model.layers.{layer}." for layer in range(layers, 24))
    with safe_open(model.folder / "model.safetensors", "np") as file:
        kept = {key: file.get_tensor(key) for key in file.offset_keys() if not key.startswith(cut)}
    save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    del kept
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    datums = real_datums(tokenizer, tokenizer.decode(tokenizer.all_special_ids[:3]) + "Hello there.")
    assert_agrees_with_transformers(make_engine(jengine.load_model(tmp_path)), datums)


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
