"""Hosts as network namespaces, with a veth link between every two. Nothing joins them to this machine's network."""

import contextlib
import ctypes
import itertools
import os
import shutil
import socket
import subprocess
import uuid

_CLONE_NEWUTS, _CLONE_NEWNET = 0x04000000, 0x40000000


class UnavailableError(Exception):
    """This machine, or this user, cannot make them."""


def address(host):
    return f"192.0.2.{host + 1}"  # A range that is kept for examples.


def ip(*words):
    run = subprocess.run(["ip", *words], capture_output=True, text=True, timeout=60)
    if run.returncode:
        raise UnavailableError(f"ip {' '.join(words)}: {run.stderr.strip()}")


@contextlib.contextmanager
def network(count):
    """The namespaces' names. Deleting a namespace takes its links with it."""
    if not shutil.which("ip"):
        raise UnavailableError("`ip` is missing; it comes with iproute2")
    names = [f"jengine-{uuid.uuid4().hex[:8]}-{host}" for host in range(count)]
    with contextlib.ExitStack() as stack:
        for host, name in enumerate(names):
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "address", "add", f"{address(host)}/32", "dev", "lo")
            ip("-n", name, "link", "set", "lo", "up")
        for a, b in itertools.combinations(range(count), 2):
            ip("-n", names[a], "link", "add", f"to{b}", "type", "veth", "peer", "name", f"to{a}", "netns", names[b])
            for own, other in ((a, b), (b, a)):
                ip("-n", names[own], "link", "set", f"to{other}", "up")
                ip("-n", names[own], "route", "add", address(other), "dev", f"to{other}", "src", address(own))
        yield names


def cut(names, a, b):
    ip("-n", names[a], "link", "set", f"to{b}", "down")


def enter(name, host):
    """Move this process there, before it starts a thread. Gloo listens on the address of the host's name."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/run/netns/{name}") as file:
        if libc.setns(file.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWUTS):
            raise OSError(ctypes.get_errno(), f"cannot enter {name}")
    socket.sethostname(address(host))  # Only in the namespace of names that was just made.
    for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[variable]
