"""What a stage does in a tick, and what it sends, inside the step's shard_map."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jengine.batching.statistics import Tree
from jengine.parallel.schedule import IDLE, Schedule


class Pass(NamedTuple):
    """One entry of a schedule. With one stage all but the micro-batch are Python values, and compile to nothing."""

    microbatch: jax.Array
    virtual_stage: Any = 0
    chunk: Any = 0
    ring_index: jax.Array | None = None
    active: jax.Array | None = None

    def run_if(self, runs_on: Sequence[bool], function: Callable[[Tree], Tree], operand: Tree) -> Tree:
        """`function(operand)` if this pass is on one of the marked virtual stages, and otherwise `operand`.

        Stages take different branches, so `function` may talk over any axis but the pipeline, and may not `ppermute`.
        """
        if self.active is None:
            return function(operand)
        return lax.cond(self.is_on(runs_on), function, lambda x: x, operand)

    def is_on(self, runs_on: Sequence[bool]) -> jax.Array | bool:
        return self.active is None or self.active & jnp.asarray(np.array(runs_on))[self.virtual_stage]


def count_ticks(schedule: Schedule, microbatches: jax.Array) -> jax.Array:
    return microbatches if schedule.forward.shape[1] == 1 else jnp.asarray(schedule.lengths)[microbatches]


def own_pass(table: np.ndarray, tick: jax.Array, microbatches: jax.Array) -> Pass:
    stages = table.shape[1]
    if stages == 1:
        return Pass(tick)
    microbatch, virtual_stage, ring_index = jnp.asarray(table)[tick, lax.axis_index("pipeline")]
    active = (microbatch != IDLE) & (microbatch < microbatches)
    return Pass(jnp.maximum(microbatch, 0), virtual_stage, virtual_stage // stages, ring_index, active)


def send(tree: Tree, step: int) -> Tree:
    """To the stage `step` further on. The stages form a ring, which a micro-batch circles once a chunk."""
    stages = lax.axis_size("pipeline")
    return lax.ppermute(tree, "pipeline", [(stage, (stage + step) % stages) for stage in range(stages)])


def send_as_one(tree: Tree, step: int) -> Tree:
    """As `send`, in one message, which waits until every array is ready."""
    leaves, structure = jax.tree.flatten(tree)
    if len(leaves) == 1:
        return send(tree, step)
    as_bytes = [x.ravel().view(jnp.uint8) for x in leaves]
    ends = list(itertools.accumulate(map(len, as_bytes)))
    parts = jnp.split(send(jnp.concatenate(as_bytes), step), ends[:-1])
    received = [part.view(x.dtype).reshape(x.shape) for part, x in zip(parts, leaves, strict=True)]
    return jax.tree.unflatten(structure, received)


def from_stage(x: jax.Array, stage: int) -> jax.Array:
    """On every stage, what `x` is on one of them. -1 is the last."""
    if (stages := lax.axis_size("pipeline")) == 1:
        return x
    own = jnp.where(lax.axis_index("pipeline") == stage % stages, x, jnp.zeros_like(x))
    return lax.psum(own, "pipeline").astype(x.dtype)
