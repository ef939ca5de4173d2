"""A quantised base, as compiled for H100s. The micro-batches are small, so that weights outweigh activations."""

import optax
import pytest
from compiling import MARKS, compile_verb, moved

import jengine
from compiled import cards
from jengine.cli.workloads import QWEN3_8B
from support import random_datums, write_config

pytestmark = MARKS
TOKENS = 256
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}}
# Finds the type of each array that is written with the size of its experts' gate and up.
WRITES_GATE_UP = r"(\w+)\[32,5760,(?:2880|90,32)\][^=\n]* (?:fusion|custom-call|copy)\("


def compile_step(folder, config, devices, quantize, recompute, tokens=TOKENS):
    lora = jengine.Lora(experts="num_local_experts" in config)
    folder = write_config(folder, config | {"vocab_size": 512})
    model = jengine.load_model(folder, pretrained=False, dtype="bfloat16", lora=lora, quantize=quantize)
    mesh = jengine.make_mesh(devices=cards(devices))
    engine = jengine.Engine(model, optax.sgd(0.1), mesh=mesh, microbatch_tokens=tokens, recompute=recompute)
    return compile_verb(engine, random_datums(0, [tokens] * 2 * devices), "forward_backward")


@pytest.mark.parametrize(("devices", "recompute"), [(1, "none"), (2, "full")])
def test_one_layer_is_wide_at_a_time_and_only_codes_are_gathered(tmp_path, devices, recompute):
    layers, weights = 3, 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    program = compile_step(tmp_path, QWEN3_8B | {"num_hidden_layers": layers}, devices, "nf4", recompute)
    codes, wide = weights * 4.5 / 8 / 2**30, weights * 2 / 2**30
    assert program.gib < layers * codes + 2 * wide
    if devices > 1:
        gathered = moved(program, "all-gather")
        assert gathered["u32"] > layers * weights * 4.5 / 32 and gathered["bf16"] < weights / 10


def test_a_loop_over_tiles_reads_the_one_widened_copy(tmp_path):
    config = GPT_OSS | {"num_hidden_layers": 1}
    assert compile_step(tmp_path, config, 1, "stored", "full", 32768).matches(WRITES_GATE_UP) == {"bf16": 2}


def test_experts_are_widened_in_one_pass_each_way_and_never_to_float32(tmp_path):
    program = compile_step(tmp_path, GPT_OSS | {"num_hidden_layers": 2}, 1, "stored", "none")
    assert program.matches(WRITES_GATE_UP) == {"bf16": 2 * 2}
    wide = 32 * 3 * 2880 * 2880 * 2 / 2**30
    assert program.gib < 2 * wide * 4.25 / 16 + 1.6 * wide
