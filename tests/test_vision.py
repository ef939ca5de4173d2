"""Vision-language models against transformers, and on every layout against one Datum at a time."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
import transformers

import jengine
from support import assert_matches, equations, logprobs_by_datum, make_engine, one_at_a_time, rms_error
from test_families import assert_agrees_with_transformers, tensor_shapes
from transformers_reference import save_random_model, score
from vision_support import IMAGE, TINY_IDEFICS3, TINY_QWEN3_VL, idefics_datum, qwen_datum, qwen_mix

DATUMS = qwen_mix()
# Tiles of the table's size and of others.
TILED = [idefics_datum(0, 3, 2), idefics_datum(1, 9, 0), idefics_datum(2, 1, 1, side=16), idefics_datum(3, 2, 1, 32)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("qwen3_vl"), **TINY_QWEN3_VL)


@pytest.fixture(scope="module")
def alone(folder):
    return make_engine(jengine.load_model(folder), optax.sgd(0.5), donate=False, microbatch_tokens=64)


@pytest.fixture(scope="module")
def expected(alone):
    return one_at_a_time(alone, alone.init(), DATUMS)


def assert_trains_and_exports_as_transformers(engine, datums, tuned):
    state, before = assert_agrees_with_transformers(engine, datums)
    state, _ = engine.optim_step(state)
    jengine.export_model(tuned, engine, state)
    _, after = engine.forward_backward(state, datums)
    assert after.loss < before.loss - 0.1
    assert tensor_shapes(tuned) == tensor_shapes(engine.model.folder)
    assert_matches(logprobs_by_datum(after.outputs), score(tuned, datums, backward=False)[0], 1e-4)
    assert jengine.load_model(tuned).architecture.tensors == engine.model.architecture.tensors


def test_qwen3_vl_matches_transformers(alone, tmp_path):
    assert_trains_and_exports_as_transformers(alone, DATUMS, tmp_path)


def test_idefics3_matches_transformers(tmp_path):
    model = jengine.load_model(save_random_model(tmp_path / "source", **TINY_IDEFICS3))
    engine = make_engine(model, optax.sgd(0.5), {"context": 2}, microbatch_tokens=32)
    assert_trains_and_exports_as_transformers(engine, TILED, tmp_path / "tuned")


def in_float64(model):
    model.double().set_attn_implementation("sdpa")


@pytest.mark.slow
def test_the_real_smolvlm_matches_transformers():
    from PIL import Image

    name, rng = "HuggingFaceTB/SmolVLM-256M-Instruct", np.random.default_rng(0)
    processor = transformers.AutoProcessor.from_pretrained(name, size={"longest_edge": 512})
    picture = Image.fromarray(rng.integers(256, size=(4, 9, 3), dtype=np.uint8)).resize((900, 400))
    datums = []
    for text, images in (("<image>What is this?", [picture]), ("What is the capital of Peru?", None)):
        chat = f"<|im_start|>User:{text}<end_of_utterance>\nAssistant: It is hard to say.<end_of_utterance>"
        inputs = {key: x[0] for key, x in processor(text=chat, images=images, return_tensors="np").items()}
        ids = inputs.pop("input_ids")
        targets = {"target_tokens": ids[1:], "weights": np.arange(len(ids) - 1) >= len(ids) - 20}
        datums.append(jengine.Datum(inputs | {"input_ids": ids[:-1]}, targets))
    assert datums[0].model_inputs["pixel_values"].shape == (1, 3, 512, 512)
    # In float32, transformers' own gradients of the tower lie up to 8e-4 from these.
    assert_agrees_with_transformers(make_engine(jengine.load_model(name)), datums, change=in_float64)


@pytest.mark.meshes
def test_a_packed_mix_matches_one_datum_at_a_time(alone, expected):
    engine = make_engine(alone.model, mesh={"pipeline": 2, "context": 2, "data": 2}, microbatch_tokens=48)
    state, result = engine.forward_backward(engine.init(), DATUMS)
    assert_matches(engine.gradients(state), expected[0])
    assert_matches(logprobs_by_datum(result.outputs), logprobs_by_datum(expected[2]))
    assert engine._programs.layout.counts == [2, 1]  # So the last DeepStack feature crosses the stages.
    assert isinstance(result.info.data, jengine.ComposeDataBatchInfo)
    assert result.info["step_consumed_img_tokens"] == 6 + 5 + 8 + 15 + 1 + 6 + 14 + 3
    assert result.info["squared_image_patches"] == sum(n * n for n in (24, 20, 32, 60, 4, 24, 56, 12))
    assert result.info["step_consumed_tokens"] == sum(len(x.model_inputs["input_ids"]) for x in DATUMS)


def test_pixels_reach_the_first_stage_alone_and_each_context_shard_gets_its_own(alone):
    engine = make_engine(alone.model, mesh={"pipeline": 2, "context": 2}, microbatch_tokens=64)
    datum = qwen_datum(0, 2, (8, 8))
    held = {x.device: np.asarray(x.data)[0, 0] for x in engine.collate([datum]).patches["pixels"].addressable_shards}
    first, second = ([held[device] for device in stage.flat] for stage in engine.mesh.devices[0])
    np.testing.assert_array_equal(first, np.split(datum.model_inputs["pixel_values"], 2))
    assert not np.any(second)


@pytest.mark.parametrize("like", [False, True])
def test_text_alone_gives_the_tower_a_gradient_of_exactly_zero(alone, like):
    batch = alone.collate([DATUMS[0], DATUMS[3]], alone.collate(DATUMS) if like else None)
    state, result = alone.forward_backward(alone.init(), batch)
    moved = {name for name, x in alone.gradients(state).items() if x.any()}
    assert moved == {name for name in alone.model.architecture.tensors if "visual" not in name}
    assert result.info["step_consumed_img_tokens"] == 0 and bool(batch.patches) == like


@pytest.mark.meshes
def test_calls_with_and_without_images_share_a_window_and_a_checkpoint(alone, expected, tmp_path):
    state = alone.init()
    for datums in (DATUMS[:1], DATUMS[1:3]):
        state, _ = alone.forward_backward(state, datums)
    jengine.save_checkpoint(tmp_path, alone, state)
    state, _ = alone.forward_backward(jengine.load_checkpoint(tmp_path, alone), DATUMS[3:])
    assert_matches(alone.gradients(state), expected[0])
    assert alone.optim_step(state)[1].info["step_consumed_img_tokens"] == 58


@pytest.mark.parametrize("mesh", [{}, pytest.param({"data": 2}, marks=pytest.mark.meshes)])
def test_a_microbatch_without_images_skips_the_tower(alone, mesh):
    """Its pixels are NaN here, which any run of the tower would carry into the gradient."""
    engine = make_engine(alone.model, mesh=mesh, microbatch_tokens=48) if mesh else alone
    datums = [*(qwen_datum(seed, 30) for seed in range(5)), qwen_datum(5, 2, (4, 4))]
    batch = engine.collate(datums)
    assert batch.microbatches > 1 and (batch.tokens.media_rows[0] >= 0).any()
    expected = engine.gradients(engine.forward_backward(engine.init(), batch)[0])
    pixels = batch.patches["pixels"]
    poisoned = jax.device_put(pixels.at[1:].set(np.nan), pixels.sharding)
    batch = dataclasses.replace(batch, patches=batch.patches | {"pixels": poisoned})
    assert_matches(engine.gradients(engine.forward_backward(engine.init(), batch)[0]), expected)


def test_a_trained_tower_takes_offloaded_activations(alone):
    engine = make_engine(alone.model, offload="activations")
    state = engine._programs.abstract_state
    jaxpr = jax.make_jaxpr(engine.forward_backward)(state, engine.collate(DATUMS))
    assert "<host>" in str(jaxpr)


def products(model):
    """Those of the tower's MLPs, which are 20 wide, in a step with sharded weights."""
    engine = make_engine(model, mesh={"data": 2}, recompute="none")
    jaxpr = jax.make_jaxpr(engine.forward_backward)(engine._programs.abstract_state, engine.collate(DATUMS))
    dots = ([*x.invars, *x.outvars] for x in equations(jaxpr.jaxpr) if x.primitive.name == "dot_general")
    return sum(any(20 in x.aval.shape for x in arrays) for arrays in dots)


def test_a_frozen_tower_has_no_backward_pass(folder):
    """Each of its three layers has two linears there, whose backward pass takes two products each."""
    frozen = jengine.load_model(folder, freeze=["patch_embed", "pos_embed", "blocks"])
    assert (products(frozen), products(jengine.load_model(folder))) == (3 * 2, 3 * 2 * 3)


def test_lora_adapts_the_language_layers_and_a_named_part_of_the_tower_as_in_peft(folder, tmp_path):
    assert not any("visual" in x for x in jengine.load_model(folder, lora=jengine.Lora()).architecture.adapters)
    model = jengine.load_model(folder, lora=jengine.Lora(2, 4, ["v_proj", "blocks.1.attn.qkv", "merger.linear_fc2"]))
    engine = make_engine(model, optax.sgd(2.0), {"data": 2}, microbatch_tokens=64)
    state, _ = engine.optim_step(engine.forward_backward(engine.init(), DATUMS)[0])
    jengine.export_adapter(tmp_path, engine, state)
    state, result = engine.forward_backward(state, DATUMS)
    logprobs, gradients = score(folder, DATUMS, adapter=tmp_path)
    gradients = {name.removeprefix("base_model.model.").replace(".default", ""): x for name, x in gradients.items()}
    assert_matches(logprobs_by_datum(result.outputs), logprobs, 1e-4)
    assert_matches(engine.gradients(state), gradients, 1e-4)


def test_bfloat16_and_fp8_stay_near_float32(folder, expected):
    engine = make_engine(jengine.load_model(folder, dtype="bfloat16", fp8="delayed"), microbatch_tokens=64)
    batch = engine.collate(DATUMS)
    assert batch.patches["pixels"].dtype == "bfloat16"
    state, result = engine.forward_backward(engine.init(), batch)
    assert result.loss == pytest.approx(expected[1], rel=0.02)
    assert rms_error(engine.gradients(state), expected[0]) < 0.5


def test_sampling_takes_text_and_refuses_a_placeholder(alone):
    state = alone.init()
    (completion,) = jengine.sample(alone, state, [[5, 6, 7]], max_tokens=4, temperature=0)
    datum = jengine.Datum.from_tokens([5, 6, 7, *completion.tokens])
    scored = score(alone.model.folder, [datum], backward=False)[0][0]
    np.testing.assert_allclose(completion.logprobs, scored[2:], atol=1e-4)
    with pytest.raises(jengine.DatumError, match=r"prompts\[1\]: sample takes text only"):
        jengine.sample(alone, state, [[5], [5, IMAGE]], max_tokens=4)
