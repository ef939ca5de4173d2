"""A process of a run on shared storage: storage_worker.py SETTINGS FAULT."""

import contextlib
import errno
import io
import json
import os
import signal
import sys
import time

import jax

import jengine
from jengine.io import arrays
from jengine.recipes.output import locks


def cache_misses(root):
    """As NFS does, for Python's calls: a name that was missing stays so until its folder is listed, and a moment more.

    A name that this process has never asked for starts as a miss too, if it is one that only another process makes.
    """
    missed, stat, listdir, mkdir, open_ = {}, os.stat, os.listdir, os.mkdir, io.open
    asked = set()

    def looking(call):
        def look(path, *arguments, **settings):
            if not isinstance(path, str | os.PathLike) or not (name := os.fspath(path)).startswith(root):
                return call(path, *arguments, **settings)
            if jax.process_index() and name not in asked and name.endswith(("config.json", "jengine.json")):
                missed[name] = time.monotonic()
            asked.add(name)
            if jax.process_index() and any(f"{name}/".startswith(f"{miss}/") for miss in list(missed)):
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", name)
            try:
                return call(path, *arguments, **settings)
            except FileNotFoundError:
                missed[name] = time.monotonic()
                raise

        return look

    def list_folder(path="."):
        for name, since in list(missed.items()):
            if os.path.dirname(name) == os.fspath(path) and time.monotonic() > since + 0.2:
                missed.pop(name, None)
        return listdir(path)

    def make(path, *arguments, **settings):
        missed.pop(os.fspath(path), None)
        return mkdir(path, *arguments, **settings)

    os.stat, os.listdir, os.mkdir, io.open = looking(stat), list_folder, make, looking(open_)
    with contextlib.suppress(FileNotFoundError):
        os.stat(root)


def die_in_a_save(step):
    """With this process's arrays written, and nothing committed."""
    wait = arrays.Writer.wait

    def wait_and_die(writer):
        wait(writer)
        if f"step-{step}/" in str(writer._folders[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    arrays.Writer.wait = wait_and_die


settings, fault = json.loads(sys.argv[1]), sys.argv[2]
folder = settings["output_dir"]
locks.RENEW_SECONDS, locks.LEASE_SECONDS = 0.5, 2
jengine.initialize_distributed()
if fault == "nfs":
    cache_misses(folder)
    jengine.parallel.group.Group((0, 1), jax.process_index()).together(lambda: None)
elif fault == "kill":
    die_in_a_save(4)
steps = []
jengine.train(settings, [lambda info: steps.append(info.step)])
jengine.load_user_state(folder)
print(f"ran {steps}, and opened {jengine.load_model(f'{folder}/model').config['model_type']}")
