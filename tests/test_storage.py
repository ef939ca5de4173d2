"""Runs, checkpoints and exports in a bucket of a real S3 server, and on a stand-in for NFS."""

import dataclasses
import errno
import json
import os
import shutil
import signal
from pathlib import Path

import chex
import pytest
from safetensors.numpy import load_file

import children
import jengine
import object_store
from jengine.cli.main import main
from jengine.io import checkpoint, export, export_files
from jengine.io.buckets import BucketPath, _file_system
from jengine.io.manifest import Checkpoint, saved_steps
from jengine.recipes import loop, setup
from jengine.recipes import train as recipe
from jengine.recipes.output import locks
from jengine.recipes.output.working_copy import WorkingCopy
from resharding import write_model
from support import TINY, chat, make_engine, make_mesh, write_rows, write_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("s3fs")
    if not (weed := os.environ.get("JENGINE_WEED") or shutil.which("weed")):
        pytest.skip("needs SeaweedFS's `weed` on the PATH, or in JENGINE_WEED")
    with object_store.serving(weed, tmp_path_factory.mktemp("server")) as address:
        assert BucketPath("s3://any").kvstore()["endpoint"] == address  # Before any request.
        _file_system("s3").mkdir(object_store.BUCKET)
        yield


@pytest.fixture
def place(server, tmp_path, monkeypatch):
    """An empty folder in the bucket. Nothing may turn up in the working directory."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield BucketPath(f"s3://{object_store.BUCKET}/é %41+{tmp_path.name}")
    assert not os.listdir()


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    base = write_tokenizer(write_model(tmp_path_factory.mktemp("base"), TINY | {"num_hidden_layers": 1}))
    rows = write_rows(base / "rows.jsonl", [chat("n" * n, "yes") for n in range(1, 7)])
    sizes = {"train.steps": 6, "train.batch_size": 2, "train.recompute": "none", "optimizer.decay": "constant"}
    sizes |= {"optimizer.warmup_steps": 0, "checkpoint.every": 2, "checkpoint.keep": 1}
    return {"model.name": str(base), "data.train": str(rows)} | sizes


def changed(state):
    return dataclasses.replace(state, params={name: x + 1 for name, x in state.params.items()})


def names(folder):
    return [path.name for path in folder.glob("*")]


def logged(folder, *keys):
    lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    return [[json.loads(line)[key] for key in keys] for line in lines]


def download(folder, to):
    for name in folder.files():
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        (to / name).write_bytes((folder / name).read_bytes())
    return to


def run_two(settings, folder, fault, logs):
    port, job = children.free_port(), []
    words = [os.path.join(os.path.dirname(__file__), "storage_worker.py")]
    words += [json.dumps(settings | {"output_dir": str(folder)}), fault]
    cache = f"{settings['model.name']}/cache"
    for own in range(2):
        variables = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{port}", "JAX_NUM_PROCESSES": "2"}
        variables |= {"JAX_PROCESS_ID": str(own), "XDG_CACHE_HOME": cache, "MPLCONFIGDIR": cache, "TMPDIR": str(logs)}
        job.append(children.start(words, logs / f"{own}.log", variables))
    try:
        return children.statuses(job), "\n".join((logs / f"{own}.log").read_text() for own in range(2))
    finally:
        for child in job:
            child.kill()


@pytest.fixture(scope="module")
def on_nfs(settings, tmp_path_factory):
    logs = tmp_path_factory.mktemp("nfs")
    return logs / "run", *run_two(settings, logs / "run", "nfs", logs)


def test_two_processes_run_in_a_folder_whose_misses_are_cached(on_nfs):
    folder, statuses, log = on_nfs
    assert statuses == [0, 0] and log.count("ran [1, 2, 3, 4, 5, 6], and opened") == 2, log
    assert names(folder / "checkpoints") == ["step-6"]


def test_two_processes_that_are_killed_in_a_save_to_a_bucket_end_as_an_unbroken_run(settings, place, on_nfs, tmp_path):
    statuses, log = run_two(settings, place, "kill", tmp_path)
    assert set(statuses) <= {-signal.SIGKILL, -signal.SIGABRT, 1} and -signal.SIGKILL in statuses, log
    assert (place / "checkpoints/step-4").files() and list(saved_steps(place / "checkpoints")) == [2]
    assert (place / ".lock").is_file() and logged(place, "step")[:2] == [[1], [2]]
    statuses, log = run_two(settings, place, "none", tmp_path)
    assert statuses == [0, 0] and log.count("ran [3, 4, 5, 6], and opened") == 2, log
    assert names(place) == ["checkpoints", "loss.png", "metrics.jsonl", "model", "run.json"]
    assert names(place / "checkpoints") == ["step-6"] and not [x for x in place.files() if ".partial" in x]
    assert logged(place, "step", "loss", "grad_norm") == logged(on_nfs[0], "step", "loss", "grad_norm")
    weights = "model/model.safetensors"
    assert (place / weights).read_bytes() == (on_nfs[0] / weights).read_bytes()


def test_a_checkpoint_in_a_bucket_is_replaced_checked_exported_and_copied(place, engine, state, tmp_path, monkeypatch):
    saved, later = place / "saved", changed(state)
    jengine.save_checkpoint(str(saved), engine, state, user_state=1, wait=False)
    assert jengine.load_user_state(f"{saved}/") == 1
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("jengine.io.manifest.write_json", lambda *_: 1 / 0)
        jengine.save_checkpoint(str(saved), engine, later)
    chex.assert_trees_all_equal(jengine.load_checkpoint(str(saved), engine), state)
    jengine.save_checkpoint(str(saved), engine, later)
    assert [name[:6] for name in names(saved)] == ["arrays", "jengin"]
    copy = download(saved, tmp_path / "copy")
    chex.assert_trees_all_equal(jengine.load_checkpoint(copy, engine).params, later.params)

    assert main(["export", str(saved), str(place / "out")]) == 0
    exported = load_file(download(place / "out", tmp_path / "out") / "model.safetensors")
    chex.assert_trees_all_equal(exported, engine.weights(later))

    file = saved / max((name for name in saved.files() if "/weights/" in name), key=lambda x: (saved / x).size())
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(jengine.CheckpointError, match=f"damaged checkpoint: .*{file.name}"):
        jengine.load_checkpoint(str(saved), engine)
    with pytest.raises(jengine.CheckpointError, match="not a finished checkpoint"):
        jengine.load_checkpoint(str(place / "none"), engine)
    with pytest.raises(jengine.ConfigError, match="none: no such folder"):
        jengine.load_model(str(place / "none"))

    # A server that refuses says nothing against the checkpoint.
    with monkeypatch.context() as patch, pytest.raises(jengine.CheckpointError, match="PermissionError") as refusal:
        patch.setattr(_file_system("s3"), "info", type(_file_system("s3"))(key=object_store.KEY, secret="wrong").info)
        jengine.load_user_state(str(saved))
    assert type(refusal.value) is jengine.CheckpointError


def test_an_export_in_a_bucket_replaces_the_last_and_loads_back(place, engine, state, monkeypatch):
    def loaded(folder, **settings):
        other = make_engine(jengine.load_model(str(folder), **settings))
        return other, other.init()

    def dying(source, target):
        if target.name.startswith("model-00002"):
            raise ZeroDivisionError
        move(source, target)

    model, later, move = place / "model", changed(state), export_files.move
    (model / "notes.txt").write_bytes(b"mine")
    with monkeypatch.context() as patch:
        patch.setattr(export, "FILE_BYTES", 60_000)
        jengine.export_model(str(model), engine, state)
        first, held = loaded(model)
        chex.assert_trees_all_equal(first.weights(held), engine.weights(state))
        patch.setattr(export_files, "move", dying)
        with pytest.raises(ZeroDivisionError):
            jengine.export_model(str(model), engine, later)
    with pytest.raises(jengine.ConfigError, match="config.json"):  # Half of its files are new.
        jengine.load_model(str(model))
    with pytest.raises(jengine.CheckpointError, match="holds the weights that the model was loaded from"):
        jengine.export_model(str(model), first, held)
    jengine.export_model(str(model), engine, later)
    assert [name for name in names(model) if name.startswith(("model", "n", "."))] == ["model.safetensors", "notes.txt"]

    tuned, held = loaded(model, lora=jengine.Lora(2, targets=["up_proj"]))
    jengine.export_adapter(str(place / "adapter"), tuned, held)
    config = json.loads((place / "adapter/adapter_config.json").read_bytes())
    assert config["base_model_name_or_path"] == str(model) and "revision" not in config
    again, held_again = loaded(model, lora=str(place / "adapter"))
    chex.assert_trees_all_equal(again.weights(held_again), tuned.weights(held))
    norm = "model.norm.weight"
    assert (again.model.source.read(norm, ()) == engine.weights(later)[norm]).all()


def test_a_run_that_has_lost_its_lease_replaces_and_deletes_nothing(place, engine, state, monkeypatch):
    def commit_late(*arguments, commit=checkpoint._commit):
        (place / ".lock").unlink()
        commit(*arguments)

    jengine.save_checkpoint(str(place / "saved"), engine, state)
    jengine.export_model(str(place / "model"), engine, state)
    exported, later = (place / "model").files(), changed(state)
    monkeypatch.setattr(checkpoint, "_commit", commit_late)
    with locks.Lease(place).held():
        for write, name in ((jengine.save_checkpoint, "saved"), (jengine.export_model, "model")):
            with pytest.raises(jengine.CheckpointError, match="taken over .* or its .lock was deleted"):
                write(str(place / name), engine, later)
    assert (place / "model").files() == exported
    chex.assert_trees_all_equal(jengine.load_checkpoint(str(place / "saved"), engine), state)
    with pytest.raises(FileNotFoundError):
        (place / "absent").move(place / "saved")


def test_metrics_that_do_not_fit_the_local_disk_stay_whole_in_the_bucket(place, monkeypatch):
    def fill_up(path, content, write=Path.write_bytes):
        write(path, content[:3])
        raise OSError(errno.ENOSPC, "No space left on device")

    (place / "metrics.jsonl").write_bytes(b"all of it")
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    copy = WorkingCopy(place, lambda: None)
    with pytest.raises(OSError, match="No space"), copy.kept():
        copy.fetch("metrics.jsonl")
    assert names(place) == ["metrics.jsonl"] and (place / "metrics.jsonl").read_bytes() == b"all of it"


def test_a_run_in_a_bucket_that_does_not_exist_is_refused(settings, place):
    with pytest.raises(jengine.CheckpointError, match="s3://misspelt/run: the bucket does not exist"):
        jengine.train(settings | {"output_dir": "s3://misspelt/run"})


def test_a_run_in_a_bucket_keeps_what_a_local_one_keeps(settings, place, monkeypatch, caplog):
    def run(*hooks, **changes):
        steps, changes = [], {key.replace("__", "."): x for key, x in changes.items()}
        jengine.train(settings | changes, [lambda info: steps.append(info.step), *hooks])
        return steps

    def second(info):
        if info.step == 1:
            with pytest.raises(jengine.ConfigError, match="in use by another run"):
                run()

    def build_once(*arguments):
        engines[:] = engines or [setup.build_engine(*arguments)]
        return engines[0]

    engines, losses, checkpoints = [], [9, 5, 2, 3, 4, 6, 7, 8, 9], place / "checkpoints"
    monkeypatch.setattr(recipe, "build_engine", build_once)
    monkeypatch.setattr(recipe, "join_mesh", lambda _: make_mesh())
    monkeypatch.setattr(loop.Loop, "_evaluate", lambda _, state, step, stop=None: {"eval_loss": losses[step]})
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.5)
    settings = settings | {"output_dir": str(place), "checkpoint.keep_best": True, "data.eval": settings["data.train"]}
    (place / "metrics.jsonl").write_bytes(b"mine")
    assert run(second, train__steps=4, log__tensorboard=True, log__profile=3) == [1, 2, 3, 4]
    assert (place / "old-metrics.jsonl").read_bytes() == b"mine" and names(checkpoints) == ["best", "step-2", "step-4"]
    assert Checkpoint.find(str(checkpoints / "best")).manifest["run"]["step"] == 2
    assert (place / "tensorboard").files() and any(x.endswith(".xplane.pb") for x in (place / "profile/step-3").files())

    (checkpoints / "step-4/notes[1].txt").write_bytes(b"mine")
    assert run() == [5, 6] and (checkpoints / "files-from-step-4/notes[1].txt").read_bytes() == b"mine"
    before = logged(place, "step", "loss")
    (checkpoints / "step-6/jengine.json").unlink()
    assert run(checkpoint__every=6) == [3, 4, 5, 6] and "going back to step-2" in caplog.text
    assert names(checkpoints) == ["best", "damaged-step-6", "files-from-step-4", "step-2", "step-6"]
    assert logged(place, "step", "loss") == before and len(before) == 6

    def take_over(info):
        assert info.step == 7
        (checkpoints / ".partial-step-9").write_bytes(b"")
        (place / ".lock").write_bytes(b"another run's")
        taken.update(place.files())

    taken = {}
    monkeypatch.setattr(locks, "RENEW_SECONDS", 60)
    with pytest.raises(jengine.CheckpointError, match="another run has taken over"):
        run(take_over, train__steps=8, checkpoint__every=7, data__eval=None, checkpoint__keep_best=False)
    assert place.files() == taken
