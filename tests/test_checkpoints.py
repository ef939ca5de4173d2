"""Checkpoints and exports."""

import json

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import transformers
from safetensors.numpy import load_file

import jengine
from jengine import CheckpointError
from support import CHATML, TINY, assert_matches, make_engine, random_datums, write_config, write_tokenizer

A, B = random_datums(0, [5, 30]), random_datums(1, [12, 3, 8])
OPTIMIZER = optax.adamw(optax.linear_schedule(1e-3, 1e-2, 10), eps=1e-3)


def finish(engine, state):
    state, _ = engine.optim_step(engine.forward_backward(state, B)[0])
    return state


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    """A checkpoint from the middle of a planned second step, and the state after that step."""
    engine, folder = make_engine(model, OPTIMIZER, {"data": 4, "replica": 2}), tmp_path_factory.mktemp("saved")
    state = engine.begin_accumulation(finish(engine, engine.init()), [A, B])
    state, _ = engine.forward_backward(state, A)
    jengine.save_checkpoint(folder, engine, state)
    return folder, engine, finish(engine, state)


@pytest.mark.quick
def test_a_restored_run_is_bit_identical_and_keeps_its_window_and_plan(saved):
    folder, engine, expected = saved
    state = jengine.load_checkpoint(folder, engine)
    with pytest.raises(jengine.LifecycleError, match="only 1 of the plan's 2"):
        engine.optim_step(state)
    chex.assert_trees_all_equal(finish(engine, state), expected)


@pytest.mark.parametrize("mesh", [{}, {"data": 8}], ids=str)
def test_a_checkpoint_continues_on_another_mesh(model, saved, mesh):
    folder, first, expected = saved
    engine = make_engine(model, OPTIMIZER, mesh)
    state = finish(engine, jengine.load_checkpoint(folder, engine))
    assert state.step == 2
    assert_matches(engine.weights(state), first.weights(expected))


def test_an_engine_without_an_optimizer_reads_the_weights_in_another_compute_type(tiny_folder, saved):
    folder, first, _ = saved
    engine = make_engine(jengine.load_model(tiny_folder, pretrained=False, dtype="bfloat16"))
    found = engine.weights(jengine.load_checkpoint(folder, engine))
    chex.assert_trees_all_equal(found, first.weights(jengine.load_checkpoint(folder, first)))


def test_a_checkpoint_of_another_model_or_optimizer_is_refused_with_the_difference(tiny_folder, model, saved):
    wider = jengine.load_model(tiny_folder, pretrained=False, intermediate_size=48)
    with pytest.raises(CheckpointError, match=r"down_proj.weight': expected float32\[32, 48\], got float32\[32, 45\]"):
        jengine.load_checkpoint(saved[0], make_engine(wider, OPTIMIZER))
    with pytest.raises(CheckpointError, match="does not fit this engine: optimizer"):
        jengine.load_checkpoint(saved[0], make_engine(model, optax.sgd(0.1)))


def test_saving_again_replaces_the_checkpoint_only_once_it_has_succeeded(engine, state, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "notes.txt").write_text("mine")
    jengine.save_checkpoint(tmp_path, engine, state)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="No space left"):
        patch.setattr("jengine.io.checkpoint.write_json", full_disk)
        jengine.save_checkpoint(tmp_path, engine, finish(engine, state))
    chex.assert_trees_all_equal(jengine.load_checkpoint(tmp_path, engine), state)
    jengine.save_checkpoint(tmp_path, engine, finish(engine, state))
    assert jengine.load_checkpoint(tmp_path, engine).step == 1
    assert sorted(path.name[:6] for path in tmp_path.iterdir()) == ["arrays", "jengin", "notes."]


def test_a_missing_damaged_or_newer_checkpoint_is_refused(engine, state, tmp_path):
    with pytest.raises(CheckpointError, match="not a finished checkpoint"):
        jengine.load_checkpoint(tmp_path, engine)
    jengine.save_checkpoint(tmp_path, engine, state)
    for file in tmp_path.glob("arrays-*/weights/**/d/*"):
        file.write_bytes(b"")
    with pytest.raises(CheckpointError, match="damaged checkpoint"):
        jengine.load_checkpoint(tmp_path, engine)
    (tmp_path / "jengine.json").write_text('{"format_version": 2}')
    with pytest.raises(CheckpointError, match="format version 1, got 2"):
        jengine.load_checkpoint(tmp_path, engine)


def test_an_export_has_the_type_asked_for_one_tied_tensor_and_no_stale_files(engine, state, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jengine.io.export.FILE_BYTES", 10_000)
        jengine.export_model(tmp_path, engine, state)
    jengine.export_model(tmp_path, engine, state, dtype="bfloat16")
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]
    expected = {name: x.astype(jnp.bfloat16) for name, x in engine.weights(state).items()}
    chex.assert_trees_all_equal(load_file(tmp_path / "model.safetensors"), expected, strict=True)
    assert "lm_head.weight" not in expected
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == CHATML


def test_an_export_stops_at_the_token_that_closes_a_turn(tmp_path):
    base = write_tokenizer(write_config(tmp_path / "base", TINY | {"eos_token_id": 258}), eos="<|eos|>")
    engine = make_engine(jengine.load_model(base, pretrained=False))
    jengine.export_model(tmp_path / "tuned", engine, engine.init())
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "tuned").eos_token_id == [258, 257]


def test_an_export_never_overwrites_the_source_weights(engine, state, tmp_path):
    jengine.export_model(tmp_path, engine, state)
    reloaded = make_engine(jengine.load_model(tmp_path))
    with pytest.raises(CheckpointError, match="another folder"):
        jengine.export_model(tmp_path, reloaded, reloaded.init())


def test_random_weights_follow_the_key_and_the_configs_scale(engine, state):
    name = "model.embed_tokens.weight"
    first, second = engine.weights(state), engine.weights(engine.init(1))
    assert first[name].std() == pytest.approx(0.2, rel=0.05) and not np.array_equal(first[name], second[name])
    assert not np.array_equal(*(first[f"model.layers.{n}.mlp.up_proj.weight"] for n in range(2)))
