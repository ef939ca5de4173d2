"""The commands, settings and rows that the pages on configuration, data and checkpoints show."""

import json
import re
import shlex
from pathlib import Path

import pytest

from data_support import load, renderer_of
from image_support import noise, write_model
from image_support import renderer_of as vision_renderer_of
from jengine.cli.commands import parse, run_config
from jengine.recipes.config.load import KEYS, load_config
from support import write_rows

ROOT = Path(__file__).parent.parent
PAGES = ("configuration", "data", "checkpoints")
TEXT = "\n".join((ROOT / f"docs/reference/{page}.md").read_text() for page in PAGES)
REQUIRED = ["model.name=m", "data.train=rows.jsonl"]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL)


def lines(language):
    return "".join(blocks(language)).splitlines()


@pytest.mark.parametrize("line", [line for line in lines("sh") if "[" not in line])
def test_a_command_parses_and_its_config_loads(line, monkeypatch):
    in_starter = line.startswith("cd first-run && ")
    monkeypatch.chdir(ROOT / "jengine/cli/starter" if in_starter else ROOT)
    program, *words = shlex.split(line.rpartition("&&")[2])
    assert program == "jengine" or Path(words[0]).is_file()
    if program == "jengine" and "settings" in (args := parse(words)):
        assert run_config(args).model.name.startswith("HuggingFaceTB/")


def test_each_flag_that_is_named_is_one_of_a_command(capsys):
    for command in ("inspect", "export"):
        with pytest.raises(SystemExit, match="0"):
            parse([command, "--help"])
    flags = r"(?<![\w-])--[a-z][a-z-]+"
    assert set(re.findall(flags, TEXT)) == set(re.findall(flags, capsys.readouterr().out)) - {"--help"}


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.split()[0])
def test_the_yaml_loads(text, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    assert load_config(tmp_path / "run.yaml", ["model.name=m"]).data.train


def test_each_key_and_override_in_the_prose_is_real():
    sections = "|".join({key.partition(".")[0] for key in KEYS})
    found = re.findall(rf"`((?:{sections})\.(?!jsonl)\w+)([\w.]*)(=[^`]+)?`", TEXT)
    assert {key for key, _, _ in found} <= set(KEYS)
    overrides = ["".join(parts) for parts in found if parts[2]]
    assert overrides and all(load_config({}, [*REQUIRED, x]) != load_config({}, REQUIRED) for x in overrides)


@pytest.mark.parametrize("line", lines("json"), ids=lambda line: "+".join(json.loads(line)))
def test_a_row_has_targets(line, tiny_folder, tmp_path):
    noise(8, 8).save(tmp_path / "cat.jpg")
    render = vision_renderer_of(write_model(tmp_path, "qwen3_vl")) if "cat.jpg" in line else renderer_of(tiny_folder)
    [sample] = load(write_rows(tmp_path / "rows.jsonl", [json.loads(line)]), render).values()
    assert all(datum.loss_fn_inputs["weights"].any() for datum in sample)
