"""Join the other processes of a job, as arguments, the environment, SLURM or Open MPI describe it."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jengine.errors import ConfigError

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})")
# The ports above Linux's ephemeral range. A job's id picks one, so that jobs which share a node do not collide.
_FIRST_PORT, _PORTS = 61440, 4096
# How long a dead process goes unnoticed, after which JAX ends the others. Its default is 100.
HEARTBEAT_SECONDS = 30
Environment = Mapping[str, str]


class Launch(NamedTuple):
    """The arguments of `jax.distributed.initialize`. None is not known, or for the devices, all that are visible."""

    coordinator_address: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    local_device_ids: list[int] | None = None


_VARIABLES = {field: f"JAX_{field.upper()}" for field in Launch._fields}


def initialize_distributed(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    local_device_ids: Sequence[int] | None = None,
) -> None:
    """Connect a job's processes, before any other use of JAX. A single process does nothing, as does a second call.

    An argument that is left out comes from `JAX_` and its name in capitals, and then from Open MPI or SLURM.
    Only the first process logs.
    """
    if not jax.distributed.is_initialized():
        given: Any = coordinator_address, num_processes, process_id, local_device_ids
        if (launch := resolve(Launch(*given), os.environ)) is None:
            return
        address = str(launch.coordinator_address)
        # JAX listens on every interface unless told otherwise.
        bind = address if address.startswith(("127.", "localhost:", "[::1]")) else None
        if "JAX_ENABLE_PREEMPTION_SERVICE" not in os.environ:
            jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
        try:
            jax.distributed.initialize(
                **launch._asdict(),
                coordinator_bind_address=bind,
                cluster_detection_method="deactivate",
                heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            )
        except RuntimeError as error:
            raise ConfigError(f"cannot join the processes at {address}: {error}") from None
    if jax.distributed.is_initialized() and jax.process_index() > 0:
        logging.getLogger("jengine").setLevel(logging.ERROR)


def resolve(given: Launch, environment: Environment) -> Launch | None:
    """What to connect with, or None for a single process. It opens no connection."""
    environment = {name: value.strip() for name, value in environment.items() if value.strip()}
    launch = _first_known(given, _from_variables(environment))
    if launch.num_processes != 1 and None in launch:
        # Open MPI first: under SLURM, its processes inherit the variables of the one daemon on their node.
        cluster = _from_open_mpi(environment) or _from_slurm(environment) or Launch()
        launch = _first_known(launch, cluster)
    if launch[:3] == (None, None, None) or (launch.num_processes == 1 and not launch.process_id):
        return None
    _check(launch)
    return launch


def _first_known(*launches: Launch) -> Launch:
    known: Any = (next((x for x in values if x is not None), None) for values in zip(*launches, strict=True))
    return Launch(*known)


def _check(launch: Launch) -> None:
    for field, value in zip(Launch._fields[:3], launch, strict=False):
        if value is None:
            flag = "--" + field.replace("_", "-")
            raise ConfigError(f"a job of several processes needs {field}: pass {flag}, or set {_VARIABLES[field]}")
    address, count, own, devices = launch
    if not isinstance(address, str) or not (match := _ADDRESS.fullmatch(address)) or not 0 < int(match[2]) < 65536:
        raise ConfigError(f"coordinator_address: expected HOST:PORT, such as node1:29500, got {address!r}")
    if type(count) is not int or count < 1:
        raise ConfigError(f"num_processes: expected a positive integer, got {count!r}")
    if type(own) is not int or not 0 <= own < count:
        raise ConfigError(f"process_id: expected an integer from 0 to {count - 1}, got {own!r}")
    if devices is not None and not (isinstance(devices, Sequence) and all(type(x) is int and x >= 0 for x in devices)):
        raise ConfigError(f"local_device_ids: expected a list of GPU numbers, got {devices!r}")


def _from_variables(environment: Environment) -> Launch:
    address, count, own, devices = _VARIABLES.values()
    ids = [_whole(devices, x) for x in environment[devices].split(",")] if devices in environment else None
    numbers = (_number(environment, name) if name in environment else None for name in (count, own))
    return Launch(environment.get(address), next(numbers), next(numbers), ids)


def _from_open_mpi(environment: Environment) -> Launch | None:
    if _number(environment, "OMPI_COMM_WORLD_SIZE", 1) == 1:
        return None
    count, own, neighbours, local = (
        _number(environment, f"OMPI_COMM_WORLD_{name}") for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")
    )
    # Open MPI 4 gives mpirun's own address, as in 1531576320.0;tcp://10.0.0.1,10.1.0.1:34911. Version 5 gives none.
    match = re.match(r"(\d+)\.\d+;tcp(?:://([\d.]+)|6://\[([\da-f:]+))", environment.get("OMPI_MCA_orte_hnp_uri", ""))
    # The low 16 bits of its job ids are always 0.
    address = match and f"{match[2] or f'[{match[3]}]'}:{_port(environment, int(match[1]) >> 16)}"
    return Launch(address, count, own, _own_devices(environment, local, neighbours))


def _from_slurm(environment: Environment) -> Launch | None:
    # The step's variables exist only under srun. A batch script's own shell has the job's, and is one process.
    if _number(environment, "SLURM_STEP_NUM_TASKS", 1) == 1:
        return None
    count, own, local, node, job = (
        _number(environment, f"SLURM_{name}") for name in ("STEP_NUM_TASKS", "PROCID", "LOCALID", "NODEID", "JOB_ID")
    )
    # The first host of a list such as gpu[07-09,12]-ib,login1.
    nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environment.get("SLURM_STEP_NODELIST", ""))
    address = f"{nodes.partition(',')[0]}:{_port(environment, job)}" if nodes else None
    # Tasks on each node, as in 8(x2),4.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(each) for each, repeats in runs for _ in range(int(repeats or 1))]
    if node >= len(tasks):
        found = environment.get("SLURM_STEP_TASKS_PER_NODE")
        raise ConfigError(f"SLURM_STEP_TASKS_PER_NODE: expected a count for node {node}, got {found!r}")
    return Launch(address, count, own, _own_devices(environment, local, tasks[node]))


def _own_devices(environment: Environment, local: int, neighbours: int) -> list[int] | None:
    """The `local`-th of a node's processes takes its share of the GPUs. JAX by itself always takes just one."""
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    gpus = len(visible.split(",")) if visible else _number(environment, "SLURM_GPUS_ON_NODE", neighbours)
    if neighbours == 1 or gpus < neighbours or "SLURM_GPUS_PER_TASK" in environment:
        return None  # The launcher shows each process only its own.
    each = gpus // neighbours
    return list(range(local * each, (local + 1) * each))


def _port(environment: Environment, job: int) -> int:
    return _number(environment, "JAX_COORDINATOR_PORT", _FIRST_PORT + job % _PORTS)


def _number(environment: Environment, name: str, default: int | None = None) -> int:
    return default if name not in environment and default is not None else _whole(name, environment.get(name))


def _whole(name: str, text: str | None) -> int:
    if text is None or not re.fullmatch(r"\s*[0-9]{1,18}\s*", text):
        raise ConfigError(f"{name}: expected a whole number, got {'nothing' if text is None else repr(text)}")
    return int(text)
