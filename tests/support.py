"""Small models, data and comparisons that the tests share."""

import contextlib
import dataclasses
import json
import math

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

import jengine
from jengine.testing import assert_matches as assert_matches
from jengine.testing import rms_error as rms_error

VOCAB = 263
# Where float32 differs in its last bit, a value may round to its FP8 neighbour, and later ones follow.
FP8_FLIPS = 0.05
# The vocabulary and the MLP's width divide by no mesh size.
TINY = {
    "model_type": "qwen3",
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 45,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "tie_word_embeddings": True,
    "initializer_range": 0.2,
}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 12}
# Two groups of four experts, of which a token may use one.
DEEPSEEK = EXPERTS | {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
# Three key heads, which no mesh divides, with two value heads each.
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
}
SHARED_EXPERT = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 20, "router_aux_loss_coef": 0.0}
# Three groups, which no mesh divides, with two heads each.
NEMOTRON = EXPERTS | {
    "hybrid_override_pattern": "ME*-",
    "num_hidden_layers": 4,
    "tie_word_embeddings": False,
    "n_groups": 3,
    "mamba_num_heads": 6,
    "mamba_head_dim": 4,
    "ssm_state_size": 10,
    "n_routed_experts": 4,
    "moe_shared_expert_intermediate_size": 20,
    "routed_scaling_factor": 2.5,
}
# With two heads in the indexer, a quarter of the groups tie at a score of 0.
QWEN4 = HYBRID | {
    "hc_count": 3,
    "hc_lowrank": 6,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 12,
    "indexer_budget": 12,
    "indexer_compress_ratio": 3,
}
NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 12,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 40,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 3,
    "eos_token_id": 2,
}
GPT_OSS = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 12,
    "sliding_window": 20,
    "swiglu_limit": 1.5,  # Low enough to clamp.
    "router_aux_loss_coef": 0.0,
}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
# As the 26B: experts, and global layers with wider heads whose values are their keys.
GEMMA4_MOE = GEMMA | {
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 12,
    "final_logit_softcapping": 3.0,
    "use_bidirectional_attention": "vision",
}
# As the E2B: per-layer embeddings, and two layers that borrow their keys.
GEMMA4_SHARED = {
    "num_hidden_layers": 4,
    "layer_types": 2 * GEMMA["layer_types"],
    "sliding_window": 20,
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": VOCAB,
    "initializer_range": 0.02,  # With larger weights, its many norms magnify float32's rounding to over 1e-5.
}
GLM = EXPERTS | {"n_routed_experts": 4, "routed_scaling_factor": 2.5, "tie_word_embeddings": False}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
MINISTRAL3 = {
    "max_position_embeddings": 128,
    "rope_parameters": _YARN | {"rope_theta": 500.0, "llama_4_scaling_beta": 0.3},
}
OLMO3 = GEMMA | {"max_position_embeddings": 128, "rope_scaling": _YARN}
# As Phi-4-mini. A Datum of 33 tokens is the longest that takes the short factors.
PHI3 = {
    "pad_token_id": 2,
    "eos_token_id": 2,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 33,
    "max_position_embeddings": 256,
    "rope_theta": 100.0,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 3.0, 8.0]},
}
LLAMA3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LLAMA3_70B = LLAMA3_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# For `python -c`: the command, less the seconds that transformers takes to import PyTorch where it finds it.
WITHOUT_PYTORCH = "import sys; sys.modules['torch'] = None; import jengine.__main__"


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder, template=CHATML, eos="<|end|>"):
    """One token a byte. As in SmolLM2, the pad token is the end token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<|eos|>", "<|call|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos, "pad_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(*contents):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(contents)]}


def make_mesh(**sizes):
    return jengine.make_mesh(**sizes, devices=jax.devices()[: math.prod(sizes.values())])


def make_engine(model, optimizer=None, mesh=None, **settings):
    return jengine.Engine(model, optimizer, mesh=make_mesh(**mesh or {}), **settings)


def random_datums(seed, lengths, vocab=VOCAB):
    """Fractional weights, a third of them 0."""
    rng = np.random.default_rng(seed)
    return [
        jengine.Datum.from_tokens(rng.integers(vocab, size=n + 1), 2 * rng.random(n) * (np.arange(n) % 3 != 1))
        for n in lengths
    ]


def datum(weights, layouts=None, pads=None, **inputs):
    """A Datum whose tokens do not matter."""
    ids = np.arange(len(weights))
    return jengine.Datum({"input_ids": ids}, {"weights": weights, "target_tokens": ids + 1, **inputs}, layouts, pads)


def with_inputs(datums, **columns):
    return [
        dataclasses.replace(one, loss_fn_inputs=one.loss_fn_inputs | {name: x[n] for name, x in columns.items()})
        for n, one in enumerate(datums)
    ]


def rollouts(completions):
    for one in completions:
        ids = one.model_inputs["input_ids"]
        before = len(ids) - len(one.tokens)
        inputs = {"weights": np.ones(len(one.tokens)), "logprobs": one.logprobs}
        inputs = {name: np.pad(x, (before, 0)) for name, x in inputs.items()}
        yield jengine.Datum(one.model_inputs, inputs | {"target_tokens": [*ids[1:], one.tokens[-1]], "advantages": 1.0})


def one_at_a_time(engine, state, datums, loss_fn=jengine.cross_entropy):
    """Gradients, loss and outputs from a separate window for each Datum, combined here in float64."""
    sums, loss_sum, weight_sum, outputs = {}, 0.0, 0.0, []
    # One shape, so that each size of image does not compile a program of its own.
    like = engine.collate(datums) if any("pixel_values" in one.model_inputs for one in datums) else None
    for one in datums:
        weight = float(np.sum(one.loss_fn_inputs["weights"], dtype=np.float64))
        after, result = engine.forward_backward(state, engine.collate([one], like), loss_fn)
        for name, gradient in engine.gradients(after).items():
            sums[name] = sums.get(name, 0.0) + weight * gradient.astype(np.float64)
        loss_sum, weight_sum = loss_sum + weight * float(result.loss), weight_sum + weight
        outputs += result.outputs
    return {name: total / weight_sum for name, total in sums.items()}, loss_sum / weight_sum, outputs


def every_expert(x, chosen, weights, gate_up, down):
    """A mixture of experts written out in full: every expert on every token, and most of them weighted 0."""
    shares = (jax.nn.one_hot(chosen, len(down)) * weights[..., None]).sum(axis=1)
    gate, up = jnp.split(jnp.einsum("tw,eiw->tei", x, gate_up), 2, axis=-1)
    return (jnp.einsum("tei,ewi->tew", jax.nn.silu(gate) * up, down) * shares[..., None]).sum(axis=1)


def logprobs_by_datum(outputs):
    return {index: output["logprobs"] for index, output in enumerate(outputs)}


@contextlib.contextmanager
def compilations():
    """A list that gains the name of each program that XLA compiles."""
    names = []

    def listener(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def equations(jaxpr):
    """Every equation of a jaxpr, however deeply nested."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)
