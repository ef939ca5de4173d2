"""Compile the shipped multi-GPU configs for H100s without a GPU, and hold `jengine plan` to the compiler's figure."""

import re

import pytest
from compiling import CONFIGS, MARKS, NEEDS_JLA, USABLE_GIB, compile_step, cut, gathers, moved

from compiled import EXPOSED_GATHER, MOSAIC_KERNEL, elements
from jengine.cli.plan import plan
from jengine.cli.workloads import QWEN3_30B_A3B
from jengine.recipes.config.load import load_config
from support import LLAMA3_8B, LLAMA3_70B, write_config

pytestmark = MARKS


@pytest.fixture(autouse=True)
def without_other_meshes(monkeypatch):
    """Searching them takes most of a plan's time."""
    monkeypatch.setattr("jengine.cli.plan.alternatives", lambda *_, **__: [])


def shipped(name, folder, model, *changes):
    path = CONFIGS / f"{name}xh100.yaml"
    return load_config(path, [f"model.name={write_config(folder, model)}", "model.dtype=bfloat16", *changes])


def assert_fits_as_planned(program, figures, log, within=0.1):
    planned = sum(figures["memory_bytes"].values()) / 2**30
    print(f"{program.gib:.1f} GiB compiled, {planned:.1f} GiB planned")
    assert program.gib < USABLE_GIB and planned < USABLE_GIB
    assert planned == pytest.approx(program.gib, rel=within)
    assert "slow" not in log


@pytest.mark.parametrize(
    ("name", "devices", "model", "changes"),
    [
        ("llama3-8b-8", 8, LLAMA3_8B, []),
        ("llama3-8b-128k-16", 16, LLAMA3_8B, []),
        ("llama3-8b-128k-16", 16, LLAMA3_8B, ["train.context_strategy=all_gather", "train.pipeline_chunks=2"]),
        ("llama3-70b-64", 64, LLAMA3_70B, []),
    ],
    ids=["8b", "8b-128k", "8b-128k-interleaved-all-gather", "70b"],
)
def test_a_step_fits_and_the_plan_is_within_10_percent(tmp_path, caplog, name, devices, model, changes):
    config = shipped(name, tmp_path, model, *changes)
    program = compile_step(config, devices)
    print(name, changes)
    assert_fits_as_planned(program, plan(config, devices), caplog.text)
    # No attention scores are written out, and every sum of gradients between devices is float32.
    assert not program.lines(r"\[[\d,]*(16384,131072|131072,131072)[\d,]*\]")
    sums = " ".join(program.matches(r"= (.*?) reduce-scatter(?:-start)?\("))
    assert set(re.findall(r"(\w+)\[", sums)) == {"f32"}
    if model is LLAMA3_70B:
        assert_moves_what_it_must(program)


def assert_moves_what_it_must(program):
    """A stage has 11 slots. It gathers a layer for each pass and a table once, and reduces each gradient once."""
    layers, tables = 11 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672), 2 * 128256 * 8192
    assert moved(program, "all-gather") == {"bf16": 2 * layers + tables}
    assert moved(program, "reduce-scatter") == {"f32": (layers + tables) // 8}
    assert moved(program, "collective-permute") == {"bf16": 2 * 8192 * 8192}  # A micro-batch each way.
    # Every stage holds the tables, so their gradients are summed over the stages once a call.
    assert moved(program, "all-reduce").total() == pytest.approx(tables // 8, abs=1e6)
    assert not moved(program, "all-to-all")
    overlapped, waited_for = gathers(program)
    print(f"{overlapped} gathers overlap other work, and {waited_for} do not")
    assert waited_for < 10
    # Joining gathers lowers that count by itself, and a norm hides little. So hold the bytes beside no product too.
    exposed = program.matches(EXPOSED_GATHER)
    of_layers = elements(exposed.elements())["bf16"] - tables
    print(f"{exposed.total()} have no product beside them, with {of_layers / (2 * layers):.1%} of the layers' weights")
    assert waited_for <= exposed.total() and of_layers < 0.075 * 2 * layers


def test_llama_70b_on_a_tensor_axis_sends_hidden_states_and_never_a_layers_weights(tmp_path, caplog):
    config = shipped("llama3-70b-tensor-64", tmp_path, LLAMA3_70B)
    program, figures = compile_step(config, 64), plan(config, 64)
    assert_fits_as_planned(program, figures, caplog.text)
    # A stage has 11 slots of 2 blocks. A block gathers and scatters in each pass, and gathers its input once more.
    blocks, hidden, table = 11 * 2, 8192 * 8192, 128256 * 8192
    # The embedding and the head split the tokens, so their tables are gathered and reduced as under FSDP.
    assert moved(program, "all-gather") == {"bf16": 3 * blocks * hidden + 2 * table}
    assert moved(program, "reduce-scatter") == {"bf16": 2 * blocks * hidden // 8, "f32": 2 * table // 8}
    assert moved(program, "collective-permute") == {"bf16": 2 * hidden // 8}  # Nothing else of a layer leaves the node.
    # Once a call: the tables' gradients over the stages, and the norms' over the tensor axis.
    assert moved(program, "all-reduce").total() == pytest.approx(2 * table // 8 + (blocks + 1) * 8192, abs=100)
    assert not moved(program, "all-to-all")
    assert figures["sent_bytes"]["tensor axis"] == 128 * 5 * blocks * 2 * hidden * 7 // 8
    assert program.matches(MOSAIC_KERNEL)["attention_backward"] == 11


@pytest.mark.parametrize(("recompute", "tokens"), [("none", 8192), ("full", 131072)])
def test_the_plan_counts_what_a_tensor_axis_gathers(tmp_path, caplog, recompute, tokens):
    changes = [f"train.recompute={recompute}", f"data.max_length={tokens}", f"train.microbatch_tokens={tokens}"]
    changes += ["mesh.pipeline=1", "train.batch_size=2"]
    config = shipped("llama3-70b-tensor-64", tmp_path, LLAMA3_8B | {"num_hidden_layers": 4}, *changes)
    assert_fits_as_planned(compile_step(config, 8), plan(config, 8), caplog.text)


def test_the_expert_parallel_step_trades_tokens_and_never_the_experts_weights(tmp_path, caplog):
    config = shipped("qwen3-30b-a3b-16", tmp_path, QWEN3_30B_A3B)
    program = compile_step(config, 16)
    figures = plan(config, 16)
    assert_fits_as_planned(program, figures, caplog.text)
    # A layer's rows travel 6 times with full recomputation, and 5 times in each further round.
    trades = program.lines(r"= bf16\[\d+,2048\]\S* ragged-all-to-all(?:-done)?\(")
    assert trades == 11 * max(figures["layers"])
    sent = " ".join(program.matches(r"= (.*?) (?:all-gather|all-reduce|reduce-scatter|all-to-all)(?:-start)?\("))
    assert "[4096,2048]" in sent and not re.search(r"1536,2048\]|2048,768\]", sent)


@pytest.mark.parametrize("exchange", ["auto", "ragged"])
def test_experts_on_two_nodes_trade_padded_rows_unless_told_otherwise(tmp_path, caplog, monkeypatch, exchange):
    monkeypatch.setenv("JENGINE_EXPERT_EXCHANGE", exchange)
    model = QWEN3_30B_A3B | {"num_hidden_layers": 1}
    config = shipped("qwen3-30b-a3b-16", tmp_path, model, "mesh.pipeline=1", "mesh.expert=16")
    program = compile_step(config, 16)
    assert_fits_as_planned(program, plan(config, 16), caplog.text, within=0.15)  # One layer magnifies the error.
    routed = 8192 * 8
    if exchange == "ragged":  # XLA gathers both nodes' rows, which it would not within one NVLink domain.
        assert program.lines(rf"= bf16\[{2 * routed},2048\]\S* all-gather(?:-done)?\(")
    else:
        parts = program.matches(r"= bf16\[16,(\d+),2048\]\S* all-to-all(?:-done)?\(")
        assert parts.total() == 11 and all(routed < 16 * int(rows) < 1.6 * routed for rows in parts)
        assert not program.count(" ragged-all-to-all")


@NEEDS_JLA
def test_the_hybrid_mixture_of_experts_fits_eight_cards_and_its_plan_is_within_15_percent(tmp_path, caplog):
    """The family's defaults are the sizes of Qwen3.5-35B-A3B."""
    config = shipped("qwen3.5-35b-a3b-lora-8", tmp_path, cut({"model_type": "qwen3_5_moe_text"}, num_hidden_layers=4))
    program, parts = compile_step(config, 8), plan(config, 8)["memory_bytes"]
    workspace = parts.pop("cuDNN's workspace") / 2**30
    assert sum(parts.values()) / 2**30 == pytest.approx(program.gib, rel=0.15)
    assert program.gib + workspace < USABLE_GIB and "slow" not in caplog.text


NEMOTRON3_NANO = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
    "num_hidden_layers": 52,
    "hidden_size": 2688,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
FLASH_NEXT = {
    "model_type": "qwen4_moe_text",
    "num_hidden_layers": 48,
    "hidden_size": 2560,
    "num_attention_heads": 24,
    "partial_rotary_factor": 0.25,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "indexer_head_dim": 128,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "ple_layer_ids": [2],
    "eos_token_id": 248044,
}
TWO_LAYERS = {"num_hidden_layers": 2, "full_attention_interval": 2, "ple_layer_ids": [1]}


@NEEDS_JLA
@pytest.mark.parametrize(
    ("name", "devices", "model"),
    [
        ("nemotron3-nano-30b-a3b-16", 16, cut(NEMOTRON3_NANO, num_hidden_layers=6, hybrid_override_pattern="ME*" * 2)),
        ("qwen3.8-flash-next-lora-8", 8, cut(FLASH_NEXT, **TWO_LAYERS)),
    ],
    ids=["nemotron", "qwen4"],
)
def test_mamba_and_residual_streams_fit_on_the_fast_paths_as_planned(tmp_path, caplog, name, devices, model):
    config = shipped(name, tmp_path, model)
    print(name)
    # So few layers magnify the error in the working memory.
    assert_fits_as_planned(compile_step(config, devices), plan(config, devices), caplog.text, within=0.15)


PHI4_MINI = {
    "model_type": "phi3",
    "vocab_size": 200064,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.75,
    "max_position_embeddings": 131072,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
    "sliding_window": 262144,
    "tie_word_embeddings": True,
}
GRANITE_8B = {"vocab_size": 49159, "intermediate_size": 12800, "num_hidden_layers": 40, "num_key_value_heads": 8}
GRANITE_8B |= {
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "logits_scaling": 16,
    "tie_word_embeddings": True,
}


def four(model_type, **settings):
    """Where no size is given, the family's default is the model's."""
    return cut({"model_type": model_type, **settings}, num_hidden_layers=4)


@pytest.mark.parametrize(
    ("name", "model", "attention"),
    [
        ("ministral3-8b-8", four("ministral3"), "Hopper"),
        ("olmo3-7b-8", four("olmo3", vocab_size=100278), "Hopper"),
        ("phi4-mini-8", four(**PHI4_MINI), "Hopper"),
        ("smollm3-3b-lora-1", four("smollm3"), "Hopper"),
        ("mixtral-8x7b-lora-8", four("mixtral"), "Hopper"),
        ("glm4.7-flash-lora-8", four("glm4_moe_lite"), "cuDNN"),
        pytest.param("qwen3.5-9b-8", four("qwen3_5_text", mtp_loss_coef=0.1), "cuDNN", marks=NEEDS_JLA),
        # These keep their depth. The plan's working memory is 2 to 3 GiB too high for them, which four layers magnify.
        ("granite3.3-8b-8", {"model_type": "granite"} | GRANITE_8B, "Hopper"),
        ("glm4.5-air-lora-8", {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True}, "Hopper"),
    ],
    ids=lambda x: x.get("model_type") if isinstance(x, dict) else x,
)
def test_a_familys_config_fits_on_the_fast_paths_as_planned(tmp_path, caplog, name, model, attention):
    config, devices = shipped(name, tmp_path, model), int(name[-1])
    program, figures = compile_step(config, devices), plan(config, devices)
    workspace = figures["memory_bytes"].pop("cuDNN's workspace", 0) / 2**30
    print(name, f"workspace {workspace:.1f}")
    assert_fits_as_planned(program, figures, caplog.text)
    assert program.gib + workspace < USABLE_GIB
    assert ("attention_backward" in program.matches(MOSAIC_KERNEL)) == (attention == "Hopper")


def test_gpt_oss_20b_fits_eight_cards_on_the_fast_paths_and_its_plan_is_within_10_percent(tmp_path, caplog):
    model = cut({"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}, num_hidden_layers=2)
    config, layers = shipped("gpt-oss-20b-8", tmp_path, model), model["num_hidden_layers"]
    program = compile_step(config, 8)
    assert_fits_as_planned(program, plan(config, 8), caplog.text)
    calls = program.matches(MOSAIC_KERNEL)
    assert (calls["attention_backward"], calls["grouped_outer"]) == (layers, 2 * 2 * layers)  # And in further rounds.


@pytest.mark.parametrize("name", ["llama3-70b-64", "llama3-70b-tensor-64"])
def test_the_optimizer_step_moves_weights_between_stages_without_gathering_them(tmp_path, name):
    config = shipped(name, tmp_path, LLAMA3_70B | {"num_hidden_layers": 16})
    program = compile_step(config, 64, "optim_step")
    parts = plan(config, 64)["memory_bytes"]
    state = sum(parts.values()) - parts["saved activations"] - parts["working memory"]
    print(f"optim_step: {program.gib:.1f} GiB, of which the state is {state / 2**30:.1f}")
    assert program.gib < 1.3 * state / 2**30
