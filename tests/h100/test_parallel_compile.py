"""Compile the shipped multi-GPU configs for H100s without a GPU, and hold `jengine plan` to the compiler's figure."""

import re

import numpy as np
import optax
import pytest
from compiling import CONFIGS, MARKS, USABLE_GIB, cards, compile_verb, cut, moved

import jengine
from jengine.cli.plan import plan
from jengine.cli.workloads import QWEN3_8B, QWEN3_30B_A3B
from jengine.recipes.config.load import load_config
from jengine.recipes.setup import build_engine, open_model
from support import LLAMA3_8B, LLAMA3_70B, write_config

pytestmark = MARKS


def compile_step(config, devices, verb="forward_backward"):
    mesh = jengine.make_mesh(**config.mesh.model_dump(), devices=cards(devices))
    engine = build_engine(config, open_model(config.model, pretrained=False), mesh, optax.adamw(1e-5))
    longest = jengine.Datum.from_tokens(np.zeros(config.data.max_length, int))
    return compile_verb(engine, [longest] * config.train.batch_size, verb)


def shipped(name, folder, model, *changes):
    path = CONFIGS / f"{name}xh100.yaml"
    return load_config(path, [f"model.name={write_config(folder, model)}", "model.dtype=bfloat16", *changes])


@pytest.mark.parametrize(
    ("name", "devices", "model", "changes"),
    [
        ("llama3-8b-8", 8, cut(LLAMA3_8B, num_hidden_layers=4), []),
        ("llama3-8b-128k-16", 16, cut(LLAMA3_8B, num_hidden_layers=4), []),
        ("llama3-8b-128k-16", 16, LLAMA3_8B, ["train.context_strategy=all_gather", "train.pipeline_chunks=2"]),
        ("llama3-70b-64", 64, LLAMA3_70B, []),
    ],
    ids=["8b", "8b-128k", "8b-128k-interleaved-all-gather", "70b"],
)
def test_a_step_fits_and_the_plan_is_within_15_percent(tmp_path, caplog, name, devices, model, changes):
    config = shipped(name, tmp_path, model, *changes)
    text, gib = compile_step(config, devices)
    planned = sum(plan(config, devices)["memory_bytes"].values()) / 2**30
    print(f"{name} {changes}: {gib:.1f} GiB compiled, {planned:.1f} GiB planned")
    assert gib < USABLE_GIB
    assert planned == pytest.approx(gib, rel=0.15)
    assert "slow" not in caplog.text
    # No attention scores are written out, and every sum of gradients between devices is float32.
    assert not re.search(r"\[[\d,]*(16384,131072|131072,131072)[\d,]*\]", text)
    assert set(re.findall(r"(\w+)\[", " ".join(re.findall(r"= (.*?) reduce-scatter(?:-start)?\(", text)))) == {"f32"}
    if model is LLAMA3_70B:
        assert_moves_what_it_must(text)


@pytest.mark.parametrize(
    ("name", "devices", "model"),
    [
        ("llama3-8b-8", 8, LLAMA3_8B),
        ("llama3-8b-128k-16", 16, LLAMA3_8B),
        ("qwen3-8b-8", 8, QWEN3_8B),
        ("qwen3-30b-a3b-16", 16, QWEN3_30B_A3B),
    ],
)
def test_a_config_that_is_compiled_cut_short_is_planned_to_fit_whole(tmp_path, name, devices, model):
    assert sum(plan(shipped(name, tmp_path, model), devices)["memory_bytes"].values()) / 2**30 < USABLE_GIB


def assert_moves_what_it_must(text):
    """A stage has 11 slots. It gathers a layer for each pass and a table once, and reduces each gradient once."""
    layers, tables = 11 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672), 2 * 128256 * 8192
    assert moved(text, "all-gather") == {"bf16": 2 * layers + tables}
    assert moved(text, "reduce-scatter") == {"f32": (layers + tables) // 8}
    assert moved(text, "collective-permute") == {"bf16": 2 * 8192 * 8192}  # A micro-batch each way.
    # Every stage holds the tables, so their gradients are summed over the stages once a call.
    assert moved(text, "all-reduce").total() == pytest.approx(tables // 8, abs=1e6)
    assert not moved(text, "all-to-all")
    overlapped, waited_for = text.count(" all-gather-done("), text.count(" all-gather(")
    print(f"{overlapped} gathers overlap other work, and {waited_for} do not")
    assert overlapped + waited_for == 2 * 11 * 7 + 2


def test_the_expert_parallel_step_trades_tokens_and_never_the_experts_weights(tmp_path, caplog):
    config = shipped("qwen3-30b-a3b-16", tmp_path, cut(QWEN3_30B_A3B, num_hidden_layers=2))
    text, gib = compile_step(config, 16)
    figures = plan(config, 16)
    planned = sum(figures["memory_bytes"].values()) / 2**30
    print(f"{gib:.1f} GiB compiled, {planned:.1f} GiB planned")
    assert gib < USABLE_GIB and planned == pytest.approx(gib, rel=0.15)
    assert "slow" not in caplog.text
    # A layer's rows travel 6 times with full recomputation, and 5 times in each further round.
    trades = re.findall(r"= bf16\[\d+,2048\]\S* ragged-all-to-all(?:-done)?\(", text)
    assert len(trades) == 11 * max(figures["layers"])
    moved = " ".join(re.findall(r"= (.*?) (?:all-gather|all-reduce|reduce-scatter|all-to-all)(?:-start)?\(", text))
    assert "[4096,2048]" in moved and not re.search(r"1536,2048\]|2048,768\]", moved)


def test_the_optimizer_step_moves_weights_between_stages_without_gathering_them(tmp_path):
    config = shipped("llama3-70b-64", tmp_path, LLAMA3_70B | {"num_hidden_layers": 16})
    _, gib = compile_step(config, 64, "optim_step")
    parts = plan(config, 64)["memory_bytes"]
    state = sum(parts.values()) - parts["saved activations"] - parts["working memory"]
    print(f"optim_step: {gib:.1f} GiB, of which the state is {state / 2**30:.1f}")
    assert gib < 1.3 * state / 2**30
