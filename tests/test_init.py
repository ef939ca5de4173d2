"""`jengine init`. .ci/test_installed.py trains on what it writes, from an installed wheel."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jengine.cli import starter
from jengine.cli.main import main
from jengine.recipes.config.load import load_config

ROOT, STARTER = Path(__file__).parent.parent, Path(starter.__file__).parent


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("given", "enter"), [([], []), (["new/my run"], ["cd", "./new/my run", "&&"])])
def test_it_writes_the_quickstart_and_prints_the_command_for_it(capsys, given, enter):
    assert main(["init", *given]) == 0
    assert shlex.split(capsys.readouterr().out.splitlines()[-1]) == [*enter, "jengine", "train", "config.yaml"]
    written, quickstart = load_config(Path(*given, "config.yaml")), load_config(ROOT / "configs/quickstart.yaml")
    files = {"train": quickstart.data.train, "eval": quickstart.data.eval}
    assert written.model_copy(update={"data": written.data.model_copy(update=files)}) == quickstart
    for key, path in files.items():
        assert Path(*given, getattr(written.data, key)).read_bytes() == (ROOT / path).read_bytes()


def test_the_keys_in_its_comments_can_be_turned_on():
    Path("all.yaml").write_text(re.sub(r"(?m)^( *)# (?=\w+: )", r"\1", (STARTER / "config.yaml").read_text()))
    config = load_config("all.yaml")
    assert (config.model.lora.rank, config.checkpoint.every) == (16, 10)


def test_the_chats_are_those_of_their_script_and_none_is_both_trained_and_held_out():
    runpy.run_path(shutil.copy(STARTER / "make_data.py", "."), run_name="__main__")
    answers = []
    for name in ("train.jsonl", "eval.jsonl"):
        text = Path(name).read_text()
        assert text == (STARTER / name).read_text()
        answers += [json.loads(line)["messages"][-1]["content"] for line in text.splitlines()]
    assert len(set(answers)) == 240 + 32


@pytest.mark.parametrize(("given", "message"), [(".", "would overwrite eval.jsonl"), ("eval.jsonl", "cannot write to")])
def test_a_file_in_the_way_is_kept_and_nothing_is_written(tmp_path, capsys, given, message):
    Path("eval.jsonl").write_text("mine")
    assert main(["init", given]) == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"eval.jsonl": "mine"}


def test_a_write_that_fails_leaves_no_file(tmp_path):
    # There is room for the config, and not for the chats.
    limited = "from resource import *; setrlimit(RLIMIT_FSIZE, (8192, 8192)); import jengine.__main__"
    run = subprocess.run([sys.executable, "-Bc", limited, "init"], capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (2, "jengine: error: cannot write to .: File too large\n")
    assert list(tmp_path.iterdir()) == []
