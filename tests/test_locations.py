"""URLs where a path is taken, and a file that is seen late. test_storage.py has the real server."""

import importlib.util
import os
from pathlib import Path

import jax
import orbax.checkpoint as ocp
import pytest

import jengine
from jengine.cli.main import main
from jengine.io import visibility
from jengine.io.arrays import Writer
from jengine.io.locations import location
from jengine.io.orbax_paths import for_orbax
from jengine.recipes.config.load import load_config

SETTINGS = {"model.name": "unread", "data.train": "unread.jsonl"}


@pytest.fixture(autouse=True)
def nothing_is_made_or_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jengine.io.buckets._file_system", lambda _: pytest.fail("a client was started"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("the Hub was asked"))
    yield
    assert not os.listdir()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("az://container/run", "az:// is not supported; expected a local path, gs:// or s3://"),
        ("file:///tmp/run", "file:// is not supported"),
        ("S3://bucket/run", "S3:// is not supported"),
        (Path("s3://bucket/run"), "as text; a pathlib.Path drops a slash"),
        ("gs://", "expected gs://BUCKET/FOLDER"),
        ("s3://bucket/a/../b", "expected s3://BUCKET/FOLDER"),
        ("s3://bucket/run*", r"cannot have \*"),
        ("s3://bucket/run", "needs jengine's s3 extra, or pip install s3fs"),
        ("gs://bucket/run", "needs jengine's gs extra, or pip install gcsfs"),
    ],
    ids=str,
)
def test_a_url_that_cannot_work_is_refused_wherever_a_folder_is_taken(engine, state, monkeypatch, given, message):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x, *more: None if x.endswith("fs") else find(x, *more))
    for call in (
        lambda: jengine.train(SETTINGS | {"output_dir": given}),
        lambda: jengine.train(SETTINGS | {"checkpoint.weights_from": given}),
        lambda: jengine.save_checkpoint(given, engine, state),
        lambda: jengine.load_checkpoint(given, engine),
        lambda: jengine.load_user_state(given),
        lambda: jengine.export_model(given, engine, state),
        lambda: jengine.load_model(given),
        lambda: jengine.load_model(engine.model.folder, lora=given),
        lambda: jengine.load_model(engine.model.folder, tokenizer=given),
    ):
        with pytest.raises(jengine.ConfigError, match=message):
            call()


@pytest.mark.parametrize(
    "words",
    [
        "init s3://bucket/a",
        "train s3://bucket/config.yaml",
        "train model.name=unread data.train=gs://bucket/rows.jsonl",
        "train model.name=unread data.train=a.jsonl data.eval=[b.jsonl,s3://bucket/c.jsonl]",
        "train model.name=unread data.train=a.jsonl data.chat_template=s3://bucket/a.jinja",
        "inspect s3://bucket/rows.jsonl --model unread",
        "inspect a.jsonl --model unread --chat-template s3://bucket/a.jinja",
    ],
)
def test_what_must_be_local_refuses_a_url(words, capsys):
    try:
        status = main(words.split())
    except SystemExit as ended:
        status = ended.code
    assert status == 2 and "expected a local path, and not a URL" in capsys.readouterr().err


def test_a_config_keeps_its_urls(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    config = load_config(SETTINGS, ["output_dir=gs://bucket/a b/", "checkpoint.weights_from=s3://bucket"])
    recorded = load_config(config).model_dump(mode="json")
    assert (recorded["output_dir"], recorded["checkpoint"]["weights_from"]) == ("gs://bucket/a b", "s3://bucket")


@pytest.mark.parametrize("given", ["exp:", "./gs:/bucket/run"])
def test_a_local_folder_with_a_colon_stays_local_when_it_is_read_again(given):
    config = load_config(load_config(SETTINGS | {"output_dir": given, "data.train": f"{given}.jsonl"}))
    assert location(config.output_dir / "model") == Path.cwd() / given / "model"


def test_orbax_does_not_take_a_local_folder_for_a_bucket():
    assert str(for_orbax(Path("/gs/home/run"))) == "//gs/home/run"


def test_a_miss_is_tried_again_for_longer_than_nfs_keeps_it(tmp_path, monkeypatch):
    now, listed = [0.0], set()
    monkeypatch.setattr(visibility, "time", clock := type("Clock", (), {"monotonic": lambda: now[0]}))
    clock.sleep = lambda seconds: now.append(now.pop() + seconds)
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", listed.add)
        patch.setattr(Path, "exists", lambda path: path.name == "late" and now[0] > 60)
        visibility.wait_for([tmp_path / "run/late"], tmp_path)
        assert 60 < now[0] < 62 and {tmp_path, tmp_path / "run"} <= listed
        with pytest.raises(jengine.CheckpointError, match="a file system that every process shares.*never"):
            visibility.wait_for([tmp_path / "never"], tmp_path)


def test_a_save_on_gpus_stays_out_of_the_pinned_pool(monkeypatch):
    """Orbax's own default there is the control."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert ocp.PyTreeCheckpointHandler()._handler_impl._enable_pinned_host_transfer
    assert not Writer(Path("unused"), {})._handler._handler_impl._enable_pinned_host_transfer
