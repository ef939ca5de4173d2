"""`chat_datums` and `inspect` give what a run trains on."""

import json

import numpy as np
import pytest
from PIL import Image

import jengine
from data_support import exchange, marked, renderer_of, reply, user
from image_support import IMAGE, write_model
from jengine.cli.main import main
from jengine.recipes.config.load import load_config
from jengine.recipes.setup import load_inputs
from support import chat, make_mesh, write_rows

ROWS = [chat("a", "b", "c", "dd"), chat("unanswered"), {"question": "e", "answer": "f" * 99}]
SETTINGS = {"turns": "each", "max_length": 60, "weighting": "sample"}


def test_the_datums_are_those_of_a_run(model, tiny_folder, tmp_path, caplog):
    data = SETTINGS | {"train": write_rows(tmp_path / "rows.jsonl", ROWS)}
    config = load_config({"model": {"name": tiny_folder, "pretrained": False}, "data": data})
    of_run = [vars(datum) for [datum] in load_inputs(config, make_mesh()).loader.checked]
    for given in (model, tiny_folder, str(tiny_folder)):
        datums = jengine.chat_datums(given, iter(ROWS), **SETTINGS)
        np.testing.assert_equal(list(map(vars, datums)), of_run)
    assert len(datums) == 3 and marked(datums[0], renderer_of(tiny_folder)) == exchange("a", "b")
    assert "rows, row 2: skipped" in caplog.text and jengine.chat_datums(model, []) == []


def test_a_pair_gives_its_chosen_and_then_its_rejected_side(tiny_folder):
    datums = jengine.chat_datums(tiny_folder, [{"prompt": "a", "chosen": "y", "rejected": "n"}])
    assert [marked(x, renderer_of(tiny_folder)) for x in datums] == [exchange("a", "y"), exchange("a", "n")]


@pytest.mark.parametrize(
    ("rows", "settings", "error", "message"),
    [
        (ROWS, {"max_lenght": 9}, jengine.ConfigError, "did you mean 'max_length'"),
        (ROWS, {"turns": "some"}, jengine.ConfigError, "turns: .*'each'"),
        (ROWS[0], {}, jengine.DatumError, "rows: expected a list of dicts"),
        ([ROWS[0], ROWS[0]["messages"]], {}, jengine.DatumError, "rows, row 2: expected a dict"),
    ],
)
def test_a_mistake_is_named(tiny_folder, rows, settings, error, message):
    with pytest.raises(error, match=message):
        jengine.chat_datums(tiny_folder, rows, **settings)


def test_each_turn_gets_the_images_so_far_and_a_marker_that_stands_for_none_is_text(tmp_path):
    folder, picture = write_model(tmp_path, "qwen3_vl"), Image.new("RGB", (16, 16))
    turns = [user([{"type": "image", "image": picture}, "a"]), reply("<image>"), user("<image>b"), reply("c")]
    rows = [{"messages": turns, "images": [picture]}, chat("Is <image> a tag?", "Yes")]
    datums = jengine.chat_datums(folder, rows, turns="each")
    assert [len(x.model_inputs.get("image_grid_thw", ())) for x in datums] == [1, 2, 0]
    assert [IMAGE in x.model_inputs["input_ids"] for x in datums] == [True, True, False]
    texts = [marked(datum, renderer_of(folder)) for datum in datums]
    assert "«<image>" in texts[0] and "Is <image> a tag?" in texts[2]


def test_inspect_takes_a_config_its_overrides_and_other_files(tiny_folder, tmp_path, capsys):
    data = SETTINGS | {"train": str(write_rows(tmp_path / "rows.jsonl", ROWS))}
    (config := tmp_path / "run.yaml").write_text(json.dumps({"model": {"name": str(tiny_folder)}, "data": data}))

    def lengths(*words):
        assert main(["inspect", "--json", *map(str, words)]) == 0
        return [len(json.loads(line)["input_ids"]) + 1 for line in capsys.readouterr().out.splitlines()]

    assert lengths(config) == [23, 47, 60]
    assert lengths(config, "data.turns=all", "--max-length", 50) == [47, 50]
    assert lengths(config, write_rows(tmp_path / "other.jsonl", ROWS[:1])) == [23, 47]
    assert lengths(tmp_path / "other.jsonl", "data.turns=last", "--model", tiny_folder) == [47]
    assert main(["inspect", str(tmp_path / "other.jsonl")]) == 2 and "expected --model" in capsys.readouterr().err
