"""What a process would connect with, worked out from mock environments. Nothing here connects."""

import os

import jax
import numpy as np
import pytest

import jengine
from jengine.parallel import mesh
from jengine.parallel.launch import Launch, resolve

pytestmark = pytest.mark.quick
EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
EXPLICIT = {"JAX_COORDINATOR_ADDRESS": "a:1", "JAX_NUM_PROCESSES": "4", "JAX_PROCESS_ID": "0"}


def slurm(tasks, per_node, own, node, local, nodes="gpu[07-08]"):
    names = ("STEP_NUM_TASKS", "STEP_TASKS_PER_NODE", "PROCID", "NODEID", "LOCALID", "STEP_NODELIST", "JOB_ID")
    return {
        f"SLURM_{name}": str(x) for name, x in zip(names, (tasks, per_node, own, node, local, nodes, 4101), strict=True)
    }


def open_mpi(size, rank, local_size, local_rank, uri=None):
    found = zip(("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"), (size, rank, local_size, local_rank), strict=True)
    return {f"OMPI_COMM_WORLD_{name}": str(x) for name, x in found} | {"OMPI_MCA_orte_hnp_uri": uri or ""}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (slurm(2, "1(x2)", 1, 1, 0) | EIGHT, ("gpu07:61445", 2, 1, None)),
        (slurm(16, "8(x2)", 11, 1, 3) | EIGHT, ("gpu07:61445", 16, 11, [3])),
        (slurm(16, "8(x2)", 11, 1, 3), ("gpu07:61445", 16, 11, [3])),
        (slurm(16, "8(x2)", 11, 1, 3) | {"CUDA_VISIBLE_DEVICES": "3"}, ("gpu07:61445", 16, 11, None)),
        (slurm(4, "2(x2)", 3, 1, 1) | EIGHT, ("gpu07:61445", 4, 3, [4, 5, 6, 7])),
        (
            slurm(4, "2(x2)", 3, 1, 1) | {"CUDA_VISIBLE_DEVICES": "4,5", "SLURM_GPUS_PER_TASK": "2"},
            ("gpu07:61445", 4, 3, None),
        ),
        (slurm(17, "8(x2),1", 16, 2, 0, "r[2-3]n[1,4]-ib,x") | EIGHT, ("r2n1-ib:61445", 17, 16, None)),
        (slurm(2, "1(x2)", 0, 0, 0, "a,b[1-2]") | {"JAX_COORDINATOR_PORT": "99"}, ("a:99", 2, 0, None)),
        (slurm(2, "1(x2)", 1, 1, 0) | {"JAX_COORDINATOR_ADDRESS": "ib0:7"}, ("ib0:7", 2, 1, None)),
        (open_mpi(16, 9, 8, 1, "327680.0;tcp://10.0.0.1,10.1.0.1:34911"), ("10.0.0.1:61445", 16, 9, [1])),
        (open_mpi(2, 1, 1, 0, "327680.0;tcp6://[fd00::2,fd00::3]:1") | EIGHT, ("[fd00::2]:61445", 2, 1, None)),
        (open_mpi(16, 9, 8, 1) | slurm(2, "1(x2)", 1, 1, 0) | {"JAX_COORDINATOR_ADDRESS": "a:1"}, ("a:1", 16, 9, [1])),
        (EXPLICIT | {"JAX_PROCESS_ID": " 3\r", "JAX_LOCAL_DEVICE_IDS": "2, 3"}, ("a:1", 4, 3, [2, 3])),
        ({}, None),
        ({"JAX_NUM_PROCESSES": "", "JAX_LOCAL_DEVICE_IDS": "0"}, None),
        (slurm(2, "1(x2)", 1, 1, 0) | {"JAX_NUM_PROCESSES": "1"}, None),
        (slurm(1, "1", 0, 0, 0), None),
        (open_mpi(1, 0, 1, 0), None),
        ({"SLURM_JOB_ID": "5", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}, None),
    ],
)
def test_a_launcher_gives_the_address_the_rank_and_the_processs_own_gpus(environment, expected):
    assert resolve(Launch(), environment) == expected


@pytest.mark.parametrize(
    ("status", "variables", "expected"),
    [(0, {}, [4, 5, 6, 7]), (0, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3]), (9, {}, [1])],
)
def test_where_no_variable_counts_the_gpus_the_driver_does(tmp_path, status, variables, expected):
    cards = "".join(f"echo 'GPU {n}: NVIDIA H100 80GB HBM3 (UUID: GPU-{n})'\n" for n in range(8))
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{cards}exit {status}\n")
    tool.chmod(0o755)
    environment = open_mpi(2, 1, 2, 1) | {"PATH": str(tmp_path)} | variables
    assert resolve(Launch("a:1"), environment).local_device_ids == expected


def test_arguments_come_before_the_environment():
    assert resolve(Launch("b:2", None, 3), EXPLICIT) == ("b:2", 4, 3, None)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"JAX_COORDINATOR_ADDRESS": "a:1"}, "pass --num-processes, or set JAX_NUM_PROCESSES"),
        (open_mpi(2, 0, 1, 0), "set JAX_COORDINATOR_ADDRESS"),
        (EXPLICIT | {"JAX_COORDINATOR_ADDRESS": "a"}, "expected HOST:PORT"),
        (EXPLICIT | {"JAX_COORDINATOR_ADDRESS": "a:70000"}, "expected HOST:PORT"),
        (EXPLICIT | {"JAX_PROCESS_ID": "4"}, "from 0 to 3, got 4"),
        (EXPLICIT | {"JAX_NUM_PROCESSES": "0"}, "expected a positive integer"),
        (EXPLICIT | {"JAX_NUM_PROCESSES": "two"}, "JAX_NUM_PROCESSES: expected a whole number, got 'two'"),
        (slurm(2, "1", 1, 1, 0), "SLURM_STEP_TASKS_PER_NODE: expected a count for node 1"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(environment, message):
    with pytest.raises(jengine.ConfigError, match=message):
        resolve(Launch(), environment)


def test_jax_never_looks_for_a_cluster(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **arguments: calls.append(arguments))
    monkeypatch.setattr(os, "environ", {})
    jengine.initialize_distributed()
    assert calls == []
    jengine.initialize_distributed("127.0.0.1:9", 2, 0)
    (call,) = calls
    assert (call["cluster_detection_method"], call["coordinator_bind_address"]) == ("deactivate", "127.0.0.1:9")


def test_context_shards_share_a_node_when_ranks_are_dealt_round_the_nodes(monkeypatch):
    monkeypatch.setattr(mesh, "_node", lambda device: device.id % 2)
    placed = jengine.make_mesh(pipeline=2, context=4)
    assert np.vectorize(lambda device: device.id)(placed.devices).reshape(2, 4).tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert mesh.axes_across_nodes(placed) == []
    assert mesh.axes_across_nodes(jengine.make_mesh(context=8)) == ["context"]
