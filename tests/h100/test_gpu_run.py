"""A rehearsal of the measuring run on a CPU. JENGINE_TORCH_PYTHON may name another Python that has PyTorch.

It takes one task of each kind. test_doctor.py runs the other cases, and test_gpu_record.py the other workloads.
"""

import json
import os
import subprocess
import sys

import pytest

import quick_compile
from gpu import record, targets
from jengine.doctor.cases import CASES
from support import write_tokenizer

pytestmark = pytest.mark.slow
STARTER = record.ROOT / "jengine/cli/starter"
CASE = "blockwise-attention"
WORKLOADS = "train", "dense"


def record_the_other_tasks(out):
    """As an earlier run that was cut short would have left them."""
    out.mkdir()
    book = record.Book({"device": "cpu", "platform": "cpu"}, out)
    for name, case in CASES.items():
        if name != CASE and not case.needs:
            book.write("doctor", name, {"status": "passed"})
    for name in targets.TIMED.keys() - WORKLOADS:
        book.write("workloads", name, {"jengine": 1e6, "peer": 1})
    return book.record


def test_the_rehearsal_measures_what_is_left_once(tmp_path):
    earlier = record_the_other_tasks(tmp_path / "out")
    command = [sys.executable, record.ROOT / "benchmarks/gpu_run.py", "--out", tmp_path / "out"]
    command += ["--train", STARTER / "train.jsonl", "--eval", STARTER / "eval.jsonl"]
    command += [
        "--tokenizer",
        write_tokenizer(tmp_path),
        "--torch-python",
        os.getenv("JENGINE_TORCH_PYTHON", sys.executable),
    ]
    command += ["--peer", """echo '{"tokens_per_second": 1e9, "workload": "{workload}"}'"""]
    variables = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": quick_compile.FLAGS, "XDG_CACHE_HOME": str(tmp_path)}
    shipped = (record.RESULTS / "h100.json").read_bytes()

    def run(seconds):
        ended = subprocess.run(
            [*command, "--seconds", str(seconds)], env=os.environ | variables, capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    assert "Left: nothing" in run(3000)
    found = json.loads((tmp_path / "out/cpu.json").read_text())
    statuses = {name: entry["status"] for name, entry in found["doctor"].items()}
    assert statuses == {name: "skipped" if case.needs else "passed" for name, case in CASES.items()}
    assert found["doctor"][CASE]["seconds"] > 0
    for section in ("doctor", "workloads"):
        assert earlier[section].items() <= found[section].items()
    for name in WORKLOADS:
        entry, target = found["workloads"][name], targets.TARGETS[name]
        assert entry["jengine"] > 0 and entry["peer"] == (target.peer and 1e9) and entry["cold_compile_seconds"]
    train = found["workloads"]["train"]
    assert 8 <= train["killed_after_step"] <= 16 and train["held_out_loss"][1] < train["held_out_loss"][0]
    assert 0 < train["export_loss"] < 10
    assert list(found["profiles"]) == ["dense"] and len(found["profiles"]["dense"]["kernels"]) == 25

    # The timed commands found their programs compiled, or the cache would hold them twice.
    cached = [path.name.partition("-")[0] for path in (tmp_path / "jengine/compiled").glob("*-cache")]
    assert cached.count("jit__forward") == 1 and cached.count("jit__forward_backward") <= len(WORKLOADS)

    run(600)
    assert json.loads((tmp_path / "out/cpu.json").read_text()) == found
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["cpu.json", "log.txt", "traces"]
    assert (record.RESULTS / "h100.json").read_bytes() == shipped and not (record.RESULTS / "cpu.json").exists()
