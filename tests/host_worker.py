"""One process of a run, to which a fault happens. Run by test_hosts.py."""

import collections
import gc
import json
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import jax

import jengine
import namespaces
from jengine.cli import verify
from jengine.data import preflight
from jengine.data.dataset import Dataset
from jengine.io import export
from jengine.io.manifest import saved_steps
from jengine.parallel.group import Group
from jengine.recipes import train as recipe
from jengine.recipes import watchdog
from jengine.recipes.batches import Batches
from jengine.recipes.config.load import load_config
from jengine.recipes.loader import DataLoader
from jengine.recipes.output.checkpoints import RunCheckpoints

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from traffic import Traffic

SLOW_STEP, HANGING_STEP = 6, 7


def before(owner, name, act):
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: (act(), real(*arguments, **keywords))[1])


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def untimed():
    """For the tests' own waits, which on a busy machine would be hangs."""
    [watching] = (x for x in gc.get_objects() if type(x) is watchdog.Watchdog)
    return watching.untimed()


def hang_at_the_start(at_fault):
    watchdog.LONGEST_WORK_SECONDS = 1
    if at_fault:
        threading.Event().wait()
    Group.of(jengine.make_mesh()).gather(lambda: None)


def hang_in_a_read():
    before(Dataset, "without_pixels", threading.Event().wait)


def hang_in_a_compilation():
    watchdog.LONGEST_WORK_SECONDS = 1
    jax.jit(lambda: threading.Event().wait()).trace()


HANGS = {
    "read": hang_in_a_read,
    "compile": hang_in_a_compilation,
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


def main(settings, address, count, own, fault=None, at_fault=None, namespace=None, pause=None):
    if namespace:
        namespaces.enter(namespace, own)
    logging.basicConfig()
    jengine.initialize_distributed(address, count, own)
    preflight.RENDER_ALL = 0, 0  # Rows are rendered as they are used.
    folder, hooks = Path(settings["output_dir"]), []

    def dawdle():
        if own == 0:
            time.sleep(1.25 * 60 * settings["train.hang_minutes"])

    def slow_but_healthy(info, engine, state):
        if info.step == SLOW_STEP:
            dawdle()
            before(export, "check_export_folder", dawdle)
            before(RunCheckpoints, "save", dawdle)
            jax.jit(dawdle).trace()
            jengine.export_model(folder.parent / "exported", engine, state)

    def count_traffic(info):
        with (folder.parent / f"traffic-{own}.jsonl").open("a") as file:
            print(json.dumps(traffic.counts | rendered), file=file)

    def stuck_hook(info, engine, state):
        if info.step == HANGING_STEP:
            if own == at_fault:
                threading.Event().wait()
            engine.weights(state)  # A collective.

    def wait_for_the_fault(info):
        if info.step == pause:
            with untimed():
                wait_until(lambda: pause - 1 in saved_steps(folder / "checkpoints"))
                (folder.parent / f"paused-{pause}-{own}").touch()
                wait_until((folder.parent / f"go-{pause}").exists)

    def hang_once_the_other_waits():
        if own != at_fault:
            return before(Group, "_all_reduce", (folder.parent / "waiting").touch)
        with untimed():
            wait_until((folder.parent / "waiting").exists)
        return HANGS[fault]()

    def start_untimed(*arguments, start=recipe._states, **keywords):
        with untimed():
            return start(*arguments, **keywords)

    recipe._states = start_untimed
    if fault in ("start", "verify"):
        before(recipe if fault == "start" else verify, "build_engine", lambda: hang_at_the_start(own == at_fault))
    if fault == "verify":
        verify.verify(load_config(settings))
    if fault in HANGS:
        before(Batches, "advance", hang_once_the_other_waits)
    if fault == "hook":
        traffic, rendered = Traffic(), collections.Counter()
        before(DataLoader, "batches", lambda: before(Dataset, "without_pixels", lambda: rendered.update(rows=1)))
        hooks = [count_traffic, slow_but_healthy, stuck_hook]
    jengine.train(settings, [*hooks, wait_for_the_fault])


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
