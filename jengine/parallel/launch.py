"""Join the other processes of a job, as arguments, the environment, SLURM or Open MPI describe it.

JAX's own cluster detection stays off. It gives each process a single GPU, takes `gpu[07-08]-ib` to start with the host
`gpu07`, needs mpi4py for Open MPI 5, and may query a cloud's metadata server or Kubernetes.
"""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from jengine.errors import ConfigError

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})")
# The ports above Linux's ephemeral range. A job's id picks one, so that jobs which share a node do not collide.
_FIRST_PORT, _PORTS = 61440, 4096
# JAX ends the other processes once one has been silent for this long. Its default is 100.
HEARTBEAT_SECONDS = 30
Environment = Mapping[str, str]


class Launch(NamedTuple):
    """The arguments of `jax.distributed.initialize`. None means unknown, or for the devices, all visible ones."""

    coordinator_address: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    local_device_ids: Sequence[int] | None = None

    def completed_by(self, other: "Launch") -> "Launch":
        return other._replace(**{name: value for name, value in self._asdict().items() if value is not None})


def initialize_distributed(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    local_device_ids: Sequence[int] | None = None,
) -> None:
    """Connect a job's processes. Call it before any other use of JAX.

    It does nothing in a single process, or when called again. An argument that is left out comes from the environment
    (`JAX_NUM_PROCESSES` and so on), and then from Open MPI or SLURM. Afterwards only the first process logs.

    Args:
        coordinator_address: `HOST:PORT` on the machine of process 0.
        num_processes: The number of processes in the job.
        process_id: This process's rank, from 0.
        local_device_ids: The GPUs that this process uses. By default, its share of its node's GPUs.
    """
    if not jax.distributed.is_initialized():
        launch = resolve(Launch(coordinator_address, num_processes, process_id, local_device_ids), os.environ)
        if launch is None:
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
    launch = given.completed_by(_from_variables(environment))
    if launch.num_processes != 1 and None in launch:
        # Open MPI first: under SLURM, its processes inherit the variables of the one daemon on their node.
        launch = launch.completed_by(_from_open_mpi(environment) or _from_slurm(environment) or Launch())
    if launch[:3] == (None, None, None) or (launch.num_processes == 1 and not launch.process_id):
        return None
    _check(launch)
    return launch


def _check(launch: Launch) -> None:
    for field in ("coordinator_address", "num_processes", "process_id"):
        if getattr(launch, field) is None:
            flag = "--" + field.replace("_", "-")
            raise ConfigError(f"a job of several processes needs {field}: pass {flag}, or set JAX_{field.upper()}")
    address, count, rank, devices = launch
    if not isinstance(address, str) or not (match := _ADDRESS.fullmatch(address)) or not 0 < int(match[2]) < 65536:
        raise ConfigError(f"coordinator_address: expected HOST:PORT, such as node1:29500, got {address!r}")
    if type(count) is not int or count < 1:
        raise ConfigError(f"num_processes: expected a positive integer, got {count!r}")
    if type(rank) is not int or not 0 <= rank < count:
        raise ConfigError(f"process_id: expected an integer from 0 to {count - 1}, got {rank!r}")
    if devices is not None and not (isinstance(devices, Sequence) and all(type(x) is int and x >= 0 for x in devices)):
        raise ConfigError(f"local_device_ids: expected a list of GPU numbers, got {devices!r}")


def _from_variables(environment: Environment) -> Launch:
    ids = environment.get("JAX_LOCAL_DEVICE_IDS")
    return Launch(
        environment.get("JAX_COORDINATOR_ADDRESS"),
        _number(environment, "JAX_NUM_PROCESSES") if "JAX_NUM_PROCESSES" in environment else None,
        _number(environment, "JAX_PROCESS_ID") if "JAX_PROCESS_ID" in environment else None,
        [_parse_number("JAX_LOCAL_DEVICE_IDS", text) for text in ids.split(",")] if ids else None,
    )


def _from_open_mpi(environment: Environment) -> Launch | None:
    if (count := _number(environment, "OMPI_COMM_WORLD_SIZE", 1)) == 1:
        return None
    address = None
    # Open MPI 4 gives mpirun's own address, as in 1531576320.0;tcp://10.0.0.1,10.1.0.1:34911. Version 5 gives none.
    uri = environment.get("OMPI_MCA_orte_hnp_uri", "")
    if match := re.match(r"(?P<job>\d+)\.\d+;tcp(?:://(?P<ipv4>[\d.]+)|6://\[(?P<ipv6>[\da-f:]+))", uri):
        host = match["ipv4"] or f"[{match['ipv6']}]"
        address = f"{host}:{_port(environment, int(match['job']) >> 16)}"  # A job id's low 16 bits are always 0.
    local_rank = _number(environment, "OMPI_COMM_WORLD_LOCAL_RANK")
    devices = _own_devices(environment, local_rank, _number(environment, "OMPI_COMM_WORLD_LOCAL_SIZE"))
    return Launch(address, count, _number(environment, "OMPI_COMM_WORLD_RANK"), devices)


def _from_slurm(environment: Environment) -> Launch | None:
    # The step's variables exist only under srun. A batch script's own shell has the job's, and is one process.
    if (count := _number(environment, "SLURM_STEP_NUM_TASKS", 1)) == 1:
        return None
    # The first host of a list such as gpu[07-09,12]-ib,login1.
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environment.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
    address = f"{host}:{_port(environment, _number(environment, 'SLURM_JOB_ID'))}" if host else None
    # The tasks on each node, as in 8(x2),4.
    listed = environment.get("SLURM_STEP_TASKS_PER_NODE", "")
    tasks = [int(n) for n, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed) for _ in range(int(repeats or 1))]
    if (node := _number(environment, "SLURM_NODEID")) >= len(tasks):
        raise ConfigError(f"SLURM_STEP_TASKS_PER_NODE: expected a count for node {node}, got {listed!r}")
    devices = _own_devices(environment, _number(environment, "SLURM_LOCALID"), tasks[node])
    return Launch(address, count, _number(environment, "SLURM_PROCID"), devices)


def _own_devices(environment: Environment, local_rank: int, local_size: int) -> list[int] | None:
    """Divide a node's GPUs among its `local_size` processes."""
    if local_size == 1 or "SLURM_GPUS_PER_TASK" in environment:
        return None
    each = (_count_gpus(environment) or local_size) // local_size
    # With fewer GPUs than processes, the launcher shows each process only its own.
    return list(range(local_rank * each, (local_rank + 1) * each)) or None


def _count_gpus(environment: Environment) -> int:
    """Those that this process may use, or 0 if unknown. JAX cannot be asked before the processes have joined."""
    if visible := environment.get("CUDA_VISIBLE_DEVICES"):
        return len(visible.split(","))
    if "SLURM_GPUS_ON_NODE" in environment:
        return _number(environment, "SLURM_GPUS_ON_NODE")
    if (tool := shutil.which("nvidia-smi", path=environment.get("PATH", ""))) is None:
        return 0
    try:
        listed = subprocess.run([tool, "--list-gpus"], capture_output=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    return sum(line.startswith(b"GPU ") for line in listed.splitlines())


def _port(environment: Environment, job: int) -> int:
    return _number(environment, "JAX_COORDINATOR_PORT", _FIRST_PORT + job % _PORTS)


def _number(environment: Environment, name: str, default: int | None = None) -> int:
    if name not in environment and default is not None:
        return default
    return _parse_number(name, environment.get(name, ""))


def _parse_number(name: str, text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,18}\s*", text):
        raise ConfigError(f"{name}: expected a whole number, got {repr(text) if text else 'nothing'}")
    return int(text)
