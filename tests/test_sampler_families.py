"""Every family's samples, drawn by rows that join and leave a running batch, against `forward`."""

import importlib.metadata

import numpy as np
import pytest

import jengine
from jengine import Request, Sampler
from jengine.sampling.sizes import CPU_SIZES
from resharding import write_model
from support import MINISTRAL3, NGRAMS, QWEN4, SHARED_EXPERT, make_engine, rollouts
from test_families import CASES
from test_plain_families import save_mistral3
from transformers_reference import save_random_model
from vision_support import (
    IMAGE,
    TEXT_IDS,
    TINY_GEMMA3,
    TINY_GEMMA4_MOE,
    TINY_GEMMA4_SHARED,
    TINY_IDEFICS3,
    TINY_QWEN3_5,
    TINY_QWEN3_5_MOE,
    TINY_QWEN3_VL,
    TINY_QWEN3_VL_MOE,
    VIDEO,
    gemma3_datum,
    gemma4_datum,
    idefics_datum,
    qwen_datum,
)


def as_qwen4(config, model_type, settings):
    rope = {"rope_parameters": config["text_config"]["rope_parameters"]}
    return config | {"model_type": model_type, "text_config": config["text_config"] | settings | rope}


def with_token_types(datum):
    return datum.model_inputs | {"mm_token_type_ids": np.int32(datum.model_inputs["input_ids"] == IMAGE)}


# The first case of each family.
TEXT = {family: case for case, (family, _) in reversed(CASES.items())}
QWEN = [with_token_types(qwen_datum(1, 15, (2, 10), (8, 4))), qwen_datum(2, 1, (4, 6)).model_inputs]
GEMMA4 = [gemma4_datum(1, 11, (6, 15), (9, 9)).model_inputs, gemma4_datum(2, 1, (3, 6)).model_inputs]
WITH_IMAGES = [
    (TINY_QWEN3_VL, QWEN),
    (TINY_QWEN3_VL_MOE, QWEN),
    (TINY_QWEN3_5, QWEN),
    (TINY_QWEN3_5_MOE, QWEN),
    (as_qwen4(TINY_QWEN3_5, "qwen4", QWEN4), QWEN),
    (as_qwen4(TINY_QWEN3_5_MOE, "qwen4_moe", QWEN4 | SHARED_EXPERT | NGRAMS), QWEN),
    (TINY_IDEFICS3, [idefics_datum(1, 9, 3).model_inputs, idefics_datum(2, 1, 1).model_inputs]),
    (TINY_GEMMA3, [gemma3_datum(1, 9, 3).model_inputs, gemma3_datum(2, 1, 1).model_inputs]),
    (TINY_GEMMA4_MOE, GEMMA4),
    (TINY_GEMMA4_SHARED, GEMMA4),
]


def text(length):
    return np.random.default_rng(length).integers(TEXT_IDS, size=length)


def assert_samples_are_scored_alike(folder, prompts, **sizes):
    engine = make_engine(jengine.load_model(folder))
    state = engine.init()
    # A text with a stray placeholder could not be scored, so a sample ends there, and the placeholder is only a target.
    settings = {"max_tokens": [2, 19, 7], "stop_tokens": [IMAGE, VIDEO]}
    with Sampler(engine, state, batch_size=4, **sizes) as sampler:
        groups = sampler.generate([Request(prompt, 3, seed=n, **settings) for n, prompt in enumerate(prompts)])
    completions = [one for group in groups for one in group]
    assert sum(len(one.tokens) for one in completions) > 14 * len(prompts)
    for one, scored in zip(completions, engine.forward(state, list(rollouts(completions))).outputs, strict=True):
        np.testing.assert_allclose(one.logprobs, scored["logprobs"][-len(one.tokens) :], rtol=0, atol=1e-4)


def test_every_family_has_a_case():
    families = {entry.name: entry.value for entry in importlib.metadata.entry_points(group="jengine.models")}
    tested = [*TEXT, *(config["model_type"] for config, _ in WITH_IMAGES), "mistral3"]
    assert {families[name] for name in tested} == {x for x in families.values() if x.startswith("jengine_models.")}


@pytest.mark.slow
@pytest.mark.parametrize("family", [*TEXT, "mistral3"])
def test_text(tmp_path, family):
    if family == "mistral3":
        folder = save_mistral3(tmp_path, MINISTRAL3 | {"model_type": "ministral3"})
    else:
        folder = save_random_model(tmp_path, family, **CASES[TEXT[family]][1])
    assert_samples_are_scored_alike(folder, [text(60), text(1), text(14)])


@pytest.mark.slow
@pytest.mark.parametrize(("config", "prompts"), WITH_IMAGES, ids=[x["model_type"] for x, _ in WITH_IMAGES])
def test_images(tmp_path, config, prompts):
    assert_samples_are_scored_alike(save_random_model(tmp_path, **config), [*prompts, text(5)])


def test_an_image_that_attends_both_ways_is_read_in_one_call_and_again_after_an_eviction(tmp_path, monkeypatch):
    monkeypatch.setattr("jengine.sampling.sizes.CPU_SIZES", CPU_SIZES._replace(prefill_pages=1))
    prompts = [gemma3_datum(seed, 28, 1).model_inputs for seed in range(2)]
    assert len(prompts[0]["input_ids"]) == 65 and prompts[0]["input_ids"][[31, 32]].tolist() == [IMAGE, IMAGE]
    assert_samples_are_scored_alike(write_model(tmp_path, TINY_GEMMA3), prompts, cache_tokens=96)


def test_a_prompt_must_not_end_with_an_image(tmp_path):
    engine = make_engine(jengine.load_model(write_model(tmp_path, TINY_GEMMA3)))
    inputs = gemma3_datum(0, 2, 1).model_inputs
    with Sampler(engine, engine.init()) as sampler, pytest.raises(jengine.DatumError, match="ends with an image"):
        sampler.add(Request(inputs | {"input_ids": inputs["input_ids"][:-2]}))
