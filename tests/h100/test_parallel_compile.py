"""Compile the shipped multi-GPU configs for H100s without a GPU, and hold `jengine plan` to the compiler's figure."""

import importlib.util
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.experimental import topologies

import jengine
from jengine.recipes.load_config import load_config
from jengine.recipes.plan import plan
from jengine.recipes.setup import build_engine, open_model
from support import LLAMA3_8B, LLAMA3_70B, write_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX's CUDA plugin"),
]
HERE = Path(__file__).parent
# What JAX takes of an 80 GB card by default.
USABLE_GIB = 0.75 * 79.1


def compile_step(config, devices, verb="forward_backward"):
    """The compiled text, and the GiB that a device needs."""
    target = (HERE / "target.txtpb").read_text()
    cards = topologies.get_topology_desc("h100", "cuda", target_config=target, topology=f"1x{devices // 8}x8").devices
    mesh = jengine.make_mesh(**config.mesh.model_dump(), devices=cards)
    engine = build_engine(config, open_model(config.model, pretrained=False), mesh, optax.adamw(1e-5))
    longest = jengine.Datum.from_tokens(np.zeros(config.data.max_length, int))
    batch = jax.tree.map(
        lambda sharding, part: jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), part),
        engine._batch_shardings,
        engine._collate_on_host([longest] * config.train.batch_size),
    )
    step = {
        "forward_backward": lambda state, batch: engine.forward_backward(state, batch, outputs=False),
        "optim_step": lambda state, _: engine.optim_step(state),
    }[verb]
    jitted = jax.jit(step, donate_argnums=0, keep_unused=True, compiler_options=engine.compiler_options)
    compiled = jitted.lower(engine._programs.abstract_state, batch).compile()
    memory = compiled.memory_analysis()
    return compiled.as_text(), (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30


def shipped(name, folder, model, *changes):
    path = HERE.parent.parent / "configs" / f"{name}xh100.yaml"
    return load_config(path, [f"model.name={write_config(folder, model)}", "model.dtype=bfloat16", *changes])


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


def test_the_optimizer_step_moves_weights_between_stages_without_gathering_them(tmp_path):
    config = shipped("llama3-70b-64", tmp_path, LLAMA3_70B | {"num_hidden_layers": 16})
    _, gib = compile_step(config, 64, "optim_step")
    parts = plan(config, 64)["memory_bytes"]
    state = sum(parts.values()) - parts["saved activations"] - parts["working memory"]
    print(f"optim_step: {gib:.1f} GiB, of which the state is {state / 2**30:.1f}")
    assert gib < 1.3 * state / 2**30
