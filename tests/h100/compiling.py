"""Compile an engine's verbs for H100s without a GPU. Needs JAX's CUDA plugin (the cuda12 extra).

The compiler's memory figures leave out cuDNN's workspace, which only a real card reports.
"""

import collections
import importlib.util
import math
import os
import re
from pathlib import Path

import jax
import pytest
from jax.experimental import topologies

MARKS = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX's CUDA plugin"),
]
CONFIGS = Path(__file__).parents[2] / "configs"
# What JAX takes of an 80 GB card by default.
USABLE_GIB = 0.75 * 79.1


def cut(config, **fewer):
    """The config with fewer layers, as each takes seconds to compile. JENGINE_ALL_LAYERS=1 keeps them all."""
    return config if "JENGINE_ALL_LAYERS" in os.environ else config | fewer


def cards(count):
    target = Path(__file__).with_name("target.txtpb").read_text()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology=f"1x{-(-count // 8)}x8")
    return topology.devices[:count]


def moved(text, collective):
    """Elements by type, in the results of a collective."""
    total = collections.Counter()
    for result in re.findall(rf"= (.*?) {collective}(?:-done)?\(", text):
        for kind, size in re.findall(r"(\w+)\[([\d,]+)\]", result):
            total[kind] += math.prod(map(int, size.split(",")))
    return total


def abstract(tree, sharding):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def abstract_batch(engine, datums):
    on_host = engine._collator.on_host(datums)
    return jax.tree.map(lambda sharding, part: abstract(part, sharding), engine._collator.shardings, on_host)


def compile_verb(engine, datums, verb):
    """The compiled text, and the GiB that a device needs."""
    batch = abstract_batch(engine, datums)
    step = {
        "forward": lambda state, batch: (state, engine.forward(state, batch)),
        "forward_backward": lambda state, batch: engine.forward_backward(state, batch, outputs=False),
        "optim_step": lambda state, _: engine.optim_step(state),
    }[verb]
    jitted = jax.jit(step, donate_argnums=0, keep_unused=True, compiler_options=engine.compiler_options)
    compiled = jitted.lower(engine._programs.abstract_state, batch).compile()
    memory = compiled.memory_analysis()
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    gib = (total + memory.temp_size_in_bytes) / 2**30
    print(f"{verb}: {gib:.1f} GiB a device")
    # Each call of a Mosaic kernel holds its code, which would make the text slow to search.
    return re.sub(r"backend_config=\{kernel_hash .*", "", compiled.as_text()), gib
