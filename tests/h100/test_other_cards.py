"""Compile steps for cards that have no Hopper kernels. JENGINE_ALL_LAYERS=1 takes every model to every card."""

import functools
import logging
import os

import numpy as np
import optax
import pytest
from compiling import MARKS, compile_verb, cut
from recorded import Program

import jengine
from compiled import cards
from jengine.cli.workloads import QWEN3_VL_2B, WORKLOADS
from jengine.doctor import kernels, models
from jengine.kernels import compare
from support import write_config

pytestmark = MARKS
_ONE_LAYER = {"num_hidden_layers": 1}
_SMALL_TOWER = QWEN3_VL_2B["vision_config"] | {"depth": 1, "deepstack_visual_indexes": []}
# For each step: its model, the workload that gives its Datums, and the cuDNN masks that it must have.
STEPS = {
    "dense": (cut(WORKLOADS["dense"].config, **_ONE_LAYER), "chat", {"PADDING_CAUSAL"}),
    "moe": (cut(WORKLOADS["moe"].config, **_ONE_LAYER), "chat", {"PADDING_CAUSAL"}),
    "vision": (
        cut(QWEN3_VL_2B, text_config=QWEN3_VL_2B["text_config"] | _ONE_LAYER, vision_config=_SMALL_TOWER),
        "vlm",
        {"CAUSAL", "PADDING"},
    ),
    "sinks": (models.SINKS, "chat", {"PADDING_CAUSAL"}),
    "latent": (models.LATENT, "chat", {"CAUSAL"}),
}
CASES = [("dense", "a100"), ("moe", "b200"), ("vision", "rtx4090"), ("sinks", "rtx4090"), ("latent", "b200")]
if "JENGINE_ALL_LAYERS" in os.environ:
    CASES = [(step, card) for step in ("dense", "moe", "vision") for card in ("a100", "rtx4090", "b200")] + CASES[3:]


@pytest.mark.parametrize(("step", "card"), CASES)
def test_a_step_takes_no_slow_path_and_no_layer_has_a_loop_of_unknown_length(tmp_path, caplog, step, card):
    config, name, masks = STEPS[step]
    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    model = jengine.load_model(write_config(tmp_path, config), pretrained=False, dtype="bfloat16")
    with caplog.at_level(logging.WARNING):
        engine = jengine.Engine(model, optax.adamw(1e-5), mesh=jengine.make_mesh(devices=cards(1, card)))
        program = compile_verb(engine, workload.datums(workload.lengths(rng), model, rng), "forward_backward")
    assert not [record.message for record in caplog.records if record.name.startswith("jengine")]
    assert set(program.matches(r'"mask_type": ?"(\w+)"')) == masks
    unknown = program.matches(r'(?m)^(?!.*known_trip_count).* while\(.*op_name="([^"]*)"')
    # The loop over micro-batches, and the head's two over chunks of tokens.
    assert {name.partition("_forward_backward)/")[2]: count for name, count in unknown.items()} == {
        "while": 1,
        "while/body/jit(score)/while": 2,
    }


def test_paged_attention_fits_the_smallest_shared_memory():
    card = cards(1, "rtx4090")[0]
    for trial in kernels.TRIALS["paged-attention"][::2]:
        expected = compare.lower_twin(trial, card).out_info
        program = Program(functools.partial(compare.lower_fast, trial, card, expected), {}, card.device_kind)
        assert program.count("xla.gpu.triton") == 2  # Decoding and prefill.
