"""What the measuring run takes next, what it records, and the pages that are written from the record."""

import json
import os
import re
import subprocess
import sys
import time
import types
from unittest import mock

import pytest

import gpu_run
import quick_compile
import report
from gpu import line, record, status, targets, top_kernels, workloads
from gpu.runner import Runner, TaskError, choices_of
from gpu.variants import VARIANTS
from jengine.doctor.cases import CASES
from jengine.doctor.jobs import Ended
from jengine.kernels.cases import KERNELS
from jengine.kernels.gate import Use, Verdicts
from jengine.step import platform

H100 = {"platform": "gpu", "device": "NVIDIA H100 80GB HBM3", "cores": 2, "memory_gib": 70, "exclusive": False}
OLD = {"commit": "0ld", "source": "old", "date": "2020-01-01T00:00:00+00:00"}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """In place of benchmarks/results, with a stale `dense`."""
    monkeypatch.setattr(record, "RESULTS", tmp_path)
    monkeypatch.setattr(record, "installed_source", lambda: "new")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "out").mkdir()
    (tmp_path / "h100.json").write_text(json.dumps({"workloads": {"dense": {"jengine": 5, "peer": 4} | OLD}}))
    return tmp_path


@pytest.fixture
def measure(home, monkeypatch):
    """Times the workloads that are due, with stand-ins for jengine and the peer, and gives those that were timed."""
    monkeypatch.setattr(workloads, "precompile", lambda _, commands, __: dict.fromkeys(commands.keys() - {"moe"}, 1))
    for own_peer in ("generate_command", "hybrid_command"):
        monkeypatch.setattr(workloads, own_peer, lambda *_: ["echo", '{"tokens_per_second": 100}'])
    figures = json.dumps({"tokens_per_second": 300, "bandwidth_share": 0.5})
    profile = json.dumps({"step_ms": 2, "kernel_ms": 1, "kernels": []})
    timed = home / "timed"

    def measure(*flags, seconds=5000, broken="", unprofiled=""):
        bench = f"""
import os, sys, time
turn = sys.argv[1]
name = os.path.basename(turn)
while not os.path.exists(turn):
    time.sleep(0.01)
open({str(timed)!r}, 'a').write(name + ' ')
assert name != {broken!r}, '/var/x/y.py'
print({figures!r})
assert name != {unprofiled!r}
print({profile!r})
"""
        monkeypatch.setattr(line, "TIMED", [sys.executable, "-S", "-c", bench])
        timed.write_text("")
        args = gpu_run.parse(["--seconds", "1", "--out", str(home / "out"), *flags])
        runner = Runner(H100, time.monotonic() + seconds, home, home / "log.txt")
        run = gpu_run.Run(args, runner, record.Book(H100, args.out))
        run.measure(run.due_workloads())
        return timed.read_text().split()

    return measure


def peer(rate):
    return "--peer", f"""echo '{{"tokens_per_second": {rate}, "of": "{{peer}} {{workload}}"}}'"""


def test_the_unmeasured_come_before_the_stale_and_nothing_is_timed_twice(measure, home):
    # 80 s for compiling and 70 for a workload with its peer, and then only one without a peer fits.
    assert measure(*peer(200), "--only", "chat", seconds=145) == []
    assert measure(*peer(200), "--only", "chat", "long", seconds=105) == ["long"]
    assert measure(*peer(200)) == [
        "chat",
        "moe",
        "dense-fp8",
        "lora",
        "vlm",
        "hybrid",
        "sample",
        "short",
        "dense",
        *VARIANTS,
    ]
    assert measure(*peer(200)) == []
    saved = record.read(home / "h100.json")
    assert saved == record.read(home / "out/h100.json")
    assert {name: saved["workloads"]["lora"][name] for name in ("jengine", "peer", "source")} == {
        "jengine": 300,
        "peer": 200,
        "source": "new",
    }
    assert '"of": "transformers lora"' in (home / "log.txt").read_text()
    row = ["`sample`", "300, 50% of the bandwidth", "transformers' `generate`", "100", "3.00"]
    assert row in [cells[:5] for cells in report.speed_rows(saved)]
    assert saved["profiles"].keys() == saved["workloads"].keys()


def test_a_ratio_to_chat_outlasts_the_next_timing_of_chat(measure, home, monkeypatch):
    measure("--only", "chat", "short")
    monkeypatch.setattr(record, "installed_source", lambda: "newer")
    measure("--only", "chat")
    assert targets.ratio("short", record.read(home / "h100.json")["workloads"]) == 1


def test_a_variant_runs_its_workload_with_its_change_and_is_held_to_it(measure, home):
    assert measure("--only", "chat", "chat-no-tail") == ["chat", "chat-no-tail"]
    assert targets.ratio("chat-no-tail", record.read(home / "h100.json")["workloads"]) == 1
    assert workloads.arguments("moe-32768", rehearsal=False) == ["bench", "moe", "--microbatch-tokens", "32768"]


def test_each_variants_change_finds_what_it_replaces(monkeypatch):
    monkeypatch.setattr(platform, "GPU_SIZES", platform.GPU_SIZES)
    uses = [Use(name, ()) for name in ("hopper-fp8-cast", "hopper-fp8-mlp", "hopper-lora-mlp", "hopper-mlp")]
    assert {use.kernel for use in uses} <= KERNELS.keys()
    try:
        for variant in VARIANTS.values():
            variant.change()
        assert [Verdicts(frozenset(uses), frozenset()).allows(use) for use in uses] == [False, False, False, True]
        assert platform.GPU_SIZES.tail_from is None
    finally:
        mock.patch.stopall()


def test_a_profile_that_fails_leaves_the_figures(measure, home):
    measure(*peer(200), "--only", "chat", unprofiled="chat")
    saved = record.read(home / "h100.json")
    assert (saved["workloads"]["chat"]["jengine"], saved["workloads"]["chat"]["peer"]) == (300, 200)
    assert list(saved["failures"]) == ["profiles:chat"]


def test_a_workload_without_its_peer_is_timed_again_once_there_is_one(measure):
    measure()
    assert measure(*peer(200)) == ["dense", "chat", "moe", "dense-fp8", "lora", "vlm", "hybrid", "sample"]


def test_a_failure_keeps_the_last_figures_and_is_tried_again_only_when_named(measure, home):
    measure(broken="dense")
    saved = record.read(home / "h100.json")
    assert saved["workloads"]["dense"]["jengine"] == 5
    assert saved["failures"]["workloads:dense"]["problem"].endswith("status 1: AssertionError: y.py")
    assert measure() == [] and measure("--only", "dense") == ["dense"]
    assert not record.read(home / "h100.json")["failures"]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (peer(0), "printed 0 for"),
        (("--peer", "echo {workload}"), "no line of JSON"),
        (("--peer", "absent-peer {workload}"), "did not start"),
    ],
)
def test_a_peer_that_fails_leaves_jengines_figure(measure, home, flags, problem):
    measure(*flags, "--only", "chat")
    saved = record.read(home / "h100.json")
    assert (saved["workloads"]["chat"]["jengine"], saved["workloads"]["chat"]["peer"]) == (300, None)
    assert problem in saved["failures"]["workloads:chat"]["problem"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--only", "dens"], "did you mean 'dense'"),
        (["--only", "train"], "--train is not given"),
        (["--train", "absent.jsonl"], "absent.jsonl does not exist"),
        (["--peer", "python peer.py"], "needs {workload}"),
        (["--seconds", "0"], "a positive number"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_time_is_spent(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        gpu_run.parse(["--seconds", "9", "--out", "out", *flags])
    assert message in capsys.readouterr().err


def test_a_skip_is_no_result_and_a_slow_clock_loses_none(home):
    ahead = OLD | {"date": "2999-01-01T00:00:00+00:00"}
    (home / "h100.json").write_text(
        json.dumps({"doctor": dict.fromkeys(("fsdp", "moe"), {"status": "passed"} | ahead)})
    )
    before, book = record.read(home / "h100.json"), record.Book(H100, home / "out")
    for name, outcome in (("fsdp", "skipped"), ("te-fp8", "skipped"), ("moe", "failed")):
        book.write("doctor", name, {"status": outcome})
    merged = record.merge(before, book.record)["doctor"]
    assert {name: x["status"] for name, x in merged.items()} == {"fsdp": "passed", "moe": "failed", "te-fp8": "skipped"}
    assert book.due("doctor", ["fsdp", "moe", "te-fp8"]) == ["te-fp8", "fsdp"] and book.failed() == ["doctor:moe"]


@pytest.mark.parametrize(
    ("output", "problem"),
    [
        ("Hopper attention\nwarning: the kernel hopper-mlp gives way to its slower portable twin", "hopper-mlp"),
        ("cuDNN attention", "did not run on the Hopper kernels"),
    ],
)
def test_a_run_off_the_tuned_path_gives_no_figure(output, problem):
    with pytest.raises(TaskError, match=problem):
        choices_of(Ended("bench", "exited", 0, output), {"compute_capability": "9.0"})


def test_a_record_from_another_machine_is_merged_and_gets_its_commit(home, monkeypatch):
    monkeypatch.setattr(record, "commit_of", {"new": "abc1234"}.get)
    new = {"commit": None, "source": "new", "date": "2021-01-01T00:00:00+00:00"}
    older = {"dense": {"jengine": 1, "peer": 1} | new | {"date": "2019-01-01T00:00:00+00:00"}}
    (path := home / "out/h100.json").write_text(
        json.dumps({"machine": H100, "doctor": {"moe": {"status": "passed"} | new}, "workloads": older})
    )
    report.take_in(path)
    merged = record.read(home / "h100.json")
    assert merged["doctor"]["moe"]["commit"] == "abc1234" and merged["workloads"]["dense"]["jengine"] == 5
    for text, message in (('{"machine": {"platform": "cpu"}}', "not a record from a card"), ("[1]", "not a record:")):
        path.write_text(text)
        with pytest.raises(record.RecordError, match=message):
            report.take_in(path)


@pytest.mark.parametrize(
    ("device", "name"), [(H100["device"], "h100"), ("NVIDIA H200", "h200"), ("NVIDIA H100 PCIe", "h100-pcie")]
)
def test_each_kind_of_card_has_its_own_record(device, name):
    assert record.card_name(device) == name


def test_the_status_table_says_what_ran_where():
    doctor = {
        "lora": {"status": "passed"} | OLD,
        "fp8": {"status": "failed"} | OLD,
        "te-fp8": {"status": "skipped"} | OLD,
    }
    h100 = {"doctor": doctor, "workloads": {"dense": OLD}, "failures": {"workloads:train": OLD}}
    cells = {row[0]: row[3] for row in status.rows({"h100": h100})}
    assert cells["LoRA"] == "H100: `lora` passed at 0ld; `lora-experts` not run"
    assert cells["FP8"].startswith("H100: `fp8` **failed** at 0ld")
    assert cells["Dense models"] == "H100: `dense` timed at 0ld; not checked"
    assert cells["`jengine train`, with a kill and an export"] == "H100: `train` **failed** at 0ld"
    assert cells["Transformer Engine"] == cells["Vision"] == "never"


def test_the_manual_shows_the_record_and_every_case():
    for page, text in report.pages(report.read_records()).items():
        assert page.read_text() == text, "run python benchmarks/report.py"
    assert sorted(name for feature in status.FEATURES for name in feature.cases) == sorted(CASES)
    assert set(CASES) <= set(re.findall(r"`([\w-]+)`", (record.ROOT / "docs/reference/doctor.md").read_text()))


@pytest.mark.slow
def test_each_workload_runs_on_the_programs_that_were_compiled_ahead(tmp_path):
    """In one process, to save its start. h100/test_gpu_run.py takes `dense` and `train` through the whole run."""
    names = [name for name in targets.TARGETS if name not in ("dense", "train", "sample")]
    code = f"""
import pathlib
from gpu import precompile, workloads
from jengine.cli.commands import parse
from jengine.cli.main import main

def cached_steps():
    cache = pathlib.Path({str(tmp_path)!r})
    return [*cache.glob("jit__forward_backward-*-cache"), *cache.glob("jit__optim_step-*-cache")]

for name in {names}:
    arguments = workloads.arguments(name, rehearsal=True)
    precompile.for_bench(parse(arguments))
    ahead = set(cached_steps())
    assert main(arguments) == 0
    assert ahead and set(cached_steps()) == ahead, name
"""
    variables = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_FLAGS": quick_compile.FLAGS,
    }
    command = [sys.executable, "-c", code]
    printed = subprocess.check_output(command, cwd=record.ROOT / "benchmarks", env=os.environ | variables, text=True)
    figures = [json.loads(line) for line in printed.splitlines()]
    assert [x["workload"] for x in figures] == names and all(x["tokens_per_second"] > 0 for x in figures)


def test_generate_runs_the_rehearsals_rollouts(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    from gpu import generate

    runner = Runner({"platform": "cpu"}, 0, tmp_path, tmp_path / "log.txt")
    command = workloads.generate_command(runner, "python")
    monkeypatch.setattr(sys, "argv", [*command[2:], "--batch-sizes", "100", "256"])
    generate.main()
    figures = json.loads(capsys.readouterr().out)
    assert list(figures["by_batch_size"]) == ["100", "256"]
    assert figures["tokens_per_second"] == max(figures["by_batch_size"].values()) > 0


def test_the_peer_of_hybrid_runs_the_rehearsals_steps(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    from gpu import hybrid

    runner = Runner({"platform": "cpu"}, 0, tmp_path, tmp_path / "log.txt")
    monkeypatch.setattr(sys, "argv", [*workloads.hybrid_command(runner, "python")[2:], "--rows", "9"])
    hybrid.main()
    assert json.loads(capsys.readouterr().out)["tokens_per_second"] > 0


def test_a_cards_profile_counts_each_kernel_once():
    def line(name, *events):
        return types.SimpleNamespace(
            name=name, events=[types.SimpleNamespace(name=x, duration_ns=ns) for x, ns in events]
        )

    stream = line("Stream #13(Compute)", ("norm", 1e6), ("gemm", 3e6), ("norm", 1e6))
    planes = [
        types.SimpleNamespace(name="/device:GPU:0", lines=[stream, line("XLA Ops", ("gemm", 3e6))]),
        types.SimpleNamespace(name="/host:CPU", lines=[line("Stream #13", ("launch", 9e6))]),
    ]
    assert top_kernels.summarize(types.SimpleNamespace(planes=planes), "gpu") == {
        "kernel_ms": 5,
        "kernels": [{"name": "gemm", "ms": 3, "calls": 1}, {"name": "norm", "ms": 2, "calls": 2}],
    }
