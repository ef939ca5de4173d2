"""Run folders that the release wrote go on as they did under the release, and its adapters open."""

import json
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import jengine
from compat import RELEASED, runs
from compat.surface import breaks, keys_of
from jengine.cli.main import main

RESUMED = json.loads((RELEASED / "resumed.json").read_text())
MACHINE_FIGURES = {"tokens_per_second", "data_wait_share", "tflops_per_device", "host_memory_gib"}
# How Datums are packed may change.
PACKING_FIGURES = {"step_padding_tokens", "padding_share", "squared_microbatch_lengths", "efficient_attn_ratio"}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "files", tmp_path / "files", symlinks=True))


def assert_resumes_as_released(name, tolerance):
    record = json.loads(Path(name, "run.json").read_text())
    logged = runs.metrics(name)
    hook = runs.Steps()
    jengine.train(runs.CONFIGS[name], [hook])

    found = runs.metrics(name)
    assert found[: runs.STOPPED_AFTER] == logged, "the run started again"
    assert hook.seen == [1, 2, 3, 4, 5]
    for now, released in zip(found, RESUMED[name]["metrics"], strict=True):
        assert now.keys() >= released.keys()
        assert now["learning_rate"] == pytest.approx(released["learning_rate"], rel=1e-6)
        for key in released.keys() - MACHINE_FIGURES - PACKING_FIGURES:
            assert now[key] == pytest.approx(released[key], rel=tolerance), f"{key} of step {released['step']}"
    assert not breaks(keys_of(record), keys_of(json.loads(Path(name, "run.json").read_text())))
    assert {path.name for path in Path(name).iterdir()} >= set(RESUMED[name]["files"])


def test_a_plain_run_resumes():
    assert_resumes_as_released("plain", 1e-5)
    assert Path("plain/checkpoints/best/jengine.json").is_file()


def test_a_lora_run_with_dpo_resumes():
    assert_resumes_as_released("lora_dpo", 1e-4)


def test_a_moe_run_in_fp8_resumes():
    before = fp8_history(step=2)
    assert_resumes_as_released("moe_fp8", 1e-3)
    # Scales are powers of two, so the losses would hardly show that they had started afresh.
    assert before[..., :2].any()
    np.testing.assert_array_equal(fp8_history(step=5)[..., 3:5], before[..., :2])


def fp8_history(step):
    """The maxima of recent steps, newest first."""
    folder = Path(f"moe_fp8/checkpoints/step-{step}").resolve()
    arrays = json.loads((folder / "jengine.json").read_text())["arrays"]
    on_host = {f"fp8.0.{name}": ocp.RestoreArgs(restore_type=np.ndarray) for name in ("history", "scales")}
    return ocp.PyTreeCheckpointer().restore(folder / arrays / "derived", restore_args=on_host)["fp8.0.history"]


def test_a_checkpoint_exports_with_its_base():
    assert main(["export", "lora_dpo", "merged"]) == 0
    base = load_file("dense/model.safetensors")
    merged = load_file("merged/model.safetensors")
    assert merged.keys() == base.keys()
    changed = {name.split(".")[-2] for name in base if (merged[name] != base[name]).any()}
    assert changed == set(runs.CONFIGS["lora_dpo"]["model.lora"]["targets"])


def test_an_adapter_scores_as_it_did():
    engine = jengine.Engine(jengine.load_model("dense", lora="adapter"))
    [output] = engine.forward(engine.init(), [jengine.Datum.from_tokens(RESUMED["adapter"]["tokens"])]).outputs
    np.testing.assert_allclose(output["logprobs"], RESUMED["adapter"]["logprobs"], rtol=1e-5)
