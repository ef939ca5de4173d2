"""Start the server, and stop it on a signal. The first process serves HTTP, and the others follow its commands."""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import re
import resource
import secrets
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn

from jengine.errors import ConfigError
from jengine.parallel.group import Group
from jengine.parallel.mesh import check_mesh, make_mesh
from jengine.recipes.compilation_cache import cached_compilation
from jengine.recipes.signals import StopSignals
from jengine.server.app import make_app
from jengine.server.config import ServerConfig
from jengine.server.device import Device
from jengine.server.records import Records, open_records
from jengine.server.service import Service
from jengine.server.worker import Worker

logger = logging.getLogger(__name__)
KEY_VARIABLE = "JENGINE_API_KEY"
_TICK_SECONDS, _SWEEP_SECONDS = 0.25, 10
_LAST_ANSWERS_SECONDS = 5
_BACKLOG = 4096
# Longer than clients keep an idle connection, so that none is closed just as a request sets out on it.
_KEEP_ALIVE_SECONDS = 120


def serve(config: ServerConfig, host: str, port: int, state_dir: Path) -> None:
    mesh = make_mesh(**config.mesh.model_dump())
    check_mesh(mesh)
    group, state_dir = Group.of(mesh), state_dir.resolve()
    with contextlib.ExitStack() as stack:

        def claim() -> tuple[str, socket.socket, Records]:
            return _key(), stack.enter_context(_bind(host, port)), stack.enter_context(open_records(state_dir))

        # Before the weights, which may be a long download.
        claimed = group.together(lambda: claim() if group.first else None)
        stack.enter_context(cached_compilation(mesh))
        worker = Worker(config, mesh)
        device = Device(worker)
        signals = stack.enter_context(StopSignals())
        served: concurrent.futures.Future[None] = concurrent.futures.Future()
        if claimed is not None:
            key, listener, records = claimed
            service = Service(worker, device, records, state_dir)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.listen(_BACKLOG)
            served.add_done_callback(lambda _: device.close())
            _in_thread(lambda: asyncio.run(_serve_http(service, key, listener)), served)
            _announce(service, key, listener, state_dir)
        device.run(lambda: bool(signals.received))
        if claimed is not None:
            served.result()


async def _serve_http(service: Service, key: str, listener: socket.socket) -> None:
    settings = uvicorn.Config(
        make_app(service, key),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_ANSWERS_SECONDS,
    )
    server = uvicorn.Server(settings)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([listener]))
        sweeping = tasks.create_task(_sweep(service))
        while not service.device.signalled:
            service.tick()
            await asyncio.sleep(_TICK_SECONDS)
        logger.info("stopping, once the running requests have ended")
        sweeping.cancel()
        await service.stop()
        server.should_exit = True


async def _sweep(service: Service) -> None:
    while True:
        try:
            await service.checkpoints.sweep()
        except Exception as error:  # As on a full disk. Training needs none.
            logger.warning("old checkpoints cannot be deleted: %s", error)
        await asyncio.sleep(_SWEEP_SECONDS)


def _in_thread(function: Callable[[], None], outcome: concurrent.futures.Future[None]) -> None:
    """A daemon, so that an error on the main thread ends the process."""

    def run() -> None:
        try:
            function()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="jengine-http", daemon=True).start()


def _key() -> str:
    key = os.environ.get(KEY_VARIABLE) or f"tml-{secrets.token_urlsafe(32)}"
    if not re.fullmatch(r"tml-[!-~]+", key):
        raise ConfigError(
            f"{KEY_VARIABLE}: Tinker's SDK takes only a key that begins with tml-, in ASCII without spaces"
        )
    return key


def _bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a client is refused at once while the model loads."""
    # Every open sampling request holds a socket.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # Or a second server could bind it meanwhile.
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host!r}, port {port}: {error}; see --host and --port") from None
    return listener


def _announce(service: Service, key: str, listener: socket.socket, state_dir: Path) -> None:
    address: Any = listener.getsockname()
    host = {"0.0.0.0": socket.gethostname(), "::": socket.gethostname()}.get(address[0], address[0])
    url = f"http://{f'[{host}]' if ':' in host else host}:{address[1]}"
    logger.info("serving %s, with its state in %s. A client needs:", service.served.names[0], state_dir)
    shown = f"${{{KEY_VARIABLE}:?}}" if os.environ.get(KEY_VARIABLE) else key
    print(f"export TINKER_BASE_URL={url}\nexport TINKER_API_KEY={shown}", flush=True)
