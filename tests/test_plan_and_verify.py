"""`jengine plan` against hand calculations and the traced step, and the layout that `jengine verify` compares with."""

import dataclasses
import json
import math
import re
import shlex
from collections import Counter
from pathlib import Path

import jax
import optax
import pytest

import jengine
from jengine.cli.main import main
from jengine.cli.workloads import QWEN3_VL_2B
from jengine.kernels.attention import BLOCKWISE_CPU, CUDNN
from jengine.planning.memory import memory
from jengine.planning.run import Run
from jengine.planning.search import alternatives, fitting_settings, plainest, with_fitting_tokens
from jengine.planning.traffic import traffic
from support import EXPERTS, LLAMA3_8B, LLAMA3_70B, TINY, equations, make_engine, random_datums, write_config

CONFIGS = Path(__file__).parent.parent / "configs"
GIB, LLAMA_PARAMETERS = 2**30, 8_030_261_248


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("llama"), LLAMA3_8B)


@pytest.fixture
def plan(llama, capsys):
    def run(*words):
        assert main(["plan", str(CONFIGS / "llama3-8b-8xh100.yaml"), f"model.name={llama}", *words]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in words else text

    return run


@pytest.mark.quick
def test_the_plan_of_llama_on_eight_cards_is_the_one_worked_out_by_hand(plan):
    figures = plan("--devices", "8", "--json")
    parts = {"master weights": 4, "optimizer state": 8, "compute copy": 2, "gradients": 4}
    expected = {name: size * LLAMA_PARAMETERS / 8 for name, size in parts.items()}
    # Of each layer: its input, q, attention, the sum after it, k and v, gate and up, and 32 float32 log-sums.
    expected["saved activations"] = 32 * 8192 * (2 * (4 * 4096 + 2 * 1024 + 2 * 14336) + 4 * 32)
    assert {name: figures["memory_bytes"][name] for name in expected} == pytest.approx(expected, rel=0.002)
    assert (figures["fits"], figures["bubble"], figures["microbatches"]) == (True, 0, 256 / 8)


def test_a_run_that_does_not_fit_is_given_meshes_that_do(plan):
    long = ["--devices", "16", "mesh.data=16", "data.max_length=131072", "train.microbatch_tokens=131072"]
    text = plan(*long)
    assert "It does not fit an 80 GB card" in text
    offers = re.findall(r"  (mesh\..*)", text)
    assert len(offers) >= 2 and all("It fits" in plan(*long, *offer.split()) for offer in offers[:2])
    assert "No mesh fits" in plan("--devices", "1", "mesh.data=1")


def test_a_tensor_axis_is_offered_with_the_micro_batch_of_one_device(tmp_path):
    """The state takes 19 GiB on each card, and four samples are too few for FSDP."""
    folder = write_config(tmp_path, LLAMA3_70B | {"num_hidden_layers": 8})
    model = jengine.load_model(folder, pretrained=False, dtype="bfloat16")
    best, *_ = alternatives(Run(model, {}, 4, 8192), 8, 34 * GIB)
    assert (best.sizes["tensor"], best.tokens, best.recompute) == (8, 8192, "selective")


def test_offload_moves_the_state_and_the_layers_inputs_to_the_host(plan):
    figures = plan(
        "--json", "train.recompute=full", "train.offload=[optimizer,activations]", "optimizer.name=adamw_bf16"
    )
    state = 4 * LLAMA_PARAMETERS / 8
    expected = {"master weights": state, "optimizer state": state, "saved activations": 32 * 8192 * 4096 * 2}
    assert figures["devices"] == 8 and figures["host_bytes"] == pytest.approx(expected, rel=0.002)
    # Only the norms' weights stay, and one layer's input.
    assert [figures["memory_bytes"][name] for name in expected] == [4 * 65 * 4096, 4 * 65 * 4096, 8192 * 4096 * 2]


def test_a_run_on_a_small_card_is_given_changes_that_fit_it(plan):
    small = ["mesh.data=1", "--gpu", "rtx4090", "--gpu-memory", "16"]
    text = plan(*small)
    assert "It does not fit a card of 16 GiB, of which 14.4 GiB" in text and "cuDNN's workspace" in text
    # LoRA's base alone is 15 GiB in bfloat16.
    offers = [shlex.split(x) for x in re.findall(r"\d  ([a-z].*)", text.partition("Changes that fit")[2])]
    assert offers and all(x[0] == "model.lora.rank=16" and x[1].startswith("model.quantize=") for x in offers)
    assert "It fits" in plan(*small, *offers[0])


def test_a_long_sample_is_offered_a_micro_batch_of_its_own_length(llama):
    model = jengine.load_model(llama, pretrained=False, dtype="bfloat16")
    run = Run(model, {"context": 8}, 1, 1_100_000, recompute="full", offload=frozenset(["activations"]))
    # A device holds 17 GiB of state, and about 13 hidden states: of 2 GiB in a micro-batch of 2M, and of 1.05 here.
    assert run.tokens == 2**21 and fitting_settings(run, 40 * GIB).microbatch_tokens == 1_100_800


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["plan", "--devices", "12", "mesh.context=8"], r"does not fit 12 device.*\[1, 2, 3, 4, 6, 12\]"),
        (["plan", "--devices", "64", "mesh.pipeline=64"], r"more than the model's 32 layer.*\[1, 2, 4, 8, 16, 32\]"),
        (["plan", "--gpu-memory", "nan"], "--gpu-memory: expected a number of GiB above 0"),
        (["plan", "mesh.pipeline=2", "train.offload=activations"], "offload: a pipeline keeps its activations"),
        (["plan", "--devices", "0"], "--devices: plan takes 1 to 16,384"),
        (["plan", "--devices", "1", "train.microbatch_tokens=64"], "max_length=2048 tokens does not fit"),
        (["plan", "--devices", "2", "mesh.expert=2"], "mesh.expert"),
        # The folder holds no weights, and the message is not about them.
        (["train", f"data.train={__file__}", "mesh.pipeline=8", "train.pipeline_chunks=5"], r"\[1, 2, 3, 4\]"),
        (["verify", f"data.train={__file__}", "--samples", "0"], "--samples: expected a positive"),
        (["train", f"data.train={__file__}", "--num-processes", "2"], "pass --coordinator-address"),
    ],
)
def test_a_mistake_exits_with_status_2_before_any_weight_is_read(llama, capsys, words, message):
    assert main([*words, f"model.name={llama}"]) == 2
    assert re.search(f"jengine: error: .*{message}", capsys.readouterr().err)


@pytest.mark.parametrize(("length", "tokens"), [(512, 4096), (5000, 8192)])
def test_an_unset_micro_batch_shrinks_to_fit_but_holds_a_sample(llama, length, tokens):
    """On four cards the state takes 33.7 GiB, and 8,192 tokens keep 23.5 more, beside the working memory."""
    run = Run(jengine.load_model(llama, pretrained=False, dtype="bfloat16"), {"data": 4}, 256, length)
    assert with_fitting_tokens(run, 64 * GIB).tokens == tokens
    assert with_fitting_tokens(run, 200 * GIB).tokens == 8192


@pytest.mark.parametrize(
    ("config", "optimizer", "limit", "tokens"),
    [
        (TINY, optax.adam(1), None, 256),
        (TINY, optax.adam(1), 2**40, 256),
        (TINY, optax.adam(1), 1, 32),
        (TINY | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4}, None, 2**40, 512),
    ],
)
def test_an_engine_takes_the_micro_batch_that_its_devices_have_room_for(
    tmp_path, monkeypatch, config, optimizer, limit, tokens
):
    if limit is not None:
        monkeypatch.setattr("jengine.step.platform.memory_limit", lambda _: limit)
    model = jengine.load_model(write_config(tmp_path, config), pretrained=False)
    engine = make_engine(model, optimizer, {"context": 2})
    assert engine.collate(random_datums(0, [20] * 200)).tokens.datum.shape[2] == 2 * tokens
    assert engine.collate(random_datums(0, [2000])).tokens.datum.shape[2] == 2048
    assert engine._programs.moments == pytest.approx(2 if optimizer else 0, abs=1e-3)


@pytest.mark.parametrize(
    ("words", "slots"), [([], 32), (["train.packing=false"], 1), (["model.overrides.head_dim=128"], 0)], ids=str
)
def test_the_plan_counts_cudnns_workspace_for_wide_heads(tmp_path, capsys, words, slots):
    settings = [f"model.name={write_config(tmp_path, TINY | {'head_dim': 256})}", "train.microbatch_tokens=2048"]
    assert main(["plan", *settings, *words, "train.batch_size=64", "--devices", "1", "--json"]) == 0
    parts = json.loads(capsys.readouterr().out)["memory_bytes"]
    assert parts.get("cuDNN's workspace", 0) == 13 * slots * 2048 * 4 * 256


def test_an_engine_leaves_room_for_its_kernels_workspace(tmp_path, monkeypatch):
    model = jengine.load_model(write_config(tmp_path, TINY), pretrained=False)
    without = sum(memory(Run(model, {}, 16, 256, 256), moments=0).values())
    monkeypatch.setattr("jengine.step.platform.memory_limit", lambda _: without / 0.85)
    with_slots = dataclasses.replace(BLOCKWISE_CPU, slot_counts=CUDNN.slot_counts)
    for kernel, fits in ((BLOCKWISE_CPU, True), (with_slots, False)):
        monkeypatch.setattr("jengine.step.step.choose_attention", lambda *_, kernel=kernel, **__: kernel)
        batch = make_engine(model, None).collate(random_datums(0, [20] * 200))
        assert (batch.tokens.datum.shape[2] == 256) == fits


def test_an_engine_leaves_its_reserved_bytes_alone(tmp_path, monkeypatch):
    model = jengine.load_model(write_config(tmp_path, TINY), pretrained=False)
    needed = sum(memory(Run(model, {}, 16, 256, 256), moments=0).values())
    monkeypatch.setattr("jengine.step.platform.memory_limit", lambda _: 3 * needed)
    for reserved, fits in ((needed, True), (2 * needed, False)):
        batch = make_engine(model, reserved_bytes=reserved).collate(random_datums(0, [20] * 200))
        assert (batch.tokens.datum.shape[2] == 256) == fits


def test_the_plan_counts_a_towers_activations_unless_it_is_frozen(tmp_path):
    def kept(**settings):
        model = jengine.load_model(write_config(tmp_path, QWEN3_VL_2B), pretrained=False, dtype="bfloat16", **settings)
        return memory(Run(model, {}, 8, 8192, recompute="full"))["saved activations"]

    # The inputs of 28 layers for each token, and of 24 layers and the last projector for each of its 4 patches.
    language, tower = 8192 * 28 * 2048 * 2, 8192 * 4 * 25 * 1024 * 2
    assert kept() == pytest.approx(language + tower, rel=0.01)
    assert kept(freeze="visual") < language + tower / 25


def test_a_frozen_base_adds_nothing_to_the_traffic_between_replicas(tiny_folder):
    model = jengine.load_model(tiny_folder, pretrained=False, lora=jengine.Lora(2, targets="q_proj"))
    # Two layers' A and B of 2 x 32 in float32, of which a ring of two sends half, twice.
    assert traffic(Run(model, {"replica": 2}, 2, 100))["once a step"] == 2 * 2 * 64 * 4


@pytest.mark.parametrize(("fp8_experts", "bytes_a_value"), [(False, 5 * 2), (True, 3 * 1 + 2 * 2)])
def test_rows_go_out_to_experts_in_fp8_as_bytes(tmp_path, fp8_experts, bytes_a_value):
    """They go out three times and come back twice, and half of them are for the other shard."""
    folder = write_config(tmp_path, TINY | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 3})
    model = jengine.load_model(folder, pretrained=False, dtype="bfloat16", fp8="delayed", fp8_experts=fp8_experts)
    values = 2 * 64 * 3 * 32  # Layers, tokens, experts for each, and the width.
    assert (
        traffic(Run(model, {"expert": 2}, 2, 64, 64, recompute="none"))["routed tokens"] == values * bytes_a_value / 2
    )


def test_the_offer_of_lora_turns_the_experts_fp8_off(plan, tmp_path):
    config = LLAMA3_8B | {"model_type": "mixtral", "num_local_experts": 2, "num_hidden_layers": 4}
    words = [
        f"model.name={write_config(tmp_path, config)}",
        "mesh.data=1",
        "model.fp8=delayed",
        "model.fp8_experts=true",
    ]
    offers = plan("--json", "--gpu-memory", "12", *words)["changes_that_fit"]
    assert ["model.lora.rank=16", "model.fp8_experts=false"] in [offer["overrides"][:2] for offer in offers]


def test_the_planned_state_is_what_a_device_holds(tiny_folder):
    model = jengine.load_model(tiny_folder, pretrained=False, dtype="bfloat16", num_hidden_layers=7)
    sizes = {"pipeline": 2, "data": 2, "context": 2}
    state = make_engine(model, optax.adam(0.1), sizes, pipeline_chunks=2)._programs.abstract_state
    held = [
        sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(part) if x.ndim)
        for part in (state.params, state.opt_state, state.compute, state.accumulator.gradients)
    ]
    # By hand. Matrices are split, and the weights of norms are not. The embedding is tied to the head.
    matrices, norms, embedding = 32 * (2 * 32 + 2 * 16 + 3 * 45), 2 * 32 + 2 * 8, 263 * 32
    masters = (7 * matrices + embedding) // 8 + 7 * norms + 32
    copies = (4 * matrices + embedding) // 4 + 4 * norms + 32  # Each stage has room for 2 chunks of 2 layers.
    assert held == [4 * masters, 8 * masters, 2 * copies, 4 * copies]
    assert list(memory(Run(model, sizes, 4, 100, pipeline_chunks=2)).values())[:4] == held


@pytest.mark.parametrize(
    ("strategy", "recompute", "tensor"),
    [
        *((strategy, "selective", tensor) for strategy in ("all_gather", "all_to_all") for tensor in (1, 2)),
        *(("all_to_all", recompute, 1) for recompute in ("none", "full")),
    ],
)
def test_the_planned_traffic_is_that_of_the_traced_steps_collectives(tiny_folder, strategy, recompute, tensor):
    model = jengine.load_model(tiny_folder, pretrained=False, dtype="bfloat16")
    sizes = {"data": 2, "context": 4 // tensor, "tensor": tensor}
    settings = {"context_strategy": strategy, "recompute": recompute}
    engine = make_engine(model, mesh=sizes, microbatch_tokens=64, **settings)
    step = jax.make_jaxpr(lambda *inputs: engine.forward_backward(*inputs, outputs=False))
    kinds, sent = {"data": "weights and gradients", "context": "attention", "tensor": "tensor axis"}, Counter()
    for found in equations(step(engine._programs.abstract_state, engine.collate(random_datums(0, [64]))).jaxpr):
        if found.primitive.name in ("all_gather", "reduce_scatter", "all_to_all"):
            whole = max(x.aval.size * x.aval.dtype.itemsize for x in (*found.invars, *found.outvars))
            axes = [axis for axis in kinds if axis in found.params["axis_name"]]
            sent[kinds[axes[0]]] += whole * (1 - 1 / math.prod(sizes[axis] for axis in axes))
    planned = traffic(Run(model, sizes, 2, 64, 64, **settings))
    assert len(sent) == 1 + tensor and {name: planned[name] for name in sent} == sent


@pytest.mark.parametrize(
    ("length", "gib", "sizes"),
    [(2048, 100, {}), (2048, 60, {"data": 8}), (131072, 40, {"data": 4, "context": 2}), (2048, 1, None)],
)
def test_the_plainest_layout_is_one_device_then_fsdp_then_context(llama, length, gib, sizes):
    run = plainest(jengine.load_model(llama, pretrained=False, dtype="bfloat16"), length, 8, gib * GIB)
    assert (run and {axis: size for axis, size in run.sizes.items() if size > 1}) == sizes


@pytest.mark.parametrize(("gib", "offload"), [(100, set()), (60, {"optimizer"})])
def test_the_plainest_layout_offloads_only_if_it_must(llama, gib, offload):
    """Masters take 30 GiB, and the compute copy and gradients 45."""
    model = jengine.load_model(llama, pretrained=False, dtype="bfloat16")
    assert plainest(model, 2048, 1, gib * GIB, frozenset(["optimizer"])).offload == offload
