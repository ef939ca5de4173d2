"""An installed jengine, used from outside the checkout. check_install makes the environment for these tests."""

import importlib.metadata
import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import jengine
from image_support import noise, write_model
from support import EXPERTS, TINY, chat, write_config, write_rows, write_tokenizer

ROOT = Path(__file__).parent.parent
SMALL = "model.pretrained=false train.steps=2 train.batch_size=2"


def shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(folder / "cache")}
    run = subprocess.run(command, shell=True, cwd=folder, env=variables, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    return run.stdout


def assert_trained(output_dir, tensor):
    """Returns the last line of the metrics."""
    lines = [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2]
    assert all(0 < line["loss"] < math.inf and not line["skipped"] for line in lines)
    weights = load_file(output_dir / "model/model.safetensors")
    assert any(tensor in name for name in weights) and all(np.isfinite(x).all() for x in weights.values())
    assert jengine.load_model(output_dir / "model").source is not None
    return lines[-1]


def test_this_is_an_installed_copy_without_pytorch():
    assert Path(jengine.__file__).is_relative_to(sys.prefix) and importlib.util.find_spec("torch") is None


def test_it_ships_both_packages_whole_with_their_types_and_the_licence_and_nothing_else():
    files = {path.as_posix() for path in importlib.metadata.files("jengine") if "__pycache__" not in path.parts}
    about = {name for name in files if name.partition("/")[0].endswith(".dist-info")}
    sources = {
        path.relative_to(package.parent).as_posix()
        for package in (ROOT / "jengine", ROOT / "models/jengine_models")
        for path in package.rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert files - about == sources | {"../../../bin/jengine"}
    assert {"jengine/py.typed", "jengine_models/py.typed"} <= files
    assert any(name.endswith("/LICENSE") for name in about)


def test_help_imports_no_heavy_library(tmp_path):
    (tmp_path / "probe.py").write_text(
        "import atexit, sys\n"
        "before = set(sys.modules)\n"
        "atexit.register(lambda: print(*(name for name in sys.modules.keys() - before if name[0] != '_')))\n"
        "import jengine.__main__\n"
    )
    usage, *_, modules = shell("python probe.py --help", tmp_path).splitlines()
    libraries = {name.partition(".")[0] for name in modules.split()} - sys.stdlib_module_names
    assert usage.startswith("usage: jengine") and libraries == {"jengine", "numpy", "tqdm"}


def test_a_dense_job_runs_by_the_command_that_init_prints(tmp_path):
    write_tokenizer(write_config(tmp_path / "tiny", TINY))
    command = shell("jengine init 'my run'", tmp_path).splitlines()[-1]
    shell(f"{command} model.name=../tiny {SMALL}", tmp_path)
    assert 0 < assert_trained(tmp_path / "my run/runs/quickstart", "mlp.up_proj")["eval_loss"] < math.inf


def test_an_moe_job_runs(tmp_path):
    config = TINY | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "num_hidden_layers": 1}
    write_tokenizer(write_config(tmp_path / "tiny", config))
    write_rows(tmp_path / "rows.jsonl", [chat("Tea?", "Yes"), chat("Milk?", "No")])
    shell(f"jengine train model.name=tiny data.train=rows.jsonl output_dir=run {SMALL}", tmp_path)
    assert assert_trained(tmp_path / "run", "mlp.experts")["maxvio"] >= 0


def test_a_vision_job_runs(tmp_path):
    (tmp_path / "tiny").mkdir()
    write_model(tmp_path / "tiny", "qwen3_vl")
    noise(40, 24).save(tmp_path / "noise.png")
    write_rows(tmp_path / "rows.jsonl", [chat("<image>What?", "Noise") | {"image": "noise.png"}, chat("Tea?", "Yes")])
    shell(f"jengine train model.name=tiny data.train=rows.jsonl output_dir=run {SMALL}", tmp_path)
    assert assert_trained(tmp_path / "run", "visual.blocks")["step_consumed_img_tokens"] > 0
