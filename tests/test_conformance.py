"""jengine.testing finds a family's faults. tests/test_documented_python.py has one that passes."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jengine
from jengine import testing
from jengine.model import Blueprint, LayerOutput, Part
from resharding import write_model
from support import TINY


class SeesLaterTokens(nnx.Module):
    def __call__(self, x, context):
        return LayerOutput(x + jnp.roll(x, -1, axis=0))


class CountsAcrossDatums(nnx.Module):
    def __call__(self, x, context):
        return LayerOutput(x + jnp.arange(len(x))[:, None] / 100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"), TINY)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(SeesLaterTokens, "no token sees a later one"), (CountsAcrossDatums, "data=1 with .*: Datum . differs")],
)
def test_a_layer_whose_tokens_meet_outside_attention_fails(folder, monkeypatch, layer, message):
    model = jengine.load_model(folder)
    architecture = dataclasses.replace(model.architecture, layers=[Part.under("faulty", Blueprint.of(layer()))])
    monkeypatch.setattr(testing, "load_model", lambda *_, **__: dataclasses.replace(model, architecture=architecture))
    with pytest.raises(AssertionError, match=message):
        testing.check_family(folder, meshes=[{}])


def test_too_few_devices_are_refused_with_the_setting(folder):
    with pytest.raises(jengine.ConfigError, match="JAX_NUM_CPU_DEVICES=16"):
        testing.check_family(folder, meshes=[{"data": 16}])


@pytest.mark.parametrize(
    ("actual", "message"),
    [
        ({"a": [100, 0.0009], "b": [0.000009]}, None),
        ({"a": [100, 0.0011], "b": [0]}, r"a differs by 1.1e-05 of its size, over 1e-05; first at \[1\]"),
        ({"a": [100, 0], "b": [0.000011]}, "b differs"),
        ({"a": [np.nan, 0], "b": [0]}, "a differs by nan"),
        ({"a": [100], "b": [0]}, "expected shape"),
        ({"a": [100, 0]}, "only one side has"),
    ],
)
def test_tensors_match_by_their_own_size_or_a_hundredth_of_the_largest(actual, message):
    tensors = [{name: np.array(x) for name, x in side.items()} for side in (actual, {"a": [100, 0], "b": [0]})]
    if message is None:
        return testing.assert_matches(*tensors)
    with pytest.raises(AssertionError, match=message):
        testing.assert_matches(*tensors)
