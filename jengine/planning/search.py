"""Meshes and micro-batch sizes with which a run fits."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jengine.model import Architecture, Model
from jengine.parallel.exchange import NODE_CARDS
from jengine.parallel.expert import expert_sizes
from jengine.parallel.mesh import batch_shards, divisors
from jengine.parallel.tensor import tensor_sizes
from jengine.planning.memory import memory
from jengine.planning.run import Run
from jengine.planning.traffic import traffic

# The share of a device's memory that a chosen size leaves free, for the estimate's error and for fragments.
_MARGIN = 0.1


def with_fitting_tokens(run: Run, limit: float, *, moments: float = 2) -> Run:
    """Where `microbatch_tokens` is unset, halve the default until it fits `limit` bytes, down to an eighth.

    Experts start from twice the default: each micro-batch pads their rows and adds to all of their gradients.
    """

    def fits(own_tokens: int) -> bool:
        tokens, samples = own_tokens * run.split.shards, 16 * batch_shards(run.layout.mesh)
        full = dataclasses.replace(run, samples=samples, length=tokens, microbatch_tokens=tokens)
        return sum(memory(full, moments=moments).values()) <= (1 - _MARGIN) * limit

    if run.microbatch_tokens is not None:
        return run
    tokens = run.default_tokens * (2 if run.model.architecture.expert_counts else 1)
    while tokens > run.default_tokens // 8 and not fits(tokens):
        tokens //= 2
    return dataclasses.replace(run, default_tokens=tokens)


def alternatives(run: Run, devices: int, limit: float, *, moments: float = 2) -> list[Run]:
    """For each number of stages, the best mesh on which the run needs at most `limit` bytes, and the best first.

    The best wastes least, and then sends least. It has full recomputation only if it must.
    """
    layers, found = len(run.model.architecture.layers), []
    for sizes in _meshes(devices, run.model.architecture):
        if not dataclasses.replace(run, sizes=sizes).possible:
            continue
        chunks = min(run.pipeline_chunks, layers // sizes["pipeline"])
        for recompute in (run.recompute, "full"):
            option = dataclasses.replace(run, sizes=sizes, pipeline_chunks=chunks, recompute=recompute)
            option = with_fitting_tokens(option, limit, moments=moments)
            # Smaller micro-batches would fit on many meshes, and gather the weights more often. A tensor axis does not.
            large = option.default_tokens * option.split.tensor >= run.default_tokens
            if large and sum(memory(option, moments=moments).values()) <= limit:
                found.append(option)
                break
    best: dict[int, Run] = {}
    for option in sorted(found, key=lambda option: (round(option.waste, 2), sum(traffic(option).values()))):
        best.setdefault(option.layout.stages, option)
    return list(best.values())


def fitting_settings(run: Run, limit: float, *, moments: float = 2) -> Run | None:
    """The run on its own mesh, with the cheapest settings that fit `limit` bytes. None of them changes the gradient.

    In order of cost: a micro-batch of one sample, full recomputation, and offload.
    """
    kinds = ("optimizer",) if run.layout.stages > 1 else ("activations", "optimizer")
    offloads = [run.offload | set(chosen) for chosen in (*([kind] for kind in kinds), kinds)]
    settings = [(run.recompute, run.offload), *(("full", offload) for offload in (run.offload, *offloads))]
    one_sample = run.length + -run.length % 1024
    sizes = [run.microbatch_tokens, *([one_sample] if one_sample < run.tokens else [])]
    for (recompute, offload), tokens in itertools.product(dict.fromkeys(settings), sizes):
        option = dataclasses.replace(run, recompute=recompute, offload=offload, microbatch_tokens=tokens)
        option = with_fitting_tokens(option, limit, moments=moments)
        if sum(memory(option, moments=moments).values()) <= limit:
            return option
    return None


def plainest(
    model: Model, length: int, devices: int, limit: float, offload: frozenset[str] = frozenset()
) -> Run | None:
    """The simplest layout that runs one Datum without an optimizer: one device, FSDP, and only then other axes.

    It takes the `offload` only if no layout fits without.
    """
    for moved, sizes in itertools.product(
        dict.fromkeys([frozenset[str](), offload]), ({}, *_meshes(devices, model.architecture))
    ):
        run = Run(model, sizes, 1, length, microbatch_tokens=length, recompute="full", offload=moved)
        if run.possible and sum(memory(run, moments=0).values()) <= limit:
            return run
    return None


def _meshes(devices: int, architecture: Architecture) -> Iterator[dict[str, int]]:
    """Without `replica`, which never saves memory. A tensor axis comes last, and stays within a node."""
    for tensor in tensor_sizes(architecture, math.gcd(devices, NODE_CARDS)):
        if tensor == 1:
            yield from _without_tensor(devices, architecture)
        elif not architecture.expert_counts:  # It does not split experts, which hold most of the weights.
            yield from (sizes | {"tensor": tensor} for sizes in _without_tensor(devices // tensor, architecture))


def _without_tensor(devices: int, architecture: Architecture) -> Iterator[dict[str, int]]:
    for pipeline in divisors(devices):
        for context in divisors(devices // pipeline) if pipeline <= len(architecture.layers) else ():
            rest = devices // pipeline // context
            for expert in expert_sizes(architecture, rest):
                yield {"pipeline": pipeline, "data": rest // expert, "expert": expert, "context": context}
