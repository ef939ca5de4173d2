"""The scripts in examples/, on a tiny model and one device."""

import functools
import runpy
from pathlib import Path

import numpy as np
import optax
import pytest

import jengine
from support import make_mesh


@pytest.fixture
def run(engine, state, tmp_path, monkeypatch):
    jengine.export_model(tmp_path, engine, state)
    monkeypatch.setattr(jengine, "Engine", functools.partial(jengine.Engine, mesh=make_mesh()))

    def run(name, *arguments):
        return runpy.run_path(Path(__file__).parent.parent / f"examples/{name}.py")["main"](tmp_path, *arguments)

    return run


@pytest.mark.parametrize("name", ["jitted_training", "custom_loss", "dpo"])
def test_the_loss_falls(run, name):
    losses = run(name, "8")
    assert losses[-1] < losses[0] - 0.05
    assert name != "dpo" or losses[0] == pytest.approx(0.693147, abs=1e-6)


def test_grpo_raises_a_reward_that_a_random_model_can_reach(run, monkeypatch):
    monkeypatch.setattr(optax, "adamw", lambda rate, adamw=optax.adamw: adamw(10 * rate))  # In fewer steps.
    rewards = run("grpo", "15", lambda text, _: np.mean([letter.isascii() for letter in text] or 0))
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.05
