"""The sampler's programs, compiled for H100s."""

import pytest
from compiling import MARKS, compile_sampling, cut

import jengine
from compiled import cards
from jengine.cli.workloads import QWEN3_1_7B
from jengine.step import platform
from support import LLAMA3_70B, write_config

pytestmark = MARKS


def engine_for(folder, config, devices):
    model = jengine.load_model(
        write_config(folder, cut(config, num_hidden_layers=2)), pretrained=False, dtype="bfloat16"
    )
    return jengine.Engine(model, mesh=jengine.make_mesh(devices=cards(devices)))


@pytest.mark.parametrize("step", ["prefill", "decode"])
def test_the_cache_is_written_in_place_and_read_by_the_kernel(tmp_path, step):
    engine = engine_for(tmp_path, QWEN3_1_7B, 1)
    layers = len(engine.model.architecture.layers)
    program = compile_sampling(engine, step, cache_tokens=2**19)
    # Each pool has 1 GiB, so a copy of any would show. Nothing reads the last layer's attention in a prefill.
    assert program.gib < 2 * layers + (0.6 + 0.1 * layers) + 0.7
    assert program.lines("custom-call", "triton") == layers - (step == "prefill")


def test_a_model_too_large_to_repeat_decodes_on_a_tensor_axis_and_gathers_no_weight(tmp_path, monkeypatch):
    engine = engine_for(tmp_path, LLAMA3_70B, 8)
    layers = len(engine.model.architecture.layers)
    # A copy may take half of this: the embedding and the head, and an eighth of each layer.
    monkeypatch.setattr(platform, "free_memory", lambda _: 2 * (4.3e9 + 0.22e9 * layers))
    program = compile_sampling(engine, "decode")
    assert not program.lines(r" all-gather(-start)?\(")
    assert program.lines(r" all-reduce(-start)?\(") == 2 * layers
