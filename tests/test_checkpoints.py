"""Checkpoints."""

import json
import os
import random
import resource
import subprocess
import sys
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import jengine
from checkpoint_v1 import make as version_1
from jengine import CheckpointError
from jengine.cli.main import main
from jengine.io import arrays
from resharding import ELSEWHERE, OPTIMIZER, assert_continues, finish, save_in_a_window, write_model
from support import DEEPSEEK, TINY, assert_matches, make_engine


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = jengine.load_model(write_model(tmp_path_factory.mktemp("dense"), TINY))
    return save_in_a_window(model, tmp_path_factory.mktemp("saved"))


@pytest.mark.quick
def test_a_restored_run_is_bit_identical_and_keeps_its_window_and_plan(saved):
    folder, engine, _, expected = saved
    state = jengine.load_checkpoint(folder, engine)
    with pytest.raises(jengine.LifecycleError, match="only 1 of the plan's 2"):
        engine.optim_step(state)
    chex.assert_trees_all_equal(finish(engine, state), expected)


@pytest.mark.parametrize("mesh", [*ELSEWHERE, {"context": 2, "data": 2}, {"data": 4}], ids=str)
def test_a_dense_checkpoint_continues_on_another_mesh(saved, mesh):
    assert_continues(saved, mesh)


@pytest.mark.meshes
def test_a_mixture_of_experts_continues_on_other_meshes(tmp_path):
    folder = write_model(tmp_path / "moe", TINY | DEEPSEEK | {"model_type": "deepseek_v3"})
    model = jengine.load_model(folder, router_aux_loss_coef=0.2)
    saved = save_in_a_window(model, tmp_path / "saved", {"pipeline": 2, "tensor": 2})
    assert saved.kept[0]["model.layers.1.mlp.gate.e_score_correction_bias"].any()
    for mesh in ELSEWHERE:
        assert_continues(saved, mesh)


@pytest.mark.quick
def test_the_committed_checkpoint_of_format_version_1_continues_and_exports(tmp_path):
    folder, expected = version_1.HERE / "saved", load_file(version_1.HERE / "expected.safetensors")
    weights, after = (
        {name.removeprefix(start): x for name, x in expected.items() if name.startswith(start)}
        for start in ("saved/", "next/")
    )
    assert main(["export", str(folder), str(tmp_path)]) == 0
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), weights)
    engine = version_1.build_engine(tmp_path, jax.devices()[:1])
    state = version_1.finish(engine, jengine.load_checkpoint(folder, engine))
    assert state.step == 2
    assert_matches(engine.weights(state), after)
    own = jengine.load_user_state(folder)
    assert (own["seen"], own["key"], own["sums"].tolist()) == ((1, 2), jax.random.key(7), [0.5, 2])


def test_weights_only_starts_afresh_with_any_optimizer(saved, engine, state):
    found = jengine.load_checkpoint(saved.folder, engine, weights_only=True)
    chex.assert_trees_all_equal(engine.weights(found), saved.kept[0])
    chex.assert_trees_all_equal(*((x.step, x.opt_state, x.accumulator, x.status) for x in (found, state)))


def test_orbax_alone_reads_the_weights(saved):
    like = {name: np.zeros_like(x) for name, x in saved.kept[0].items()}
    with ocp.StandardCheckpointer() as reader:
        chex.assert_trees_all_equal(reader.restore(next(saved.folder.glob("arrays-*/weights")), like), saved.kept[0])


def test_an_engine_without_an_optimizer_reads_the_weights_in_another_compute_type(tiny_folder, saved):
    folder, first, *_ = saved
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
        patch.setattr("jengine.io.manifest.write_json", full_disk)
        jengine.save_checkpoint(tmp_path, engine, finish(engine, state))
    chex.assert_trees_all_equal(jengine.load_checkpoint(tmp_path, engine), state)
    jengine.save_checkpoint(tmp_path, engine, finish(engine, state))
    assert jengine.load_checkpoint(tmp_path, engine).step == 1
    assert sorted(path.name[:6] for path in tmp_path.iterdir()) == ["arrays", "jengin", "notes."]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # From Orbax's other writes.
def test_a_write_that_the_system_refuses_leaves_the_last_checkpoint(engine, state, tmp_path):
    jengine.save_checkpoint(tmp_path, engine, state)
    later, limits = finish(engine, state), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # Less than the embedding.
    try:
        with pytest.raises(CheckpointError, match="cannot write to .*File too large"):
            jengine.save_checkpoint(tmp_path, engine, later)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    chex.assert_trees_all_equal(jengine.load_checkpoint(tmp_path, engine), state)


def test_a_background_save_returns_first_and_commits_last(engine, state, tmp_path, monkeypatch):
    go, wait = threading.Event(), arrays.Writer.wait
    monkeypatch.setattr(arrays.Writer, "wait", lambda writer: go.wait(60) and wait(writer))
    (tmp_path / ".partial-k1lled_0").mkdir()
    saving = jengine.save_checkpoint(tmp_path, engine, state, user_state=1, wait=False)
    assert not saving.done() and not (tmp_path / "jengine.json").exists()
    go.set()
    assert jengine.load_user_state(tmp_path) == 1 and not list(tmp_path.glob(".partial-*"))


def test_a_missing_or_newer_checkpoint_is_refused(engine, tmp_path):
    with pytest.raises(CheckpointError, match="not a finished checkpoint"):
        jengine.load_checkpoint(tmp_path, engine)
    (tmp_path / "jengine.json").write_text('{"format_version": 2}')
    with pytest.raises(CheckpointError, match="format version 1, got 2"):
        jengine.load_checkpoint(tmp_path, engine)


def test_a_flipped_bit_a_cut_or_a_lost_file_is_found_wherever_it_is(engine, state, tmp_path):
    jengine.save_checkpoint(tmp_path, engine, state)
    rng, files = (
        random.Random(0),
        [x for x in tmp_path.glob("arrays-*/**/*") if x.is_file() and x.parent.name != "model"],
    )
    assert len(files) > 10
    for file in files:
        content = file.read_bytes()
        flipped = bytearray(content)
        flipped[rng.randrange(len(content))] ^= 1
        for damage in (flipped, content[:-1], None):
            file.unlink() if damage is None else file.write_bytes(damage)
            with pytest.raises(CheckpointError, match=f"damaged checkpoint: .*{file.name}"):
                jengine.load_checkpoint(tmp_path, engine)
        file.write_bytes(content)
    manifest = json.loads((tmp_path / "jengine.json").read_text())
    (tmp_path / "jengine.json").write_text(json.dumps(manifest | {"user_state": 1}))
    with pytest.raises(CheckpointError, match="jengine.json is not as it was saved"):
        jengine.load_user_state(tmp_path)


def test_a_users_own_state_comes_back_as_it_was(engine, state, tmp_path):
    generator = np.random.default_rng(3)
    plain = {"epoch": 2, "best": float("inf"), "$": {1: (None, "é\ud800")}, "numpy": generator.bit_generator.state}
    values = [jnp.arange(3, dtype=jnp.bfloat16), np.float64(0.1), np.zeros((0, 2), bool), np.arange(2, dtype=">i2")]
    jengine.save_checkpoint(tmp_path, engine, state, user_state=[plain, values, jax.random.key(7), random.getstate()])
    found, arrays_found, key, python = jengine.load_user_state(tmp_path)
    assert (found, python) == (plain, random.getstate()) and key == jax.random.key(7)
    assert [(x.dtype.name, x.shape, x.tolist()) for x in arrays_found] == [
        (x.dtype.name, x.shape, x.tolist()) for x in values
    ]


@pytest.mark.parametrize(
    ("user_state", "message"),
    [({"a": [set()]}, r"user_state\['a'\]\[0\]: expected dicts.*got set"), (np.zeros(2**18), "larger than the limit")],
    ids=["kind", "size"],
)
def test_a_users_state_that_cannot_be_saved_is_refused_before_anything_is_written(
    engine, state, tmp_path, user_state, message
):
    with pytest.raises(CheckpointError, match=message):
        jengine.save_checkpoint(tmp_path, engine, state, user_state=user_state)
    assert not list(tmp_path.iterdir())


def test_random_weights_follow_the_key_and_the_configs_scale(tiny_folder):
    name, engine = "model.embed_tokens.weight", make_engine(jengine.load_model(tiny_folder, pretrained=False))
    first, second = engine.weights(engine.init()), engine.weights(engine.init(1))
    assert first[name].std() == pytest.approx(0.2, rel=0.05) and not np.array_equal(first[name], second[name])
    assert not np.array_equal(*(first[f"model.layers.{n}.mlp.up_proj.weight"] for n in range(2)))


@pytest.mark.slow
@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="this Python starts no thread once a program ends")
def test_a_program_that_ends_during_a_save_finishes_it(tiny_folder, tmp_path):
    program = """
import sys, time, jengine
from jengine.io import arrays

wait = arrays.Writer.wait
arrays.Writer.wait = lambda writer: time.sleep(1) or wait(writer)
engine = jengine.Engine(jengine.load_model(sys.argv[1], pretrained=False))
jengine.save_checkpoint(sys.argv[2], engine, engine.init(), user_state=7, wait=False)
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", program, tiny_folder, tmp_path], env=environment, check=True, timeout=300)
    assert jengine.load_user_state(tmp_path) == 7
