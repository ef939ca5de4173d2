"""Read the step as compiled for H100s: its kernels, its memory and what it sends."""

import math
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiling import CONFIGS, MARKS, NEEDS_JLA, USABLE_GIB, compile_verb, cut, gathers, moved

import jengine
from compiled import MOSAIC_KERNEL, cards
from jengine.cli.plan import plan
from jengine.cli.workloads import QWEN3_1_7B, QWEN3_5_2B_TEXT, QWEN3_8B, QWEN3_VL_2B, WORKLOADS
from jengine.kernels import hopper
from jengine.planning.memory import memory
from jengine.planning.run import Run
from jengine.recipes.config.load import load_config
from support import GEMMA4_MOE, write_config

pytestmark = MARKS
PRODUCT = 'custom_call_target="__cublas'
FLOAT32_MATRIX = r"= \(f32\[\d+,\d+\]"
ADDS_IN_PLACE = '"beta":1'


def compile_for_h100(folder, config, workload, *, devices=1, verb="forward_backward", **settings):
    rng, workload = np.random.default_rng(0), WORKLOADS[workload]
    model = jengine.load_model(write_config(folder, config), **workload.settings)
    engine = jengine.Engine(model, optax.adamw(1e-5), mesh=jengine.make_mesh(devices=cards(devices)), **settings)
    return compile_verb(engine, workload.datums(workload.lengths(rng), model, rng), verb)


def cudnn_calls(program):
    return program.count('"__cudnn$fmhaSoftmax"'), program.count('"__cudnn$fmhaSoftmaxBackward"')


def kernel_calls(program, kernel):
    """How often a Mosaic kernel's forward and backward pass are called."""
    calls = program.matches(MOSAIC_KERNEL)
    return calls[f"{kernel}_forward"], calls[f"{kernel}_backward"]


@pytest.mark.parametrize(("hopper", "layers"), [(False, 2), (True, 28)])
def test_the_dense_step_fits_and_takes_the_fast_paths(tmp_path, monkeypatch, hopper, layers):
    monkeypatch.setenv("JENGINE_HOPPER_KERNELS", str(int(hopper)))
    program = compile_for_h100(tmp_path, QWEN3_1_7B | {"num_hidden_layers": layers}, "dense", microbatch_tokens=16384)
    assert program.gib < USABLE_GIB
    assert cudnn_calls(program) == ((0, 0) if hopper else (layers, layers))
    assert kernel_calls(program, "attention") == kernel_calls(program, "mlp") == ((28, 28) if hopper else (0, 0))
    if hopper:
        assert kernel_calls(program, "norm")[1] == 28 * 4 + 2  # The head has two sizes of chunk.
        assert program.count(" sort(") == 2  # Attention's two plans serve every layer.
    assert program.lines(PRODUCT) == 3 * (layers * (7 - hopper) + 2)
    weight_gradient = PRODUCT, r"= \(f32\["
    assert program.lines(*weight_gradient) == program.lines(*weight_gradient, ADDS_IN_PLACE) == layers * 7 + 2
    assert not program.lines(r"= f32\[151936,2048\]\S* (add|broadcast|copy)\(")  # The head adds in place too.
    largest = max(math.prod(map(int, size.split(","))) for size in program.matches(r"(?:bf16|f32)\[([\d,]+)\]"))
    assert largest // 151936 == 4096  # One chunk of logits, of the 16,384 tokens.


def test_sharded_fp8_weights_travel_in_fp8_every_product_is_fp8_and_each_cast_takes_one_pass(tmp_path):
    program = compile_for_h100(tmp_path, QWEN3_1_7B | {"num_hidden_layers": 1}, "dense-fp8", devices=2)
    layer = 2048 * (2 * 2048 + 2 * 1024 + 3 * 6144)
    assert moved(program, "all-gather") == {"f8e4m3fn": 2 * layer, "bf16": 151936 * 2048}
    assert program.count('custom_call_target="__cublas$lt$matmul$f8"') == 7 * 3
    # Four inputs are cast in each pass, and seven gradients, of which the gate's and the up projection's go together.
    assert program.matches(MOSAIC_KERNEL)["fp8_cast"] == 2 * 4 + 7 - 1
    assert not program.lines(r"= \(?(?:f8e|u8)\S*16384\S* (?:fusion|copy|transpose)\(")


def test_without_the_hopper_kernels_each_cast_to_fp8_still_finds_its_maximum_in_the_same_pass(tmp_path, monkeypatch):
    monkeypatch.setenv(hopper.SWITCH, "0")
    program = compile_for_h100(tmp_path, QWEN3_1_7B | {"num_hidden_layers": 1}, "dense-fp8")
    # A maximum's first stage gives a bfloat16 vector.
    reductions = program.matches(r"= (.*?) fusion\(.*kind=kInput").elements()
    maxima = [x for x in reductions if re.search(r"bf16\[\d+\]", x)]
    assert all("f8e" in x for x in maxima) and len(re.findall(r"bf16\[\d+\]", "".join(maxima))) == 4 + 7


def test_fp8_is_fp8_in_a_jit_without_the_engines_options(tmp_path, monkeypatch):
    """There XLA gives the products to Triton, and merges some."""
    monkeypatch.setattr(jengine.Engine, "compiler_options", {})
    monkeypatch.setenv("JENGINE_HOPPER_KERNELS", "0")
    program = compile_for_h100(tmp_path, QWEN3_1_7B | {"num_hidden_layers": 1}, "dense-fp8")
    fp8_types = dict(value.split(" = ") for value in program.matches(r"(%\S+ = f8\w+)\["))
    operands = program.matches(r"(?: dot| custom-call(?=.*__cublas))\((%\S+, %[^,)]+).*/(?:attention|mlp)/")
    found = {tuple(map(fp8_types.get, pair.split(", "))) for pair in operands}
    assert found == {("f8e4m3fn", "f8e4m3fn"), ("f8e5m2", "f8e4m3fn")}


def test_the_moe_step_runs_each_grouped_product_once_and_scatters_no_rows(tmp_path):
    config = WORKLOADS["moe"].config | {"num_hidden_layers": 1}
    program = compile_for_h100(tmp_path, config, "moe", microbatch_tokens=16384)
    calls = program.matches(MOSAIC_KERNEL)
    assert (calls["grouped_matmul"], calls["grouped_outer"], calls["sum_rows"]) == (4, 2, 5)
    assert not program.lines(r"= f32\[(?:1,)?128,\d+,\d+\]\S* (?:fusion|copy)\(")  # The kernel adds in place.
    scattered = program.matches(r'= \w+\[\d+,2048\]\S* scatter\(.*?op_name="([^"]*)"')
    assert scattered and not any("moe" in name for name in scattered)  # The head's and the embedding's.


@pytest.mark.parametrize("shards", [1, 2])
def test_experts_in_fp8_get_their_rows_as_bytes_and_only_bytes_are_transposed(tmp_path, shards):
    rng, workload = np.random.default_rng(0), WORKLOADS["moe"]
    folder = write_config(tmp_path, workload.config | {"num_hidden_layers": 1})
    model = jengine.load_model(folder, **workload.settings | {"fp8": "delayed", "fp8_experts": True})
    mesh = jengine.make_mesh(expert=shards, devices=cards(shards))
    engine = jengine.Engine(model, optax.adamw(1e-5), mesh=mesh, microbatch_tokens=16384, recompute="none")
    program = compile_verb(engine, workload.datums(workload.lengths(rng), model, rng), "forward_backward")
    calls = program.matches(MOSAIC_KERNEL)
    # Several shards have a loop for further rounds, whose backward pass projects again.
    assert (calls["fp8_grouped_matmul"], calls["fp8_grouped_outer"]) == {1: (4, 2), 2: (9, 4)}[shards]
    assert not calls["grouped_matmul"] and not calls["grouped_outer"]
    assert not program.lines(r"= (?:bf16|f32)\[(?:768|1536|2048),\d{6}\]")
    exchanged = program.matches(r"= (\w+)\[\d+,2048\]\S* ragged-all-to-all(?:-done)?\(")
    assert exchanged == {1: {}, 2: {"u8": 2 * 3, "bf16": 2 * 2}}[shards]


@NEEDS_JLA
def test_the_hybrid_step_takes_the_fast_paths_and_recomputes_no_output_of_the_delta_rule(tmp_path, caplog):
    config = cut(QWEN3_5_2B_TEXT, num_hidden_layers=4)
    program = compile_for_h100(tmp_path, config, "hybrid", microbatch_tokens=8192)
    attending = config["num_hidden_layers"] // 4
    calls = program.matches(MOSAIC_KERNEL)
    assert cudnn_calls(program) == (attending, attending)
    assert calls["gdr_fused_fwd"] == calls["gdr_chunk_grads"] == 3 * attending
    assert program.gib < USABLE_GIB and "slow" not in caplog.text


def test_without_its_extra_the_hybrid_step_compiles_and_says_what_it_lacks(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "jla", None)
    config = QWEN3_5_2B_TEXT | {"num_hidden_layers": 1}
    program = compile_for_h100(tmp_path, config, "hybrid", microbatch_tokens=8192)
    assert not any("gdr" in kernel for kernel in program.matches(MOSAIC_KERNEL))
    assert "Gated DeltaNet runs on the slow portable kernel: the fast one needs the deltanet extra" in caplog.text


def test_the_lora_step_makes_no_gradient_of_its_base(tmp_path):
    program = compile_for_h100(tmp_path, QWEN3_8B | {"num_hidden_layers": 2}, "lora", recompute="none")
    gradients = program.matches(rf"= \(f32\[(\d+,\d+)\].*{PRODUCT}")
    # A layer has seven Bs, and four As once those of one input are joined. The MLP's kernel pads ranks to 64.
    assert gradients.total() == 2 * (7 + 4) and all({"16", "48", "64"} & {*shape.split(",")} for shape in gradients)
    assert program.matches(MOSAIC_KERNEL)["mlp_backward"] == 2


def test_a_micro_batch_full_of_images_takes_the_fast_paths_and_its_plan_is_within_15_percent(tmp_path):
    config = QWEN3_VL_2B | {
        "text_config": cut(QWEN3_VL_2B["text_config"], num_hidden_layers=2),
        "vision_config": cut(QWEN3_VL_2B["vision_config"], depth=4, deepstack_visual_indexes=[0]),
    }
    model = jengine.load_model(write_config(tmp_path, config), pretrained=False, dtype="bfloat16")
    engine = jengine.Engine(model, optax.adamw(1e-5), mesh=jengine.make_mesh(devices=cards(1)), microbatch_tokens=4096)
    ids, pixels = np.full(4096, config["image_token_id"]), np.zeros((128 * 128, 1536), np.float32)
    inputs = {"input_ids": ids, "pixel_values": pixels, "image_grid_thw": [(1, 128, 128)]}
    datum = jengine.Datum(inputs, {"target_tokens": 0 * ids, "weights": np.ones(4096)})
    program = compile_verb(engine, [datum] * 2, "forward_backward")
    planned = sum(memory(Run(model, {}, 2, 4096, 4096)).values()) / 2**30
    print(f"{program.gib:.1f} GiB compiled, {planned:.1f} GiB planned")
    assert planned == pytest.approx(program.gib, rel=0.15)

    tower, layers = config["vision_config"], config["text_config"]["num_hidden_layers"]
    assert kernel_calls(program, "attention") == (tower["depth"] + layers,) * 2 and program.count(" sort(") == 4
    of_tower = PRODUCT, FLOAT32_MATRIX, "/(tower|projector)/"
    assert program.lines(*of_tower) == 4 * tower["depth"] + 2 * (1 + len(tower["deepstack_visual_indexes"]))
    assert program.lines(*of_tower, ADDS_IN_PLACE) == program.lines(*of_tower)


def test_a_sliding_window_runs_on_the_hopper_kernel(tmp_path, caplog):
    config = QWEN3_1_7B | {"model_type": "mistral", "num_hidden_layers": 1, "sliding_window": 1024}
    program = compile_for_h100(tmp_path, config, "dense", recompute="none")
    assert kernel_calls(program, "attention") == kernel_calls(program, "mlp") == (1, 1) and "slow" not in caplog.text


def test_gemma4s_wide_heads_narrow_experts_and_two_way_images_stay_on_the_hopper_kernels(tmp_path, caplog):
    """Two layers of the 26B. On two cards, where XLA crashes on an empty input such as unused position shifts."""
    sizes = {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8}
    experts = {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    text = GEMMA4_MOE | sizes | experts | {"num_hidden_layers": 2, "global_head_dim": 512, "sliding_window": 1024}
    config = {"model_type": "gemma4", "text_config": text, "vision_config": {"num_hidden_layers": 1}}
    model = jengine.load_model(write_config(tmp_path, config), pretrained=False, dtype="bfloat16")
    engine = jengine.Engine(model, optax.adamw(1e-5), mesh=jengine.make_mesh(devices=cards(2)), microbatch_tokens=4096)
    ids, places = np.where(np.arange(4096) < 256, 258880, 5), [[(x, y) for y in range(48) for x in range(48)]]
    inputs = {"input_ids": ids, "pixel_values": np.zeros((1, 48**2, 768), np.float32), "image_position_ids": places}
    datum = jengine.Datum(inputs, {"target_tokens": 0 * ids, "weights": np.ones(4096)})
    program = compile_verb(engine, [datum] * 2, "forward_backward")
    calls = program.matches(MOSAIC_KERNEL)
    assert [calls[f"wide_attention_{name}"] for name in ("forward", "queries", "keys", "values")] == [2] * 4
    assert (calls["attention_backward"], calls["grouped_matmul"], calls["grouped_outer"]) == (1, 8, 4)
    assert cudnn_calls(program) == (0, 0) and "cuDNN's workspace" not in memory(Run(model, {}, 2, 4096, 4096))
    assert program.gib < USABLE_GIB and "slow" not in caplog.text


def test_one_sample_of_131072_tokens_fits(tmp_path):
    program = compile_for_h100(tmp_path, QWEN3_1_7B, "long", recompute="full")
    assert program.gib < USABLE_GIB
    assert kernel_calls(program, "attention") == kernel_calls(program, "mlp") == (2 * 28, 28)


def test_the_optimizer_step_works_in_place(tmp_path):
    config = cut(QWEN3_1_7B, num_hidden_layers=4)
    program = compile_for_h100(tmp_path, config, "dense", verb="optim_step")
    weights = 151936 * 2048 + config["num_hidden_layers"] * 2048 * (2 * 2048 + 2 * 1024 + 3 * 6144)
    # Masters, two moments and the accumulator in float32, and a bfloat16 copy.
    assert program.gib < 1.01 * 18 * weights / 2**30


@pytest.mark.parametrize(
    ("settings", "calls", "mask"),
    [
        ({}, (2, 2), "PADDING_CAUSAL"),
        ({"recompute": "full"}, (4, 2), "PADDING_CAUSAL"),
        ({"packing": False}, (14, 14), "CAUSAL"),  # A graph for each length of row, from 8,192 down to 128.
    ],
    ids=str,
)
def test_without_the_hopper_kernels_mixed_lengths_run_on_cudnn(tmp_path, monkeypatch, settings, calls, mask):
    monkeypatch.setenv("JENGINE_HOPPER_KERNELS", "0")
    program = compile_for_h100(tmp_path, QWEN3_1_7B | {"num_hidden_layers": 2}, "chat", devices=2, **settings)
    assert cudnn_calls(program) == calls
    assert set(program.matches(r'"mask_type": ?"(\w+)"')) == {mask}


def test_forward_alone_runs_no_backward_kernel(tmp_path):
    program = compile_for_h100(tmp_path, QWEN3_1_7B | {"num_hidden_layers": 2}, "chat", devices=2, verb="forward")
    assert kernel_calls(program, "attention") == kernel_calls(program, "mlp") == (2, 0)


def test_the_qwen3_8b_config_fits_eight_cards_and_moves_no_more_than_it_must(tmp_path):
    config = load_config(CONFIGS / "qwen3-8b-8xh100.yaml", [f"model.name={write_config(tmp_path, QWEN3_8B)}"])
    settings = {"microbatch_tokens": config.train.microbatch_tokens, "recompute": config.train.recompute}
    program = compile_for_h100(tmp_path, QWEN3_8B, "chat", devices=config.mesh.data, **settings)
    planned = sum(plan(config, 8)["memory_bytes"].values()) / 2**30
    assert program.gib < USABLE_GIB and planned < USABLE_GIB
    assert planned == pytest.approx(program.gib, rel=0.15)

    # A micro-batch gathers a layer for each pass and the two tables once, and reduces each gradient once.
    layers = 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    tables = 2 * 151936 * 4096
    assert moved(program, "all-gather") == {"bf16": 2 * layers + tables}
    assert moved(program, "reduce-scatter") == {"f32": (layers + tables) // 8}
    assert moved(program, "all-reduce").total() < 1e6  # The norms' gradients and the statistics.
    overlapped, waited_for = gathers(program)
    print(f"{overlapped} gathers overlap other work, and {waited_for} do not")
    assert overlapped > 10 * waited_for


@pytest.mark.parametrize("devices", [1, 8])
def test_among_several_cards_no_block_of_a_kernel_holds_a_multiprocessor_for_long(devices):
    """At Llama-3-70B's widths. A block that stayed to the end would keep NCCL waiting for 6 to 13 ms."""
    mesh, (tokens, width, inner) = jengine.make_mesh(devices=cards(devices)), (8192, 8192, 28672)
    mlp, grouped = hopper.load("mlp"), hopper.load("grouped")

    def kernels():
        x, wide, weight = (jnp.zeros(shape, "bfloat16") for shape in ((tokens, width), (tokens, inner), (inner, width)))
        owners, bounds = jnp.zeros(tokens // 128, int), jnp.zeros(2, int)
        mlp.forward([(x, weight, weight)], "silu")
        mlp.backward([(x, weight.T)], wide, wide, "silu")
        grouped.matmul(x, weight[None], owners, bounds, transposed=True)
        grouped.outer(x, wide, bounds, None)

    common = hopper.load("common")
    with mock.patch.object(common, "launch", wraps=common.launch) as launch:
        jax.eval_shape(jax.shard_map(kernels, mesh=mesh, in_specs=(), out_specs=None, check_vma=False))
    for call, products in zip(launch.call_args_list, (2, 1, 1, 1), strict=True):
        blocks = math.prod(call.kwargs["grid"] + call.kwargs.get("cluster", ()))
        seconds_a_block = products * 2 * tokens * width * inner / blocks / (600e12 / 132)
        assert blocks == 132 if devices == 1 else 1e-4 < seconds_a_block < 3e-4
