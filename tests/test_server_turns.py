"""The server's bookkeeping, with a stand-in for the devices: whose turn it is, and which weights stay."""

import asyncio
import contextlib
import sqlite3
import types

import jax
import numpy as np
import pytest

from jengine import ConfigError
from jengine.sampling.completion import Completion, Update
from jengine.server import trainer, turns
from jengine.server.futures import Futures
from jengine.server.kinds import ADAMW, Kind
from jengine.server.prompts import Prompt
from jengine.server.records import Run, open_records
from jengine.server.refusal import Refusal
from jengine.server.sampling import Sampling
from jengine.server.snapshots import Snapshots, Weights


class Clients:
    """Training clients whose requests take the time that they name, on a clock that only they move."""

    def __init__(self, monkeypatch, *names):
        self.now, self.order, self.turns, self.futures = 0.0, [], turns.Turns(), Futures()
        for module in (turns, trainer):
            monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        self.trainers = {x: trainer.Trainer(Run(x, "", "", Kind(1), {}, 0), self.futures) for x in names}
        self.turns.lanes += self.trainers.values()

    def submit(self, name, seq_id, seconds=1, until=None):
        async def work():
            self.order.append(f"{name}{seq_id}")
            self.now += seconds
            if until is not None:
                await until.wait()
            return {}

        self.trainers[name].submit(seq_id, work, 0, needs_disk=until is not None)

    async def settle(self):
        self.turns.advance()
        for _ in range(500):
            await asyncio.sleep(0)


def test_clients_get_equal_time_and_not_equal_turns(monkeypatch):
    async def run():
        clients = Clients(monkeypatch, "a", "b")
        for seq_id in range(12):
            clients.submit("a", seq_id, seconds=4)
            clients.submit("b", seq_id, seconds=1)
        await clients.settle()
        return "".join(x[0] for x in clients.order)

    assert asyncio.run(run()).startswith("abbbbabbbbabbbba")


def test_others_train_while_a_save_is_written_and_a_second_save_waits(monkeypatch):
    async def run():
        clients, written = Clients(monkeypatch, "a", "b", "c"), asyncio.Event()
        clients.submit("a", 0, until=written)
        clients.submit("b", 0, until=written)
        for seq_id in range(3):
            clients.submit("c", seq_id)
        await clients.settle()
        assert clients.order == ["a0", "c0", "c1", "c2"]
        written.set()
        await clients.settle()
        assert clients.order[4:] == ["b0"]

    asyncio.run(run())


def test_a_client_that_only_saves_does_not_keep_the_disk(monkeypatch):
    async def run():
        clients, written = Clients(monkeypatch, "a", "b"), asyncio.Event()
        written.set()
        for seq_id in range(20):
            clients.submit("a", seq_id, until=written)
        clients.submit("b", 0, seconds=2)
        clients.submit("b", 1, until=written)
        await clients.settle()
        return clients.order

    assert asyncio.run(run()).index("b1") <= 5


def test_the_newest_sampler_stays_while_older_ones_are_used():
    snapshots = Snapshots(2)
    for name in "abc":
        snapshots.add("model", name, 1, inflight=False)
    assert snapshots.find("model", "a") and snapshots.find("model", "b")
    assert snapshots.trim(["model"], set()) == set("abc")
    snapshots.add("model", "d", 1, inflight=False)
    assert snapshots.trim(["model"], set()) == set("bd")


def test_a_number_that_does_not_come_is_passed_over_and_then_refused(monkeypatch):
    async def run():
        clients = Clients(monkeypatch, "a")
        for seq_id in (0, 2):
            clients.submit("a", seq_id)
        await clients.settle()
        assert clients.order == ["a0"]
        clients.now += trainer.GAP_SECONDS
        await clients.settle()
        assert clients.order == ["a0", "a2"]
        with pytest.raises(Refusal, match="passed over"):
            clients.submit("a", 1)
        for seq_id in range(4, 4 + trainer.MAX_WAITING):
            clients.submit("a", seq_id)
        with pytest.raises(Refusal, match="1024 requests") as refusal:
            clients.submit("a", 9999)
        assert refusal.value.status == 429
        clients.submit("a", 3)  # The others wait for this one, so there is always room for it.
        clients.trainers["a"].abandon("stop")
        await clients.settle()

    asyncio.run(run())


def test_results_expire_sooner_once_they_are_read(monkeypatch):
    async def run():
        clients = Clients(monkeypatch, "a")
        for seq_id in range(2):
            clients.submit("a", seq_id)
        await clients.settle()
        assert (
            await clients.futures.wait("a/0", 0) == await clients.futures.wait("a/0", 0) == (b"{}", "application/json")
        )
        for seconds, held in [(100, [True, True]), (130, [False, True]), (610, [False, False])]:
            for cache in (clients.futures._read, clients.futures._unread):
                cache.expire(cache.timer() + seconds)
            assert [x in clients.futures for x in ("a/0", "a/1")] == held

    asyncio.run(run())


class Samples:
    """A sample ends in the step in which it starts, unless its prompt is "endless"."""

    def __init__(self, snapshots=None):
        self.started, self.turns = [], turns.Turns()
        self.sampling = Sampling(self, self.turns, 16, snapshots or Snapshots(None))

    async def call(self, method, added, cancelled):
        self.started += [(x["request"]["ids"], x["request"]["weights"], len(x["numbers"])) for x in added]
        done = Completion(np.zeros(1), np.zeros(1), True, {})
        ending = (x for x in added if x["request"]["ids"] != "endless")
        return [Update(x["key"], index, [0], done) for x in ending for index in range(len(x["numbers"]))], {}

    def ask(self, client, n=1, weights=None, prompt=None):
        generation = self.sampling.open(client, 0, weights)
        self.sampling.start(generation, Prompt(prompt or client, []), n)
        return generation

    async def step(self):
        await self.sampling.take_turn()


def test_sampling_takes_a_batch_from_each_client_in_turn_and_a_small_request_first():
    async def run():
        samples = Samples()
        backlog = [samples.ask("a", 40), samples.ask("b", 8), samples.ask("b", 8), samples.ask("b", 8)]
        samples.ask("c")
        while samples.sampling.wants_turn():
            await samples.step()
        assert all(x.done for x in backlog)
        return [(client, count) for client, _, count in samples.started]

    assert asyncio.run(run()) == [("c", 1), ("a", 16), ("b", 8), ("b", 8), ("a", 16), ("b", 8), ("a", 8)]


def test_a_client_with_many_weights_running_holds_up_no_other():
    async def run():
        samples = Samples()
        for number in range(12):
            samples.ask("a", weights=Weights(str(number)), prompt="endless")
        await samples.step()
        other = samples.ask("b", 4)
        await samples.step()
        assert other.done and len(samples.started) == 9

    asyncio.run(run())


def test_inflight_weights_take_no_samplers_place_and_a_request_starts_with_the_newest():
    async def run():
        snapshots = Snapshots(2)
        samples = Samples(snapshots)
        snapshots.add("model", "kept", 1, inflight=False)
        for number in range(5):
            snapshots.add("model", f"inflight {number}", 1, inflight=True)
            samples.ask("a", weights=snapshots.find("model", None), prompt="endless")
            if number == 1:
                await samples.step()
        with snapshots.making("model", "next"):
            held = snapshots.trim(["model"], samples.sampling.weights_in_use())
        assert held - {"model"} == {"kept", "inflight 1", "inflight 4", "next"}
        await samples.step()
        assert [weights[0] for _, weights, _ in samples.started] == 2 * ["inflight 1"] + 3 * ["inflight 4"]
        assert snapshots.trim([], set()) == set()

    asyncio.run(run())


RUN = "0" * 36 + ":train:0"
VERSION_1 = f"""
CREATE TABLE sessions (id, time, metadata, finished);
CREATE TABLE runs (id, session, base_model, kind, metadata, time);
CREATE TABLE samplers (id, session, base_model, path, saved);
CREATE TABLE checkpoints (path, run, time, size, expires, metadata, whole);
INSERT INTO sessions VALUES ('s', 1.0, '{{"a": "b"}}', 0);
INSERT INTO runs VALUES
    ('{RUN}', 's', 'm', '{{"rank": 8, "alpha": 32.0, "attention": true, "mlp": false, "head": true}}', '{{}}', 2.0);
INSERT INTO samplers VALUES ('s:sample:0', 's', 'm', 'tinker://{RUN}/weights/kept', 3.0);
INSERT INTO checkpoints VALUES
    ('tinker://{RUN}/weights/kept', '{RUN}', 3.0, 10, NULL, '{{}}', 1),
    ('tinker://{RUN}/weights/expired', '{RUN}', 4.0, 10, 5.0, '{{}}', 1),
    ('tinker://{RUN}/weights/unfinished', '{RUN}', 0, 0, NULL, '{{}}', 0);
PRAGMA user_version = 1;
"""


def test_a_state_folder_of_version_1_opens(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "server.sqlite")) as database:
        database.executescript(VERSION_1)
    with open_records(tmp_path) as records:
        [saved] = records.checkpoints()
        assert saved.path.folder(tmp_path) == tmp_path / "checkpoints" / RUN / "weights/kept"
        assert [path.name for path in records.checkpoints_to_remove()] == ["expired", "unfinished"]
        assert records.run(RUN).kind == Kind(8, 32, mlp=False)
        assert (records.session("s").metadata, records.sampler("s:sample:0").saved) == ({"a": "b"}, saved.time)
    file = tmp_path / "server.sqlite"
    file.write_bytes(file.read_bytes()[:4096].ljust(file.stat().st_size, b"?"))
    with pytest.raises(ConfigError, match="cannot be opened"), open_records(tmp_path):
        pass
    # Its checkpoints hold the optimizer's state under these names.
    paths = [jax.tree_util.keystr(x, simple=True, separator=".") for x, _ in jax.tree.leaves_with_path(ADAMW.init(0.0))]
    settings = [f"hyperparams.{name}" for name in ("beta1", "beta2", "eps", "learning_rate", "weight_decay")]
    assert paths == ["count", *settings, "inner_state.0.count", "inner_state.0.mu", "inner_state.0.nu"]
