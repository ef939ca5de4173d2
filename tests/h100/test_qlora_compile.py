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


def compile_step(folder, config, devices, quantize, recompute):
    lora = jengine.Lora(experts="num_local_experts" in config)
    folder = write_config(folder, config | {"vocab_size": 512})
    model = jengine.load_model(folder, pretrained=False, dtype="bfloat16", lora=lora, quantize=quantize)
    mesh = jengine.make_mesh(devices=cards(devices))
    engine = jengine.Engine(model, optax.sgd(0.1), mesh=mesh, microbatch_tokens=TOKENS, recompute=recompute)
    return compile_verb(engine, random_datums(0, [TOKENS] * 2 * devices), "forward_backward")


@pytest.mark.parametrize(("devices", "recompute"), [(1, "none"), (2, "full")])
def test_one_layer_is_wide_at_a_time_and_only_codes_are_gathered(tmp_path, devices, recompute):
    layers, weights = 3, 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    program = compile_step(tmp_path, QWEN3_8B | {"num_hidden_layers": layers}, devices, "nf4", recompute)
    codes, wide = weights * 4.5 / 8 / 2**30, weights * 2 / 2**30
    assert program.gib < layers * codes + 2 * wide
    if devices > 1:
        gathered = moved(program, "all-gather")
        assert gathered["u32"] > layers * weights * 4.5 / 32 and gathered["bf16"] < weights / 10


def test_experts_are_widened_in_one_pass_each_way_and_never_to_float32(tmp_path):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32}
    program = compile_step(tmp_path, config | {"quantization_config": {"quant_method": "mxfp4"}}, 1, "stored", "none")
    # Whatever writes an array of the size of the experts' gate and up.
    written = program.matches(r"(\w+)\[32,5760,(?:2880|90,32)\][^=\n]* (?:fusion|custom-call|copy)\(")
    assert written == {"bf16": 2 * 2}
    wide = 32 * 3 * 2880 * 2880 * 2 / 2**30
    assert program.gib < 2 * wide * 4.25 / 16 + 1.6 * wide
