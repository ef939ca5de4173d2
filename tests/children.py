"""Start the processes of a job on 127.0.0.1, by forking a server that has done the imports."""

import multiprocessing
import os
import socket
from pathlib import Path
from unittest import mock

PATIENCE = 400
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["forked"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment():
    """This process's, without any word of a cluster."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "OMPI_", "JAX_"))}


def start(words, log, variables, devices=1):
    """Run `python WORDS` with so many CPU devices."""
    child = _context.Process(target=_run, args=([*map(str, words)], environment() | variables, log, devices))
    # The server finds `forked` only through this variable.
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, environment() | {"PYTHONPATH": path}, clear=True):
        child.start()
    return child


def statuses(job):
    for child in job:
        child.join(PATIENCE)
    return [child.exitcode for child in job]


def _run(*arguments):
    import forked

    forked.run(*arguments)
