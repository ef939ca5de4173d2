"""Compile the programs of a `jengine bench` or `jengine train` command into JAX's cache. It takes their arguments.

It makes no state, so several of these fit on one card.
"""

import argparse
import contextlib
import logging
import sys
from collections.abc import Iterable

import jax
import numpy as np

from jengine import Batch, Engine
from jengine.cli import bench
from jengine.cli.commands import parse, run_config
from jengine.recipes.config.parse import merge, parse_assignments
from jengine.step.loss_call import as_pytree


def for_bench(args: argparse.Namespace) -> None:
    workload = bench.configured(args.workload, args.microbatch_tokens, args.recompute)
    engine = bench.engine_for(workload, merge(parse_assignments(args.settings)))
    compile_steps(engine, map(engine.collate, bench.datums_of_steps(workload, engine, args.steps, args.max_length)))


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


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("jengine").setLevel(logging.INFO)
    {"bench": for_bench, "train": for_train}[sys.argv[1]](parse(sys.argv[1:]))
