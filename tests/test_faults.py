"""Kill a run's own processes again and again. JENGINE_KILLS sets how often, and JENGINE_KILL_SEED when."""

import collections
import contextlib
import itertools
import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import children
from children import PATIENCE, statuses
from jengine.io.arrays import read_on_host
from jengine.io.manifest import Checkpoint, saved_steps
from jengine.parallel.group import Group
from resharding import write_model
from support import TINY, chat, write_rows, write_tokenizer

pytestmark = pytest.mark.slow
KILLS, SEED = int(os.environ.get("JENGINE_KILLS", "1")), int(os.environ.get("JENGINE_KILL_SEED", "0"))
STEPS = 6 * KILLS + 10
MEASURED = {"tokens_per_second", "tflops_per_device", "data_wait_share", "host_memory_gib"}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = write_tokenizer(write_model(tmp_path_factory.mktemp("faults"), TINY | {"num_hidden_layers": 1}))
    # An epoch's last batch holds one sample, which leaves a process with none.
    rows = write_rows(folder / "rows.jsonl", [chat("n" * n, "yes " * (1 + n % 3)) for n in range(1, 11)])
    sizes = {"train.steps": STEPS, "train.batch_size": 3, "train.recompute": "none", "optimizer.warmup_steps": 10}
    return {"model.name": folder, "data.train": rows, "checkpoint.every": 2, "checkpoint.keep": 1} | sizes


@pytest.fixture
def start(settings):
    started, cache = [], str(settings["model.name"] / "cache")

    def start(folder, count, *, slurm=False, last=None):
        """`last` has settings for the last process alone."""
        port = children.free_port()
        for own in range(count):
            given = settings | {"output_dir": folder} | (last if last and own == count - 1 else {})
            words = ["-m", "jengine", "train", *(f"{key}={value}" for key, value in given.items())]
            variables = {"XDG_CACHE_HOME": cache, "MPLCONFIGDIR": cache}
            if slurm:
                step = {"STEP_NUM_TASKS": count, "STEP_NODELIST": "127.0.0.[1-2]", "STEP_TASKS_PER_NODE": "1(x2)"}
                step |= {"JOB_ID": 7, "PROCID": own, "NODEID": own, "LOCALID": 0}
                variables |= {f"SLURM_{name}": str(x) for name, x in step.items()} | {"JAX_COORDINATOR_PORT": str(port)}
            else:
                words += [f"--coordinator-address=127.0.0.1:{port}", f"--num-processes={count}", f"--process-id={own}"]
            started.append(children.start(words, f"{folder}-{own}.log", variables))
        return started[-count:]

    yield start
    for child in started:
        child.kill()


def logs(folder):
    return "\n".join(path.read_text() for path in sorted(folder.parent.glob(f"{folder.name}-*.log")))


def wait_for(condition, job, folder):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert all(child.is_alive() for child in job) and time.monotonic() < deadline, logs(folder)
        time.sleep(0.003)


def wait_for_step(step, job, folder):
    def reached():
        with contextlib.suppress(FileNotFoundError):
            return f"step {step}/" in Path(f"{folder}-0.log").read_text()

    wait_for(reached, job, folder)


def newest(folder):
    return max(saved_steps(folder / "checkpoints"), default=0)


def saving(folder):
    return any((folder / "checkpoints").glob(".partial-step-*"))


def send(job, number):
    for child in job:
        os.kill(child.pid, number)


def pause_in_a_save(job, folder):
    """A save may end before the signal arrives, and then the next one serves."""
    while True:
        wait_for(lambda: saving(folder), job, folder)
        send(job, signal.SIGSTOP)
        time.sleep(0.05)
        if saving(folder):
            return
        send(job, signal.SIGCONT)


def outcome(folder):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    assert [path.name for path in (folder / "checkpoints").iterdir()] == [f"step-{STEPS}"]
    assert not list(folder.rglob(".partial-*"))
    last = Checkpoint.find(folder)
    moments = {name: read_on_host(last.path("optimizer"), name).tobytes() for name in last.contents["optimizer"]}
    weights = {name: x.tobytes() for name, x in load_file(folder / "model/model.safetensors").items()}
    return [{name: x for name, x in line.items() if name not in MEASURED} for line in lines], weights, moments


@pytest.mark.parametrize("count", [1, 2], ids=["one-process", "two-processes"])
def test_a_run_that_is_killed_at_random_moments_ends_as_the_unbroken_one(start, tmp_path, count):
    unbroken, folder, rng = tmp_path / "unbroken", tmp_path / "broken", random.Random(SEED + count)
    assert statuses(start(unbroken, count, slurm=True)) == [0] * count, logs(unbroken)
    assert logs(unbroken).count("step 2/") == 1

    # A signal to one process stops all, with the last logged step saved.
    job, number = start(folder, count), signal.SIGTERM if count == 2 else signal.SIGINT
    wait_for_step(1, job, folder)
    os.kill(job[-1].pid, number)
    assert statuses(job) == [128 + number] * count and "Traceback" not in logs(folder), logs(folder)
    assert newest(folder) == len((folder / "metrics.jsonl").read_text().splitlines()) > 0

    if count == 2:  # One process can take over from two.
        alone = shutil.copytree(folder, tmp_path / "alone")
        assert statuses(start(alone, 1)) == [0], logs(alone)
        for found, expected in zip(outcome(alone)[0], outcome(unbroken)[0], strict=True):
            for name in ("loss", "grad_norm", "step_consumed_tokens"):
                assert found[name] == pytest.approx(expected[name], rel=1e-4)

    # A write that fails on one process stops all, with the reason.
    before, job = newest(folder), start(folder, count)
    wait_for(lambda: "resuming after" in logs(folder), job, folder)
    resource.prlimit(job[-1].pid, resource.RLIMIT_FSIZE, (12_000, 12_000))
    assert statuses(job) == [2] * count and "Traceback" not in logs(folder), logs(folder)
    assert logs(folder).count(f"File too large; the same command resumes after step {before}") == count

    moments, hit = ["save", "step", "save", "start", "step"], collections.Counter()
    for kill in range(KILLS):
        before, moment = newest(folder), moments[kill % len(moments)]
        Path(f"{folder}-0.log").unlink(missing_ok=True)
        job = start(folder, count)
        if moment == "start":
            time.sleep(rng.uniform(0, 3))
        elif kill == 0:
            wait_for_step(before + 1, job, folder)
            pause_in_a_save(job, folder)
        elif kill == KILLS - 1 > 1:
            wait_for(lambda: any((folder / "model").glob(".partial-*")), job, folder)
        else:
            wait_for_step(before + rng.randint(1, 4), job, folder)
            if moment == "save":
                wait_for(lambda: saving(folder), job, folder)
            time.sleep(rng.uniform(0, 0.03 if moment == "save" else 0.3))
        hit["a save" if saving(folder) else "the export" if (folder / "model").exists() else "elsewhere"] += 1
        if kill == 0:  # The first time, the other must notice by itself.
            job[-1].kill()
            send(job[:-1], signal.SIGCONT)
        else:
            rng.choice(job).kill()
            time.sleep(rng.uniform(0, 0.2))
            for child in job:
                child.kill()
        assert not {0, None} & set(statuses(job)), logs(folder)
        assert newest(folder) >= before
        Checkpoint.find(folder).verify(Group((0,), 0))
    print(f"kills: {dict(hit)}")

    assert statuses(start(folder, count)) == [0] * count and "resuming after" in logs(folder), logs(folder)
    assert outcome(folder) == outcome(unbroken)
    assert hit["a save"]


@pytest.mark.parametrize(("log", "number"), [("pipe", signal.SIGINT), ("/dev/full", signal.SIGTERM)])
def test_a_signal_saves_the_step_though_the_log_cannot_be_written(settings, tmp_path, log, number):
    given = settings | {"output_dir": tmp_path, "train.steps": 10**6, "checkpoint.every": 10**6}
    # The fork server's standard output was a file, and Python remembers that it could seek.
    (script := tmp_path / "command.py").write_text("import sys\nsys.stdout = open(1, 'w')\nimport jengine.__main__")
    words = [script, "train", *(f"{key}={value}" for key, value in given.items())]
    os.mkfifo(tmp_path / "pipe")
    job = [children.start(words, tmp_path / log, {"XDG_CACHE_HOME": str(settings["model.name"] / "cache")})]
    metrics = tmp_path / "metrics.jsonl"
    try:
        if log == "pipe":  # Its reader goes first, as `tee` does on Ctrl-C.
            with (tmp_path / log).open() as pipe:
                before = "".join(itertools.takewhile(lambda line: not line.startswith("step 1/"), pipe))
            assert "error" not in before.lower(), before
        wait_for(lambda: metrics.exists() and metrics.stat().st_size, job, tmp_path)
        send(job, number)
        assert statuses(job) == [128 + number]
    finally:
        job[0].kill()
    assert newest(tmp_path) == len(metrics.read_text().splitlines())


def test_an_error_on_one_process_alone_is_saved_by_both(settings, tmp_path):
    given = settings | {"output_dir": tmp_path / "run", "data.eval": settings["data.train"], "checkpoint.every": None}
    given |= {"train.steps": 5, "train.eval_every": 3}
    words = [Path(__file__).with_name("failing_worker.py"), json.dumps(given, default=str)]
    words.append(f"127.0.0.1:{children.free_port()}")
    job = [children.start([*words, own], tmp_path / f"run-{own}.log", {}) for own in range(2)]
    try:
        assert statuses(job) == [0, 0], logs(tmp_path / "run")
    finally:
        for child in job:
            child.kill()
    failures = [["ValueError: in a hook", 1], ["MemoryError: in an evaluation", 3]]
    first, second = (json.loads((tmp_path / f"{own}.json").read_text()) for own in range(2))
    assert second == failures
    assert [[text.partition("process 1 failed with ")[2], step] for text, step in first] == failures
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], "eval_loss" in line) for line in lines] == [(n, n in (3, 5)) for n in range(1, 6)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.train": "absent.jsonl"}, "process 1: absent.jsonl: no such file"),
        ({"train.seed": 1}, "process 1 was given another run"),
        ({"output_dir": "elsewhere"}, "process 1: elsewhere must be on a file system that every process shares"),
    ],
)
def test_a_run_that_is_wrong_on_one_process_exits_with_status_2_on_both(start, tmp_path, change, message):
    assert statuses(start(folder := tmp_path / "run", 2, last=change)) == [2, 2], logs(folder)
    assert logs(folder).count(f"jengine: error: {message}") == 2 and "Traceback" not in logs(folder)
