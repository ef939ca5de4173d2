"""Models whose repositories have code of their own, which jengine neither runs nor exports."""

import json
import shutil

import pytest
import transformers

import jengine
from jengine.cli.main import main
from jengine.io.companions import model_tokenizer
from resharding import write_model
from support import CHATML, TINY, chat, make_engine, make_mesh, write_config, write_rows, write_tokenizer

AUTO_MAP = {"auto_map": {"AutoConfig": "configuration_own.OwnConfig"}}
OWN_TOKENIZER = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
OWN_TEMPLATE = "own " + CHATML


@pytest.fixture
def base(tmp_path):
    folder = write_model(tmp_path / "base", TINY | AUTO_MAP | {"model_type": "llama", "num_hidden_layers": 1})
    (folder / "tokenizer_config.json").write_text(json.dumps(OWN_TOKENIZER | {"chat_template": OWN_TEMPLATE}))
    return folder


def other_tokenizer(folder, template):
    folder.mkdir()
    return write_tokenizer(folder, template)


def test_an_export_names_no_code(base, tmp_path):
    settings = json.loads((write_tokenizer(base) / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"auto_map": OWN_TOKENIZER["auto_map"]}))
    engine = make_engine(jengine.load_model(base))
    jengine.export_model(tmp_path / "out", engine, engine.init())
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out", trust_remote_code=True).model_type == "llama"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True).chat_template == CHATML


@pytest.mark.parametrize("has_file", [False, True])
def test_a_tokenizer_that_needs_code_names_the_setting(base, has_file):
    if has_file:
        (base / "vocab.json").write_text("{}")
    with pytest.raises(jengine.ConfigError, match="runs no code.*set model.tokenizer"):
        jengine.chat_datums(jengine.load_model(base), [chat("a", "b")])


@pytest.mark.parametrize(("template", "expected"), [(CHATML, CHATML), (None, OWN_TEMPLATE)], ids=["its", "the model's"])
def test_another_tokenizer_brings_its_template_if_it_has_one(base, tmp_path, template, expected):
    other = other_tokenizer(tmp_path / "other", template)
    [datum] = jengine.chat_datums(jengine.load_model(base, tokenizer=other, new_tokens="<new>"), [chat("<new>", "b")])
    tokenizer = transformers.AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["<new>"], special_tokens=True)
    ids = tokenizer.apply_chat_template(chat("<new>", "b")["messages"], chat_template=expected)["input_ids"]
    assert datum.model_inputs["input_ids"].tolist() == ids[:-1]


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_gives_way_and_is_brought_as_a_tokenizers_is(base, tmp_path, file):
    other = other_tokenizer(tmp_path / "other", CHATML)
    (base / file).write_text(json.dumps({"chat_template": OWN_TEMPLATE}))
    assert model_tokenizer(jengine.load_model(base, tokenizer=other)).chat_template == CHATML
    (other / file).write_text(json.dumps({"chat_template": "other " + CHATML}))
    assert model_tokenizer(jengine.load_model(base, tokenizer=other)).chat_template == "other " + CHATML


def test_a_wrong_tokenizer_is_named(base, tmp_path):
    with pytest.raises(jengine.ConfigError, match="tokenizer: './gone': no such folder"):
        jengine.load_model(base, tokenizer="./gone")
    with pytest.raises(jengine.ConfigError, match="tokenizer: .* has no tokenizer.json"):
        jengine.load_model(base, tokenizer=tmp_path)


def test_a_run_and_its_checkpoint_export_the_other_tokenizer(base, tmp_path, monkeypatch):
    monkeypatch.setattr("jengine.recipes.train.join_mesh", lambda _: make_mesh())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    other, rows = other_tokenizer(tmp_path / "other", None), write_rows(tmp_path / "rows.jsonl", [chat("a", "b")])
    ids = transformers.AutoTokenizer.from_pretrained(other).encode("a b<|end|>")
    settings = {"model.name": base, "model.tokenizer": "other", "data.train": rows, "output_dir": tmp_path / "run"}
    monkeypatch.chdir(tmp_path)
    jengine.train(settings | {"train.steps": 1, "train.batch_size": 1})
    monkeypatch.chdir(base)
    assert main(["eval", f"checkpoint.weights_from={tmp_path / 'run'}", f"data.eval={rows}"]) == 0
    shutil.rmtree(other)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    for folder in (tmp_path / "run/model", tmp_path / "out"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        assert (tokenizer.encode("a b<|end|>"), tokenizer.chat_template) == (ids, OWN_TEMPLATE)


def test_an_unknown_model_type_points_to_the_page_on_adding_one(tmp_path):
    with pytest.raises(jengine.ConfigError, match="'own' is not supported.*docs/adding-a-model.md"):
        jengine.load_model(write_config(tmp_path, TINY | AUTO_MAP | {"model_type": "own"}))
