"""Save on one mesh, and go on elsewhere."""

from typing import Any, NamedTuple

import chex
import jax
import numpy as np
import optax
from safetensors.numpy import save_file

import jengine
from jengine.model.checkpoint_map import oriented
from support import assert_matches, make_engine, random_datums, write_config

A, B = random_datums(0, [5, 30]), random_datums(1, [12, 3, 8])
OPTIMIZER = optax.adamw(optax.linear_schedule(1e-3, 1e-2, 10), eps=1e-3)
ELSEWHERE = [{}, {"tensor": 2, "data": 2}]


class Saved(NamedTuple):
    folder: Any
    engine: Any
    kept: Any  # The weights and the optimizer's state, as saved.
    expected: Any  # The state after the step that was open.


def write_model(folder, config, spelling=0):
    """With weights, because random ones compile a program for each shape and mesh."""
    rng, architecture = (
        np.random.default_rng(0),
        jengine.load_model(write_config(folder, config), pretrained=False).architecture,
    )
    tensors = {}
    for name, spec in architecture.tensors.items():
        value = np.float32(rng.normal(spec.mean, spec.std, spec.shape))
        spellings = architecture.spellings(name, spec.shape)
        tensors |= {
            x: oriented(value[*at, ...], at).copy() for x, at in spellings[min(spelling, len(spellings) - 1)].items()
        }
    save_file(tensors, folder / "model.safetensors")
    return folder


def finish(engine, state):
    return engine.optim_step(engine.forward_backward(state, B)[0])[0]


def save_in_a_window(model, folder, mesh=None):
    """In the middle of a planned second step, which goes on, and donates the state, while the files are written."""
    engine = make_engine(model, OPTIMIZER, mesh or {"pipeline": 2, "data": 2})
    state = engine.begin_accumulation(finish(engine, engine.init()), [A, B])
    state, _ = engine.forward_backward(state, A)
    kept = jax.tree.map(np.array, (state.params, state.opt_state))
    saving = jengine.save_checkpoint(folder, engine, state, wait=False)
    expected = finish(engine, state)
    saving.result()
    return Saved(folder, engine, kept, expected)


def assert_continues(saved, mesh, tolerance=1e-5):
    engine = make_engine(saved.engine.model, OPTIMIZER, mesh)
    state = jengine.load_checkpoint(saved.folder, engine)
    chex.assert_trees_all_equal(jax.tree.map(np.array, (state.params, state.opt_state)), saved.kept)
    state = finish(engine, state)
    assert state.step == 2
    assert_matches(engine.weights(state), saved.engine.weights(saved.expected), tolerance)
    return state
