"""Compile an engine's verbs for a card that is not there. Needs JAX's CUDA plugin (the cuda12 extra).

The compiler's memory figures leave out cuDNN's workspace, which only a real card reports.
"""

import importlib.util
import inspect
import os
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from recorded import Program

import compiled
import jengine
from jengine.kernels.paged import PAGE
from jengine.recipes.open_model import open_model
from jengine.recipes.setup import build_engine
from jengine.sampling.programs import Programs
from jengine.sampling.steps import Prefill

MARKS = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX's CUDA plugin"),
]
NEEDS_JLA = pytest.mark.skipif(not importlib.util.find_spec("jla"), reason="needs the deltanet extra")
CONFIGS = Path(__file__).parents[2] / "configs"
# What JAX takes of an 80 GB card by default.
USABLE_GIB = 0.75 * 79.1


def cut(config, **fewer):
    """The config with fewer layers, as each takes seconds to compile. JENGINE_ALL_LAYERS=1 keeps them all."""
    return config if "JENGINE_ALL_LAYERS" in os.environ else config | fewer


def moved(program, collective):
    """Elements by type, in the results of a collective."""
    return compiled.elements(program.matches(compiled.results_pattern(collective)).elements())


def gathers(program):
    """How many gathers overlap other work, and how many do not."""
    return program.count(" all-gather-done("), program.count(" all-gather(")


def compile_verb(engine, datums, verb, **settings):
    card = engine.mesh.devices.flat[0].device_kind
    if engine.mesh.size > 8:  # The lowered program does not say how the cards are joined.
        card += inspect.getsource(compiled.cards)
    program = Program(lambda: compiled.lower(engine, datums, verb, **settings), engine.compiler_options, card)
    print(f"{verb}: {program.gib:.1f} GiB a device")
    return program


def compile_step(config, devices, verb="forward_backward", card="h100"):
    mesh = jengine.make_mesh(**config.mesh.model_dump(), devices=compiled.cards(devices, card))
    engine = build_engine(config, open_model(config.model, pretrained=False), mesh, optax.adamw(1e-5))
    longest = jengine.Datum.from_tokens(np.zeros(config.data.max_length, int))
    return compile_verb(engine, [longest] * config.train.batch_size, verb)


def compile_sampling(engine, step, batch_size=None, cache_tokens=None):
    """The sampler's "prefill" or "decode", as it calls them."""
    programs = engine.runtime.once(Programs)
    sizes = programs.budget(batch_size, cache_tokens).sizes(longest=1)

    def lower():
        with mock.patch.object(jax.stages.Lowered, "compile", lambda lowered: lowered):
            if step == "decode":
                return programs.compile_decode(sizes, sizes.rows)
            inputs = Prefill(programs.idle_rows(sizes.prefill_pages, PAGE, sizes.width))
            return programs.prefill.compile(*programs.abstract_arguments(sizes, inputs), top=False)

    program = Program(lower, engine.compiler_options)
    print(f"{step}: {program.gib:.2f} GiB a device")
    return program
