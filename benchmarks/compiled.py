"""Compile workloads of `jengine bench` for a kind of GPU, and print their kernels, collectives and memory as JSON.

It needs JAX's CUDA plugin (the cuda12 extra) and no GPU. Run it on two commits to see what a change does to the step.
The memory leaves out cuDNN's workspace and NCCL's buffers, which only a real card reports.
"""

import argparse
import collections
import dataclasses
import json
import math
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import topologies

import jengine
from gpu.precompile import abstract, abstract_batch
from jengine.cards import CARDS, GIB
from jengine.cli.workloads import WORKLOADS, Workload
from jengine.parallel.mesh import AXES
from jengine.step import offload

TARGET = Path(__file__).parent / "gpu/h100.txtpb"
COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "collective-permute", "all-to-all", "ragged-all-to-all")
MOSAIC_KERNEL = r'custom_call_target="mosaic_gpu.*?op_name="[^"]*?(\w+)/\w+"'
# The results of a gather with no matrix product between its start and its end. One gather travels at a time.
EXPOSED_GATHER = (
    r"(?m)^(?:.* all-gather-start\(.*\n(?:(?!.*(?:__cublas|latency_metadata)).*\n)*?(?=.* all-gather-done\()"
    r"|(?=.* all-gather\()).*? = (.*?) all-gather(?:-done)?\("
)
# For each other card: its multiprocessors, and the KiB of shared memory and the threads of one.
_PROCESSORS = {
    "h200": (132, 228, 2048),
    "b200": (148, 228, 2048),
    "a100": (108, 164, 2048),
    "a100-40gb": (108, 164, 2048),
    "l40s": (142, 100, 1536),
    "rtx4090": (128, 100, 1536),
    "rtx5090": (170, 100, 1536),
}


def target(name: str) -> str:
    """XLA's description of a card. Another card's is the H100's, with what decides whether a program fits it."""
    text = TARGET.read_text()
    if name == "h100":
        return text
    card, (cores, shared_kib, threads) = CARDS[name], _PROCESSORS[name]
    major, minor = card.compute_capability.split(".")
    extension = "" if major == "8" else " feature_extension: ACCELERATED_FEATURES"
    fields = {
        "core_count": cores,
        "threads_per_core_limit": threads,
        "shared_memory_per_core": shared_kib * 1024,
        "shared_memory_per_block_optin": (shared_kib - 1) * 1024,
        "device_memory_size": round(card.memory_gib * GIB),
    }
    for field, value in fields.items():
        text = re.sub(rf"\b{field}: \d+", f"{field}: {value}", text)
    text = text.replace("major: 9 feature_extension: ACCELERATED_FEATURES", f"major: {major} minor: {minor}{extension}")
    return text.replace(CARDS["h100"].device_kind, card.device_kind)


def cards(count: int, card: str = "h100") -> list[Any]:
    """GPUs that can only be compiled for, in nodes of eight that a network joins."""
    topology = f"{math.ceil(count / 8)}x1x8"  # NVLink domains, hosts in each, and cards in a host.
    return topologies.get_topology_desc(card, "cuda", target_config=target(card), topology=topology).devices[:count]


def abstract_state(engine: jengine.Engine) -> jengine.TrainState:
    state = engine._programs.abstract_state
    if not engine._programs.offload:
        return state

    def on_host(x: Any) -> Any:
        # A card that is not there has no host memory, so JAX keeps the kind only in a sharding without devices.
        sharding = jax.NamedSharding(engine.mesh.abstract_mesh, x.sharding.spec, memory_kind=offload.HOST)
        return abstract(x, sharding) if offload.worth_moving(x) else x

    params, opt_state = jax.tree.map(on_host, (state.params, state.opt_state))
    return dataclasses.replace(state, params=params, opt_state=opt_state)


def lower(
    engine: jengine.Engine, datums: Sequence[jengine.Datum], verb: str, *, outputs: bool = False
) -> jax.stages.Lowered:
    """A verb's program, with the whole state among its arguments. Compile it with `engine.compiler_options`."""
    step = {
        "forward": lambda state, batch: (state, engine.forward(state, batch)),
        "forward_backward": lambda state, batch: engine.forward_backward(state, batch, outputs=outputs),
        "optim_step": lambda state, _: engine.optim_step(state),
    }[verb]
    jitted = jax.jit(step, donate_argnums=0, keep_unused=True)
    return jitted.lower(abstract_state(engine), abstract_batch(engine, datums))


def text_of(compiled: jax.stages.Compiled) -> str:
    """Without the code that each call of a Mosaic kernel holds, which would make it slow to search."""
    return re.sub(r"backend_config=\{kernel_hash .*", "", compiled.as_text())


def gib_of(compiled: jax.stages.Compiled) -> float:
    """The memory that each device needs."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return (held + memory.temp_size_in_bytes) / 2**30


def results_pattern(collective: str) -> str:
    """Finds the types of a collective's results, whether or not it overlaps other work."""
    return rf"= (.*?) {collective}(?:-done)?\("


def elements(results: Iterable[str]) -> collections.Counter[str]:
    """The number of elements of each dtype, in types such as `(f32[8,4], bf16[2])`."""
    total: collections.Counter[str] = collections.Counter()
    for dtype, shape in re.findall(r"(\w+)\[([\d,]+)\]", " ".join(results)):
        total[dtype] += math.prod(map(int, shape.split(",")))
    return total


def describe(compiled: jax.stages.Compiled) -> dict[str, Any]:
    text = text_of(compiled)
    collectives = {}
    for name in COLLECTIVES:
        if results := re.findall(results_pattern(name), text):
            overlapped = text.count(f" {name}-done(")
            collectives[name] = {"calls": len(results), "overlapped": overlapped, "elements": elements(results)}
    if "all-gather" in collectives:
        collectives["all-gather"]["beside_no_product"] = len(re.findall(EXPOSED_GATHER, text))
    return {
        "custom_calls": collections.Counter(re.findall(r'custom_call_target="([^"]+)"', text)),
        "mosaic_kernels": collections.Counter(re.findall(MOSAIC_KERNEL, text)),
        "fusions": collections.Counter(re.findall(r" fusion\(.*?kind=k(\w+)", text)),
        "collectives": collectives,
        "gib": round(gib_of(compiled), 3),
    }


def describe_workload(workload: Workload, mesh: jax.sharding.Mesh, layers: int | None) -> dict[str, Any]:
    config = workload.config if layers is None else workload.config | {"num_hidden_layers": layers}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        model = jengine.load_model(folder, **workload.settings)
    engine = jengine.Engine(
        model, optax.adamw(1e-5), mesh=mesh, microbatch_tokens=workload.microbatch_tokens, recompute=workload.recompute
    )
    rng = np.random.default_rng(0)
    datums = workload.datums(np.tile(workload.lengths(rng), mesh.size), model, rng)
    return {
        verb: describe(lower(engine, datums, verb).compile(engine.compiler_options))
        for verb in ("forward_backward", "optim_step")
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["dense", "moe"])
    parser.add_argument("--layers", type=int, help="in place of a text model's own depth")
    parser.add_argument("--gpu", choices=CARDS, default="h100")
    for axis in AXES:
        parser.add_argument(f"--{axis}", type=int, default=1, metavar="CARDS", help="the size of this axis of the mesh")
    args = parser.parse_args(argv)
    jax.config.update("jax_platforms", "cpu")  # The plugin would otherwise look for a card.
    sizes = {axis: getattr(args, axis) for axis in AXES}
    mesh = jengine.make_mesh(**sizes, devices=cards(math.prod(sizes.values()), args.gpu))
    workloads = {name: describe_workload(WORKLOADS[name], mesh, args.layers) for name in args.workloads}
    report = {"jax": jax.__version__, "gpu": args.gpu, "mesh": sizes, "layers": args.layers, "workloads": workloads}
    print(json.dumps(report, indent=1, sort_keys=True))


if __name__ == "__main__":
    main()
