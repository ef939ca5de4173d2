"""Compile the programs of a `jengine bench` or `jengine train` command into JAX's cache. It takes their arguments.

It makes no state, so several of these fit on one card.
"""

import argparse
import contextlib
import gc
import logging
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from gpu import variants
from jengine import Batch, Datum, Engine
from jengine.cli import bench
from jengine.cli.commands import parse, run_config
from jengine.cli.terminal import LogHandler
from jengine.recipes.config.parse import merge, parse_assignments
from jengine.step.loss_call import as_pytree


def for_bench(args: argparse.Namespace) -> tuple[Engine, list[list[Datum]]]:
    """Returns the engine, and the Datums of its steps."""
    workload = bench.configured(args.workload, args.microbatch_tokens, args.recompute)
    engine = bench.engine_for(workload, merge(parse_assignments(args.settings)))
    steps = list(bench.datums_of_steps(workload, engine, args.steps, args.max_length))
    compile_steps(engine, (abstract_batch(engine, datums) for datums in steps))
    return engine, steps


def abstract_batch(engine: Engine, datums: Sequence[Datum]) -> Batch:
    """The shapes alone. JAX takes its whole share of the card with the first array."""
    on_host = engine._collator.on_host(datums)
    return jax.tree.map(lambda sharding, part: abstract(part, sharding), engine._collator.shardings, on_host)


def abstract(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def for_train(args: argparse.Namespace) -> None:
    # These need pydantic, which `bench` does not.
    from jengine.recipes.objectives import Supervised, held_out_loss
    from jengine.recipes.optimizer import make_optimizer
    from jengine.recipes.setup import build_engine, join_mesh, load_inputs

    config = run_config(args)
    mesh = join_mesh(config)
    model, _, loader = load_inputs(config, mesh)
    engine = build_engine(config, model, mesh, make_optimizer(config.optimizer, config.train.steps, model.architecture))
    collate, programs = Supervised(engine).prepare, engine._programs
    with contextlib.closing(loader.batches(1, config.train.steps)) as samples:
        compile_steps(engine, map(collate, samples))
    for batch in distinct(map(collate, loader.held_out.batches(0))):
        programs.forward.compile(
            programs.abstract_state.compute, batch, as_pytree(held_out_loss), np.True_, outputs=False
        )


def compile_steps(engine: Engine, batches: Iterable[Batch]) -> None:
    programs = engine._programs
    state = programs.abstract_state
    for batch in distinct(batches):
        programs.compile_forward_backward(batch, outputs=False)
    programs.start.compile(state.params)
    programs.compile_optim_step()


def distinct(batches: Iterable[Batch]) -> list[Batch]:
    """One batch of each shape."""
    return list({str(jax.tree.map(np.shape, batch)): batch for batch in batches}.values())


def set_up() -> None:
    """As the command `jengine` does."""
    variants.apply()
    gc.set_threshold(50_000)
    logger = logging.getLogger("jengine")
    logger.addHandler(LogHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


if __name__ == "__main__":
    set_up()
    {"bench": for_bench, "train": for_train}[sys.argv[1]](parse(sys.argv[1:]))
