"""Compile the step for H100s without a GPU, and read the program. Needs JAX's CUDA plugin (the cuda12 extra).

The compiler's memory figures leave out cuDNN's workspace, which only a real card reports.
"""

import importlib.util
import math
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.experimental import topologies

import jengine
from jengine.kernels import cudnn
from jengine.recipes.load_config import load_config
from jengine.recipes.workloads import QWEN3_1_7B, WORKLOADS
from support import write_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX's CUDA plugin"),
]
HERE = Path(__file__).parent
QWEN3_8B = QWEN3_1_7B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
# What JAX takes of an 80 GB card by default.
USABLE_GIB = 0.75 * 79.1


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    """JAX asks the real device for its compute capability."""
    monkeypatch.setattr(cudnn.fused, "check_compute_capability", lambda _: True)


def compile_for_h100(folder, config, workload, *, devices=1, verb="forward_backward", **settings):
    """The compiled text, and the GiB that a device needs."""
    target = (HERE / "target.txtpb").read_text()
    cards = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x8").devices[:devices]
    model = jengine.load_model(write_config(folder, config), pretrained=False, dtype="bfloat16")
    engine = jengine.Engine(model, optax.adamw(1e-5), mesh=jengine.make_mesh(devices=cards), **settings)
    rng, workload = np.random.default_rng(0), WORKLOADS[workload]
    on_host = engine._collate_on_host(workload.datums(workload.lengths(rng), 1000, rng))
    batch = jax.tree.map(
        lambda sharding, part: jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), part),
        engine._batch_shardings,
        on_host,
    )
    step = {
        "forward": lambda state, batch: (state, engine.forward(state, batch)),
        "forward_backward": lambda state, batch: engine.forward_backward(state, batch, outputs=False),
        "optim_step": lambda state, _: engine.optim_step(state),
    }[verb]
    jitted = jax.jit(step, donate_argnums=0, keep_unused=True, compiler_options=engine.compiler_options)
    compiled = jitted.lower(engine._programs.abstract_state, batch).compile()
    memory = compiled.memory_analysis()
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    gib = (total + memory.temp_size_in_bytes) / 2**30
    print(f"{verb}: {gib:.1f} GiB a device")
    return compiled.as_text(), gib


def attention_calls(text):
    return text.count('"__cudnn$fmhaSoftmax"'), text.count('"__cudnn$fmhaSoftmaxBackward"')


def test_the_dense_step_fits_and_takes_the_fast_paths(tmp_path):
    text, gib = compile_for_h100(tmp_path, QWEN3_1_7B, "dense", microbatch_tokens=16384)
    assert gib < USABLE_GIB
    assert attention_calls(text) == (28, 28)
    products = [line for line in text.splitlines() if 'custom_call_target="__cublas' in line]
    assert len(products) == 3 * (28 * 7 + 1)
    weight_gradients = [line for line in products if re.search(r"= \(f32\[", line)]
    assert len(weight_gradients) == 28 * 7 + 1 and all('"beta":1' in line for line in weight_gradients)
    largest = max(math.prod(map(int, size.split(","))) for size in re.findall(r"(?:bf16|f32)\[([\d,]+)\]", text))
    assert largest // 151936 == 4096  # One chunk of logits, of the 16,384 tokens.


def test_the_optimizer_step_works_in_place(tmp_path):
    _, gib = compile_for_h100(tmp_path, QWEN3_1_7B, "dense", verb="optim_step")
    assert gib < 1.01 * 18 * 1.7206e9 / 2**30  # Masters, two moments and the window in float32, and a bfloat16 copy.


@pytest.mark.parametrize(
    ("settings", "calls", "mask"),
    [
        ({}, (2, 2), "PADDING_CAUSAL"),
        ({"recompute": "none"}, (2, 2), "PADDING_CAUSAL"),
        ({"recompute": "full"}, (4, 2), "PADDING_CAUSAL"),
        ({"packing": False}, (2, 2), "CAUSAL"),
        ({"verb": "forward"}, (2, 0), "PADDING_CAUSAL"),
    ],
    ids=str,
)
def test_mixed_lengths_run_on_cudnn(tmp_path, settings, calls, mask):
    text, _ = compile_for_h100(tmp_path, QWEN3_1_7B | {"num_hidden_layers": 2}, "chat", devices=2, **settings)
    assert attention_calls(text) == calls
    assert set(re.findall(r'"mask_type": ?"(\w+)"', text)) == {mask}


def test_the_qwen3_8b_config_fits_eight_cards_and_moves_the_right_types(tmp_path):
    config = load_config(HERE.parent.parent / "configs/qwen3-8b-8xh100.yaml")
    settings = {"microbatch_tokens": config.train.microbatch_tokens, "recompute": config.train.recompute}
    text, gib = compile_for_h100(tmp_path, QWEN3_8B, "chat", devices=config.mesh.data, **settings)
    assert gib < USABLE_GIB

    def types(collective):
        results = re.findall(rf"= (.*?) {collective}(?:-start)?\(", text)
        return {kind for result in results for kind in re.findall(r"(\w+)\[", result)}

    assert (types("all-gather"), types("reduce-scatter")) == ({"bf16"}, {"f32"})
