"""An installed jengine trains from outside the checkout. check_install makes the environment for these tests."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import jengine
import quick_compile
from image_support import noise, write_model
from support import EXPERTS, TINY, chat, write_config, write_rows, write_tokenizer

SMALL = "model.pretrained=false train.steps=2 train.batch_size=2"
# Only the dense job compiles with XLA's defaults.
TRAIN_TINY = f"XLA_FLAGS='{quick_compile.FLAGS}' jengine train model.name=tiny data.train=rows.jsonl"
TRAIN_TINY += f" output_dir=run {SMALL}"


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


def test_a_dense_job_runs_by_the_command_that_init_prints(tmp_path):
    write_tokenizer(write_config(tmp_path / "tiny", TINY))
    command = shell("jengine init 'my run'", tmp_path).splitlines()[-1]
    shell(f"{command} model.name=../tiny {SMALL}", tmp_path)
    assert 0 < assert_trained(tmp_path / "my run/runs/quickstart", "mlp.up_proj")["eval_loss"] < math.inf


def test_an_moe_job_runs(tmp_path):
    config = TINY | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "num_hidden_layers": 1}
    write_tokenizer(write_config(tmp_path / "tiny", config))
    write_rows(tmp_path / "rows.jsonl", [chat("Tea?", "Yes"), chat("Milk?", "No")])
    shell(TRAIN_TINY, tmp_path)
    assert assert_trained(tmp_path / "run", "mlp.experts")["maxvio"] >= 0


def test_a_vision_job_runs(tmp_path):
    (tmp_path / "tiny").mkdir()
    write_model(tmp_path / "tiny", "qwen3_vl")
    noise(40, 24).save(tmp_path / "noise.png")
    write_rows(tmp_path / "rows.jsonl", [chat("<image>What?", "Noise") | {"image": "noise.png"}, chat("Tea?", "Yes")])
    shell(TRAIN_TINY, tmp_path)
    assert assert_trained(tmp_path / "run", "visual.blocks")["step_consumed_img_tokens"] > 0
