"""Runs on several hosts, of which one dies, loses a link or hangs, and what a step sends through the coordinator."""

import contextlib
import itertools
import json
import re
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import children
import namespaces
from children import PATIENCE, statuses
from jengine.io.manifest import saved_steps
from jengine.recipes.watchdog import Standing, Waits, blame
from resharding import write_model
from support import TINY, assert_matches, chat, write_rows, write_tokenizer

BATCH_SIZE = 12
IMPATIENT = {"train.hang_minutes": 5 / 60}  # Only for runs that hang, since a busy machine may stall any for as long.


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "hidden_size": 24}  # Two hosts and three can split it.
    folder = write_tokenizer(write_model(tmp_path_factory.mktemp("hosts"), TINY | sizes))
    rows = write_rows(folder / "rows.jsonl", [chat("n" * (1 + n % 50), "yes " * (1 + n % 7)) for n in range(1, 145)])
    settings = {"model.name": folder, "data.train": rows, "train.steps": 12, "train.batch_size": BATCH_SIZE}
    settings |= {"train.recompute": "none", "train.microbatch_tokens": 128}
    # With a constant rate, a shorter run is the start of a longer one.
    optimizer = {"learning_rate": 0.01, "eps": 0.001, "decay": "constant", "warmup_steps": 0}
    return settings | {"optimizer": optimizer, "checkpoint.every": 2, "data.max_length": 80}


@pytest.fixture
def start(settings, tmp_path):
    started = []

    def start(count, hosts=None, changes=None, **faults):
        address = f"{namespaces.address(0)}:29500" if hosts else f"127.0.0.1:{children.free_port()}"
        given = {"settings": settings | {"output_dir": tmp_path / "run"} | (changes or {}), "address": address} | faults
        variables = {"XDG_CACHE_HOME": str(tmp_path), "MPLCONFIGDIR": str(settings["model.name"] / "cache")}
        for own in range(count):
            arguments = json.dumps(given | {"count": count, "own": own, "namespace": hosts and hosts[own]}, default=str)
            words = [Path(__file__).with_name("host_worker.py"), arguments]
            started.append(children.start(words, tmp_path / f"{own}.log", variables))
        return started[-count:]

    yield start
    for child in started:
        child.kill()
        child.join()


@pytest.fixture
def hosts():
    with contextlib.ExitStack() as stack:
        try:
            names = stack.enter_context(namespaces.network(3))
        except namespaces.UnavailableError as error:
            pytest.skip(f"needs network namespaces: {error}")
        yield names


def logs(folder):
    return [path.read_text() for path in sorted(folder.glob("?.log"))]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_a_run_on_three_hosts_outlives_a_killed_host_and_a_cut_link_by_resuming_on_two(hosts, start, tmp_path):
    def interrupt(step, fault, changes=None):
        """The exit statuses of three hosts, to which `fault` happens between this step and the next."""
        job, deadline = start(3, hosts, changes, pause=step), time.monotonic() + PATIENCE
        while len(list(tmp_path.glob(f"paused-{step}-?"))) < 3:
            assert all(child.is_alive() for child in job) and time.monotonic() < deadline, logs(tmp_path)
            time.sleep(0.02)
        fault(job)
        (tmp_path / f"go-{step}").touch()
        found = statuses(job)
        assert max(saved_steps(tmp_path / "run/checkpoints")) == step - 1
        return found

    assert not {0, None} & set(interrupt(3, lambda job: job[2].kill())), logs(tmp_path)
    assert statuses(start(2, hosts, {"train.steps": 6})) == [0, 0], logs(tmp_path)

    # Both still reach the coordinator, so their heartbeats go on while all three wait in a collective.
    assert interrupt(9, lambda _: namespaces.cut(hosts, 1, 2), IMPATIENT) == [124] * 3, logs(tmp_path)
    assert all("hangs in step 10, waiting for its devices" in log for log in logs(tmp_path)), logs(tmp_path)
    assert statuses(start(2, hosts)) == [0, 0], logs(tmp_path)

    assert statuses(start(1, changes={"output_dir": tmp_path / "unbroken"})) == [0], logs(tmp_path)
    found, expected = (read_lines(tmp_path / name / "metrics.jsonl") for name in ("run", "unbroken"))
    for name in ("step", "step_consumed_tokens", "loss", "grad_norm"):
        assert [x[name] for x in found] == pytest.approx([x[name] for x in expected], rel=1e-4)
    assert_matches(*(load_file(tmp_path / name / "model/model.safetensors") for name in ("run", "unbroken")))


@pytest.mark.slow
def test_a_step_makes_one_small_exchange_and_a_stuck_hook_is_named_but_slow_work_is_not(start, tmp_path):
    """After step 6, process 0 outlasts the limit four times: in a hook, a compilation, an export and a save."""
    job = start(2, changes=IMPATIENT | {"checkpoint.every": 6, "train.hook_minutes": 5 / 60}, fault="hook", at_fault=1)
    assert statuses(job) == [124, 124], logs(tmp_path)
    for log in logs(tmp_path):
        assert "process 1 hangs in the hooks of step 7, at stuck_hook (" in log, log
    assert ["most recent call first" in log for log in logs(tmp_path)] == [False, True]

    for own in range(2):
        totals = read_lines(tmp_path / f"traffic-{own}.jsonl")
        for before, after in itertools.pairwise(totals[:6]):  # Up to the first save.
            step = {name: after[name] - before[name] for name in after}
            # The batch's token ids alone are 3 kB. This leaves room for the keys, and the notes of rows that are cut.
            assert step["writes"] == 1 and step["sent"] < 500 and step["received"] < 400, step
        # By step 7 a process has measured its half of all 12 batches, and been given its shard's rows of 8.
        # About half of those are among the rows that it measured. Reading every row would make it 12 halves and 8.
        assert totals[-1]["rows"] <= (12 + 6) * BATCH_SIZE / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "at_fault", "message"),
    [
        ("read", 1, "process 1 hangs in reading the data of step 1"),
        ("start", 1, "process 1 hangs in loading the weights"),
        ("verify", 1, "process 1 hangs in loading the weights"),
        ("compile", 1, r"process 1 hangs in reading the data of step 1, at <lambda> \(.*host_worker"),
        ("stop", 1, r"stopped sending heartbeats\):\s\S*\b1\n"),  # JAX's own words.
        ("stop", 0, "process 0, which runs the coordinator, has not answered"),
    ],
)
def test_a_process_that_hangs_is_named_and_the_other_exits(start, tmp_path, fault, at_fault, message):
    job = start(2, fault=fault, at_fault=at_fault, changes={"train.hang_minutes": 2 / 60})
    assert statuses([job[1 - at_fault]])[0] not in (0, None)
    assert re.search(message, logs(tmp_path)[1 - at_fault]), logs(tmp_path)


@pytest.mark.parametrize(
    ("others", "hung", "message"),
    [
        ({1: (Waits.PROCESSES, 5)}, [2], "process 2 hangs, and does not answer"),
        ({1: (Waits.NOTHING, 6), 2: (Waits.PROCESSES, 6)}, [1], "process 1 hangs in step 6, at f"),
        ({1: (Waits.DEVICES, 4), 2: (Waits.DEVICES, 4)}, [1, 2], "process 1, 2 hangs in step 4, waiting for its dev"),
        ({1: (Waits.PROCESSES, 4), 2: (Waits.PROCESSES, 6)}, [0], "process 0 hangs in step 5, waiting for its dev"),
    ],
)
def test_the_blame_goes_to_the_process_that_the_others_wait_for(others, hung, message):
    found = {0: (Waits.DEVICES, 5)} | others
    standings = {n: Standing(99, waits, step, f"step {step}", "f") for n, (waits, step) in found.items()}
    text, blamed = blame(range(3), standings)
    assert blamed == hung and text.startswith(message)
