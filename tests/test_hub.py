"""Models from the Hub, served from this machine."""

import hashlib
import http.server
import json
import logging
import threading
import urllib.parse

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jengine
from jengine.cli.main import main
from jengine.recipes.config.model import ModelConfig
from jengine.recipes.open_model import open_model
from resharding import write_model
from support import TINY, make_engine

NORM = "model.norm.weight"
OLD, NEW = "a" * 40, "b" * 40
SHARDS = ["weights[1].safetensors", "rest.safetensors"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves some/model at two commits. Gives the branches, which a test may move, and the files that were fetched."""
    branches, fetched = {"main": NEW, "v1": OLD}, []
    for commit, value in ((OLD, 1), (NEW, 2)):
        whole = write_model(tmp_path / commit, TINY | {"num_hidden_layers": 1}) / "model.safetensors"
        tensors = load_file(whole)
        homes = {name: SHARDS[name != NORM] for name in tensors}
        save_file({NORM: np.full_like(tensors.pop(NORM), value)}, whole.with_name(SHARDS[0]))
        save_file(tensors, whole.with_name(SHARDS[1]))
        whole.with_name("model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
        whole.rename(whole.with_name("model-00001-of-00001.safetensors"))

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
            kind, revision, name = [*path.partition("some/model")[2].split("/")[1:], "", "", ""][:3]
            if revision == "busy":
                return self.send_error(429)
            if (commit := branches.get(revision or "main", revision)) not in (OLD, NEW):
                return self.send_error(404)
            files = {file.name: file.read_bytes() for file in (tmp_path / commit).iterdir()}
            tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
            if kind == "resolve":
                body = files[name]
                fetched.append(name)
            elif kind == "tree":
                body = json.dumps([{"type": "file", "path": x, "size": len(files[x]), "oid": tags[x]} for x in files])
            else:
                body = json.dumps({"id": "some/model", "sha": commit, "siblings": [{"rfilename": x} for x in files]})
            body = body.encode() if isinstance(body, str) else body
            self.send_response(200)
            for header in ("X-Repo-Commit", commit), ("ETag", tags.get(name, commit)), ("Content-Length", len(body)):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        place = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache", "token": False}
        download = huggingface_hub.snapshot_download
        monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **more: download(name, **place, **more))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", place["endpoint"])
        # The client builds a file's address from this, which it fixed on import.
        template = place["endpoint"] + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert huggingface_hub.hf_hub_url("some/model", "config.json").startswith(place["endpoint"])
        yield branches, fetched
        server.shutdown()


def test_a_revision_gives_its_commit_and_only_the_shards_that_the_index_names(hub, caplog):
    with caplog.at_level(logging.INFO, "jengine"):
        old = open_model(ModelConfig(name="some/model", revision="v1"), pretrained=True)
    new = jengine.load_model("some/model")
    assert (old.commit, new.commit) == (OLD, NEW) and f"some/model is at commit {OLD}" in caplog.text
    assert (old.source.read(NORM, ())[0], new.source.read(NORM, ())[0]) == (1, 2)
    assert set(hub[1]) == {"config.json", "model.safetensors.index.json", *SHARDS}
    with pytest.raises(jengine.ConfigError, match="at revision 'v2': HTTP 404"):
        jengine.load_model("some/model", revision="v2")


def test_a_limit_on_requests_is_not_taken_for_a_wrong_name(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its tries.
    with pytest.raises(jengine.ConfigError, match="HTTP 429 .*limits requests. Try later") as refusal:
        jengine.load_model("some/model", revision="busy")
    assert "log in" not in str(refusal.value)


def test_an_adapters_checkpoint_exports_on_its_own_commit_after_the_branch_has_moved(hub, tmp_path):
    engine = make_engine(jengine.load_model("some/model", lora=jengine.Lora(1, targets="q_proj")))
    jengine.save_checkpoint(tmp_path / "saved", engine, engine.init())
    hub[0]["main"] = OLD
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "merged")]) == 0
    assert load_file(tmp_path / "merged/model.safetensors")[NORM][0] == 2
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "adapter"), "--adapter"]) == 0
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("some/model", NEW)


def test_a_folder_has_no_revision(tiny_folder):
    assert jengine.load_model(tiny_folder, pretrained=False).commit is None
    with pytest.raises(jengine.ConfigError, match="is a folder, and only a model on the Hub has revisions"):
        jengine.load_model(tiny_folder, pretrained=False, revision="main")
