"""Read the step as compiled for H100s: its kernels, its memory and what it sends."""

import collections
import math
import re

import numpy as np
import optax
import pytest
from compiling import CONFIGS, MARKS, USABLE_GIB, cards, compile_verb, cut, moved

import jengine
from jengine.cli.workloads import QWEN3_1_7B, QWEN3_8B, QWEN3_VL_2B, WORKLOADS
from jengine.planning.memory import memory
from jengine.planning.run import Run
from jengine.recipes.config.load import load_config
from support import write_config

pytestmark = MARKS


def compile_for_h100(folder, config, workload, *, devices=1, verb="forward_backward", **settings):
    rng, workload = np.random.default_rng(0), WORKLOADS[workload]
    options = {"dtype": "bfloat16", "lora": workload.lora, "fp8": workload.fp8}
    model = jengine.load_model(write_config(folder, config), pretrained=False, **options)
    engine = jengine.Engine(model, optax.adamw(1e-5), mesh=jengine.make_mesh(devices=cards(devices)), **settings)
    return compile_verb(engine, workload.datums(workload.lengths(rng), model, rng), verb)


def cudnn_calls(text):
    return text.count('"__cudnn$fmhaSoftmax"'), text.count('"__cudnn$fmhaSoftmaxBackward"')


def mosaic_calls(text):
    return collections.Counter(re.findall(r'custom_call_target="mosaic_gpu.*?op_name="[^"]*?(\w+)/\w+"', text))


def kernel_calls(text, kernel):
    """How often a Mosaic kernel's forward and backward pass are called."""
    calls = mosaic_calls(text)
    return calls[f"{kernel}_forward"], calls[f"{kernel}_backward"]


@pytest.mark.parametrize(("hopper", "layers"), [(False, 2), (True, 28)])
def test_the_dense_step_fits_and_takes_the_fast_paths(tmp_path, monkeypatch, hopper, layers):
    monkeypatch.setenv("JENGINE_HOPPER_KERNELS", str(int(hopper)))
    text, gib = compile_for_h100(tmp_path, QWEN3_1_7B | {"num_hidden_layers": layers}, "dense", microbatch_tokens=16384)
    assert gib < USABLE_GIB
    assert cudnn_calls(text) == ((0, 0) if hopper else (layers, layers))
    assert kernel_calls(text, "attention") == kernel_calls(text, "mlp") == ((28, 28) if hopper else (0, 0))
    if hopper:
        assert kernel_calls(text, "norm")[1] == 28 * 4 + 2  # The head has two sizes of chunk.
        assert text.count(" sort(") == 2  # Attention's two plans serve every layer.
    products = [line for line in text.splitlines() if 'custom_call_target="__cublas' in line]
    assert len(products) == 3 * (layers * (7 - hopper) + 2)
    weight_gradients = [line for line in products if re.search(r"= \(f32\[", line)]
    assert len(weight_gradients) == layers * 7 + 2 and all('"beta":1' in line for line in weight_gradients)
    assert not re.search(r"= f32\[151936,2048\]\S* (add|broadcast|copy)\(", text)  # The head adds to the window too.
    largest = max(math.prod(map(int, size.split(","))) for size in re.findall(r"(?:bf16|f32)\[([\d,]+)\]", text))
    assert largest // 151936 == 4096  # One chunk of logits, of the 16,384 tokens.


def test_sharded_fp8_weights_travel_in_fp8_every_product_is_fp8_and_each_cast_takes_one_pass(tmp_path):
    text, _ = compile_for_h100(tmp_path, QWEN3_1_7B | {"num_hidden_layers": 1}, "dense-fp8", devices=2)
    layer = 2048 * (2 * 2048 + 2 * 1024 + 3 * 6144)
    assert moved(text, "all-gather") == {"f8e4m3fn": 2 * layer, "bf16": 151936 * 2048}
    assert text.count('custom_call_target="__cublas$lt$matmul$f8"') == 7 * 3
    # A maximum's first stage gives a bfloat16 vector. There are four inputs and seven gradients.
    maxima = [x for x in re.findall(r"= (.*?) fusion\(.*kind=kInput", text) if re.search(r"bf16\[\d+\]", x)]
    assert all("f8e" in x for x in maxima) and len(re.findall(r"bf16\[\d+\]", "".join(maxima))) == 4 + 7


def test_fp8_is_fp8_in_a_jit_without_the_engines_options(tmp_path, monkeypatch):
    """There XLA gives the products to Triton, and merges some."""
    monkeypatch.setattr(jengine.Engine, "compiler_options", {})
    monkeypatch.setenv("JENGINE_HOPPER_KERNELS", "0")
    text, _ = compile_for_h100(tmp_path, QWEN3_1_7B | {"num_hidden_layers": 1}, "dense-fp8")
    types = dict(re.findall(r"(%\S+) = (\w+)\[", text))
    products = re.findall(r"(?: dot| custom-call(?=.*__cublas))\((%\S+), (%[^,)]+).*/(?:attention|mlp)/", text)
    assert {(types[a], types[b]) for a, b in products} == {("f8e4m3fn", "f8e4m3fn"), ("f8e5m2", "f8e4m3fn")}


def test_the_moe_step_runs_each_grouped_product_once_and_scatters_no_rows(tmp_path):
    config = WORKLOADS["moe"].config | {"num_hidden_layers": 1}
    text, _ = compile_for_h100(tmp_path, config, "moe", microbatch_tokens=16384)
    calls = mosaic_calls(text)
    assert (calls["grouped_matmul"], calls["grouped_outer"], calls["sum_rows"]) == (4, 2, 5)
    scattered = re.findall(r'= \w+\[\d+,2048\]\S* scatter\(.*?op_name="([^"]*)"', text)
    assert scattered and not any("moe" in name for name in scattered)  # The head's and the embedding's.


def test_the_lora_step_makes_no_gradient_of_its_base(tmp_path):
    text, _ = compile_for_h100(tmp_path, QWEN3_8B | {"num_hidden_layers": 2}, "lora", recompute="none")
    gradients = re.findall(r'= \(f32\[(\d+),(\d+)\].*custom_call_target="__cublas', text)
    assert len(gradients) == 2 * 7 * 2 and all("16" in shape for shape in gradients)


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
    text, gib = compile_verb(engine, [datum] * 2, "forward_backward")
    planned = sum(memory(Run(model, {}, 2, 4096, 4096)).values()) / 2**30
    print(f"{gib:.1f} GiB compiled, {planned:.1f} GiB planned")
    assert planned == pytest.approx(gib, rel=0.15)

    tower, layers = config["vision_config"], config["text_config"]["num_hidden_layers"]
    assert kernel_calls(text, "attention") == (tower["depth"] + layers,) * 2 and text.count(" sort(") == 4
    products = re.findall(r'= \(f32\[\d+,\d+\].*custom_call_target="__cublas.*', text)
    of_tower = [line for line in products if re.search(r"/(tower|projector)/", line)]
    assert len(of_tower) == 4 * tower["depth"] + 2 * (1 + len(tower["deepstack_visual_indexes"]))
    assert all('"beta":1' in line for line in of_tower)


def test_a_sliding_window_runs_on_the_hopper_kernel(tmp_path, caplog):
    config = QWEN3_1_7B | {"model_type": "mistral", "num_hidden_layers": 1, "sliding_window": 1024}
    text, _ = compile_for_h100(tmp_path, config, "dense", recompute="none")
    assert kernel_calls(text, "attention") == kernel_calls(text, "mlp") == (1, 1) and "slow" not in caplog.text


def test_one_sample_of_131072_tokens_fits(tmp_path):
    text, gib = compile_for_h100(tmp_path, QWEN3_1_7B, "long", recompute="full")
    assert gib < USABLE_GIB
    assert kernel_calls(text, "attention") == kernel_calls(text, "mlp") == (2 * 28, 28)


def test_the_optimizer_step_works_in_place(tmp_path):
    config = cut(QWEN3_1_7B, num_hidden_layers=4)
    _, gib = compile_for_h100(tmp_path, config, "dense", verb="optim_step")
    weights = 151936 * 2048 + config["num_hidden_layers"] * 2048 * (2 * 2048 + 2 * 1024 + 3 * 6144)
    assert gib < 1.01 * 18 * weights / 2**30  # Masters, two moments and the window in float32, and a bfloat16 copy.


@pytest.mark.parametrize(
    ("settings", "calls", "mask"),
    [
        ({}, (2, 2), "PADDING_CAUSAL"),
        ({"recompute": "full"}, (4, 2), "PADDING_CAUSAL"),
        ({"packing": False}, (2, 2), "CAUSAL"),
    ],
    ids=str,
)
def test_without_the_hopper_kernels_mixed_lengths_run_on_cudnn(tmp_path, monkeypatch, settings, calls, mask):
    monkeypatch.setenv("JENGINE_HOPPER_KERNELS", "0")
    text, _ = compile_for_h100(tmp_path, QWEN3_1_7B | {"num_hidden_layers": 2}, "chat", devices=2, **settings)
    assert cudnn_calls(text) == calls
    assert set(re.findall(r'"mask_type": ?"(\w+)"', text)) == {mask}


def test_forward_alone_runs_no_backward_kernel(tmp_path):
    text, _ = compile_for_h100(tmp_path, QWEN3_1_7B | {"num_hidden_layers": 2}, "chat", devices=2, verb="forward")
    assert kernel_calls(text, "attention") == kernel_calls(text, "mlp") == (2, 0)


def test_the_qwen3_8b_config_fits_eight_cards_and_moves_no_more_than_it_must(tmp_path):
    config = load_config(CONFIGS / "qwen3-8b-8xh100.yaml")
    settings = {"microbatch_tokens": config.train.microbatch_tokens, "recompute": config.train.recompute}
    model = cut(QWEN3_8B, num_hidden_layers=12)
    text, gib = compile_for_h100(tmp_path, model, "chat", devices=config.mesh.data, **settings)
    assert gib < USABLE_GIB

    # A micro-batch gathers a layer for each pass and the two tables once, and reduces each gradient once.
    layers, tables = model["num_hidden_layers"] * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288), 2 * 151936 * 4096
    assert moved(text, "all-gather") == {"bf16": 2 * layers + tables}
    assert moved(text, "reduce-scatter") == {"f32": (layers + tables) // 8}
    assert moved(text, "all-reduce").total() < 1e6  # The norms' gradients and the statistics.
    overlapped, waited_for = text.count(" all-gather-done("), text.count(" all-gather(")
    print(f"{overlapped} gathers overlap other work, and {waited_for} do not")
    assert overlapped > 10 * waited_for
