"""The scripts in examples/, and their released versions, on a tiny model and one device."""

import functools
import runpy
from pathlib import Path

import numpy as np
import optax
import pytest

import jengine
from compat import RELEASED
from support import make_mesh


def versions(*names):
    """Today's scripts, and the released ones where they differ."""
    scripts = []
    for name in names:
        today = Path(__file__).parent.parent / f"examples/{name}.py"
        released = RELEASED / f"examples/{name}.py"
        scripts.append(pytest.param(today, id=name))
        if released.read_bytes() != today.read_bytes():
            scripts.append(pytest.param(released, id=f"released-{name}"))
    return scripts


@pytest.fixture
def run(engine, state, tmp_path, monkeypatch):
    jengine.export_model(tmp_path, engine, state)
    monkeypatch.setattr(jengine, "Engine", functools.partial(jengine.Engine, mesh=make_mesh()))

    def run(script, *arguments):
        return runpy.run_path(script)["main"](tmp_path, *arguments)

    return run


@pytest.mark.parametrize("script", versions("jitted_training", "custom_loss", "dpo"))
def test_the_loss_falls(run, script):
    losses = run(script, "8")
    assert losses[-1] < losses[0] - 0.05
    assert script.stem != "dpo" or losses[0] == pytest.approx(0.693147, abs=1e-6)


@pytest.mark.parametrize("script", versions("grpo"))
def test_grpo_raises_a_reward_that_a_random_model_can_reach(run, script, monkeypatch):
    monkeypatch.setattr(optax, "adamw", lambda rate, adamw=optax.adamw: adamw(10 * rate))  # In fewer steps.
    rewards = run(script, "25", lambda text, _: np.mean([letter.isascii() for letter in text] or 0))
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.05
