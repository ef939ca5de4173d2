"""The released names, signatures, flags, config keys and JSON keys. More may come, and none may go or change."""

import json

import pytest

import jengine
from compat import RELEASED, surface

SURFACE = json.loads((RELEASED / "surface.json").read_text())


@pytest.mark.parametrize("part", SURFACE)
def test_what_was_released_is_still_there(part):
    found = surface.breaks(SURFACE[part], surface.PARTS[part]())
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("planted", "first_break"),
    [
        (lambda config, hooks=(): None, None),
        (lambda config, hooks=(), new=1, *, newer=2: None, None),
        (lambda config: None, "positional was ['config', 'hooks'] and is now ['config']"),
        (lambda config, new=1, hooks=(): None, "positional was"),
        (lambda config, *, hooks=(): None, "positional was"),
        (lambda config, /, hooks=(): None, "keywords config is gone"),
        (lambda config, hooks=None: None, "keywords hooks default was [] and is now None"),
        (lambda config, hooks=(), *, new: None, "required was ['config'] and is now ['config', 'new']"),
    ],
)
def test_a_planted_signature_is_a_break_unless_it_only_adds(monkeypatch, planted, first_break):
    monkeypatch.setattr(jengine, "train", planted)
    found = surface.breaks(SURFACE["python_names"], surface.python_names())
    if first_break is None:
        assert not found
    else:
        assert found[0].startswith(f"jengine.train {first_break}")


def test_a_planted_removal_is_a_break(monkeypatch):
    monkeypatch.delattr(jengine.Engine, "collate")
    assert surface.breaks(SURFACE["python_names"], surface.python_names()) == ["jengine.Engine.collate is gone"]
