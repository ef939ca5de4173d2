"""The commands, settings and rows that the tutorial, the guides and the reference show."""

import json
import re
import shlex
from pathlib import Path

import pytest

from data_support import load, renderer_of, texts
from image_support import noise, write_model
from image_support import renderer_of as vision_renderer_of
from jengine import DatumError
from jengine.cli.commands import parse, run_config
from jengine.recipes.config.load import KEYS, load_config
from jengine.server.config import ServeSection, server_config
from support import write_rows, write_tokenizer

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples/tool_calls"
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
COMMANDS = (ROOT / "docs/reference/commands.md").read_text()
# The page on the API is about Python, where `model.config` is an attribute and not a key.
PAGES = [path for part in ("guides", "reference") for path in ROOT.glob(f"docs/{part}/*.md") if path.stem != "api"]
TEXT = "\n".join(path.read_text() for path in sorted(PAGES))
FLAG = r"(?<![\w-])--[a-z][a-z-]+"
REQUIRED = ["model.name=m", "data.train=rows.jsonl"]


def blocks(language, text=TEXT):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def lines(language):
    return "".join(blocks(language)).splitlines()


def commands(text):
    """The arguments of each `jengine` command in the shell blocks. A quoted one may span lines."""
    return re.findall(r"\bjengine ((?:'[^']*'|[^'\n])+)", "".join(blocks("sh", text)))


@pytest.mark.parametrize(
    ("in_tutorial", "command"), [(False, x) for x in commands(TEXT)] + [(True, x) for x in commands(TUTORIAL)]
)
def test_a_command_parses_and_its_config_loads(in_tutorial, command, monkeypatch):
    monkeypatch.chdir(EXAMPLE if in_tutorial else ROOT)
    if not in_tutorial:
        command = re.sub(r"(?i)(?<= )config\.yaml", "jengine/cli/starter/config.yaml", command)
    args = parse(shlex.split(command))
    assert callable(args.run)
    if args.command == "serve":
        assert "/" in server_config(args.model, args.settings).model.name
    elif "settings" in args:
        assert "/" in run_config(args).model.name


def test_the_files_that_the_manual_names_exist():
    paths = re.findall(r"\b(?:benchmarks|configs|examples|jengine|tests)/[\w/.-]+\.\w+", TEXT)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_the_reference_lists_each_command_with_its_flags(capsys):
    def help_of(*words):
        with pytest.raises(SystemExit, match="0"):
            parse([*words, "--help"])
        return capsys.readouterr().out

    rows = dict(re.findall(r"^\| `(\w+)(.*)", COMMANDS.partition("\n## ")[0], re.M))
    assert set(rows) == set(re.findall(r"^    (\w+)", help_of(), re.M))
    for command in ("eval", "verify", "serve"):
        rows[command] += rows["train"]
    for command, row in rows.items():
        assert set(re.findall(FLAG, row)) == set(re.findall(FLAG, help_of(command))) - {"--help"}, command
    others = {"--no-build-isolation", "--signal", "--version"}
    assert set(re.findall(FLAG, TEXT)) - set(re.findall(FLAG, "".join(rows.values()))) == others


def test_the_reference_lists_the_servers_keys():
    page = (ROOT / "docs/reference/server.md").read_text()
    assert set(re.findall(r"`serve\.(\w+)", page)) == set(ServeSection.model_fields)


def test_the_tutorials_chats_need_its_template_and_render_as_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLE)
    config = load_config("config.yaml")
    plain = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    with pytest.raises(DatumError, match="does not render tool calls"):
        load(Path("train.jsonl"), renderer_of(write_tokenizer(tmp_path, plain)))
    # The tiny tokenizer has other names for the tokens that open and close a turn.
    template = config.data.chat_template.read_text()
    shown = blocks("text", TUTORIAL)[1].partition("\n")[2]
    for theirs, ours in {"<|im_start|>": "<|start|>", "<|im_end|>": "<|end|>", "⟦": "«", "⟧": "»"}.items():
        template = template.replace(theirs, ours)
        shown = shown.replace(theirs, ours)
    (folder := tmp_path / "tools").mkdir()
    render = renderer_of(write_tokenizer(folder, template))
    train, held_out = (texts(Path(name), render) for name in ("train.jsonl", "eval.jsonl"))
    assert (len(train), len(held_out)) == (12, 3)
    assert train[0] == shown
    assert json.loads(*blocks("json", TUTORIAL)) == json.loads(Path("train.jsonl").read_text().splitlines()[0])


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.split()[0])
def test_the_yaml_loads(text, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    assert load_config(tmp_path / "run.yaml", ["model.name=m"]).data.train


def test_each_key_and_override_in_the_prose_is_real():
    sections = "|".join({key.partition(".")[0] for key in KEYS})
    found = re.findall(rf"`((?:{sections})\.(?!jsonl|png)\w+)([\w.]*)(=[^`]+)?`", TEXT)
    assert {key for key, _, _ in found} <= set(KEYS)
    overrides = ["".join(parts) for parts in found if parts[2]]
    assert overrides and all(load_config({}, [*REQUIRED, x]) != load_config({}, REQUIRED) for x in overrides)


@pytest.mark.parametrize("line", lines("json"), ids=lambda line: "+".join(json.loads(line)))
def test_a_row_has_targets(line, tiny_folder, tmp_path):
    noise(8, 8).save(tmp_path / "cat.jpg")
    render = vision_renderer_of(write_model(tmp_path, "qwen3_vl")) if "cat.jpg" in line else renderer_of(tiny_folder)
    [sample] = load(write_rows(tmp_path / "rows.jsonl", [json.loads(line)]), render).values()
    assert all(datum.loss_fn_inputs["weights"].any() for datum in sample)
