"""Tensors that the model does not run reach every export, and its config says what the files hold."""

import dataclasses
import json
import shutil

import chex
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jengine
from jengine.cli.main import main
from jengine.io.left_out import true_counts
from jengine.io.model_config import exported_config
from resharding import write_model
from support import DEEPSEEK, TINY, VOCAB, make_engine, write_config, write_tokenizer
from vision_support import TINY_QWEN3_VL

COUNT = "num_nextn_predict_layers"
CONFIG = TINY | DEEPSEEK | {"model_type": "deepseek_v3", COUNT: 1}
TABLE, PROJECTION = "model.layers.2.embed_tokens.weight", "model.layers.2.eh_proj.weight"
PREDICTOR = {
    "model.layers.2.enorm.weight": np.array([0.1, 2, -3], ml_dtypes.bfloat16),
    "model.layers.2.mlp.gate.e_score_correction_bias": np.float32([0.1, 1e-9]),
    "model.layers.2.steps": np.array(2**40 + 1, np.int64),
    TABLE: np.random.default_rng(0).normal(size=(VOCAB, 32)).astype(np.float16),
}
QUANTISED = {
    PROJECTION: np.array([[1, -2], [3, 4]], ml_dtypes.float8_e4m3fn),
    f"{PROJECTION}_scale_inv": np.float32(0.1),
}
DECODED = np.float32([[1, -2], [3, 4]]) * np.float32(0.1)


def write_base(folder, extra=PREDICTOR | QUANTISED, **changes):
    tensors = load_file(write_tokenizer(write_model(folder, CONFIG)) / "model.safetensors")
    save_file(tensors | {name: np.asarray(x) for name, x in extra.items()}, folder / "model.safetensors")
    return write_config(folder, CONFIG | {"quantization_config": {"quant_method": "fp8"}} | changes)


def start(folder, **settings):
    engine = make_engine(jengine.load_model(folder, **settings))
    return engine, engine.init()


def predictor_in(folder):
    """The export's tensors beyond its two layers, and how many layers its config says that they make."""
    tensors = {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
    found = {name: x for name, x in tensors.items() if name.startswith(("model.layers.2.", "model.layers.3."))}
    return found, json.loads((folder / "config.json").read_text())[COUNT]


def assert_has_predictor(folder, dtype=np.float32):
    found, count = predictor_in(folder)
    expected = PREDICTOR | {PROJECTION: DECODED.astype(dtype)}
    assert count == 1 and found.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_array_equal(found[name], x, strict=True)


def test_an_export_copies_them_in_their_own_types_and_decodes_quantised_ones(tmp_path, monkeypatch):
    engine, state = start(write_base(tmp_path / "base"))
    shutil.rmtree(tmp_path / "base")
    monkeypatch.setattr("jengine.io.export.FILE_BYTES", 20_000)
    jengine.export_model(tmp_path / "out", engine, state, dtype="bfloat16")
    assert_has_predictor(tmp_path / "out", ml_dtypes.bfloat16)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    files = {file.name: load_file(file) for file in (tmp_path / "out").glob("*.safetensors")}
    assert index["weight_map"] == {name: file for file, tensors in files.items() for name in tensors}
    assert index["metadata"]["total_size"] == sum(x.nbytes for tensors in files.values() for x in tensors.values())

    jengine.export_model(tmp_path / "again", *start(tmp_path / "out"))
    assert_has_predictor(tmp_path / "again", ml_dtypes.bfloat16)


def test_a_checkpoint_holds_them_and_finds_them_damaged(tmp_path, capsys):
    engine, state = start(write_base(tmp_path / "base"))
    shutil.rmtree(tmp_path / "base")
    jengine.save_checkpoint(tmp_path / "saved", engine, state)
    for dtype in (np.float32, ml_dtypes.bfloat16):
        assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out"), "--dtype", dtype.__name__]) == 0
        assert_has_predictor(tmp_path / "out", dtype)
    chex.assert_trees_all_equal(jengine.load_checkpoint(tmp_path / "saved", engine).params, state.params)

    [file] = (tmp_path / "saved").glob("*/left_out/as_stored.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 2
    assert "damaged checkpoint" in capsys.readouterr().err


def test_under_lora_they_come_from_the_base(tmp_path):
    engine, state = start(write_base(tmp_path / "base"), lora=jengine.Lora(rank=2, targets=["o_proj"]))
    jengine.export_model(tmp_path / "merged", engine, state)
    assert_has_predictor(tmp_path / "merged")
    jengine.save_checkpoint(tmp_path / "saved", engine, state)
    assert not list((tmp_path / "saved").glob("*/left_out"))
    shutil.move(tmp_path / "base", tmp_path / "moved")
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out"), "--base", str(tmp_path / "moved")]) == 0
    assert_has_predictor(tmp_path / "out")


@pytest.mark.parametrize(("extra", "claimed", "held"), [({}, 1, 0), (PREDICTOR | {PROJECTION: DECODED}, 2, 1)])
def test_the_config_counts_only_the_layers_that_the_files_hold(tmp_path, extra, claimed, held):
    jengine.export_model(tmp_path / "out", *start(write_base(tmp_path / "base", extra, **{COUNT: claimed})))
    found, count = predictor_in(tmp_path / "out")
    assert (found.keys(), count) == (extra.keys(), held)


def test_an_ordinary_layer_that_an_override_cut_off_is_not_exported_as_a_predictor(tmp_path):
    base = write_model(tmp_path / "base", CONFIG | {"num_hidden_layers": 3})
    jengine.export_model(tmp_path / "out", *start(base, num_hidden_layers=2))
    assert predictor_in(tmp_path / "out") == ({}, 0)


def test_a_count_is_set_in_text_config_and_one_prefix_may_stand_for_every_layer(tmp_path):
    config = TINY_QWEN3_VL | {"text_config": TINY_QWEN3_VL["text_config"] | {"mtp_layers": 3}}
    model = jengine.load_model(write_config(tmp_path, config), pretrained=False)
    model = dataclasses.replace(
        model, architecture=model.architecture.replace(left_out_counts={"mtp_layers": ["mtp."]})
    )
    for names, expected in ((["mtp.fc.weight"], 3), ([], 0)):
        found = exported_config(model, "float32", untied=False, counts=true_counts(model, names))
        assert found["text_config"]["mtp_layers"] == expected and "mtp_layers" not in found


def test_their_tables_grow_with_the_vocabulary(tmp_path):
    engine, state = start(write_base(tmp_path / "base"), new_tokens=[f"<{n}>" for n in range(5)])
    jengine.export_model(tmp_path / "out", engine, state)
    table = predictor_in(tmp_path / "out")[0][TABLE]
    assert len(table) == json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == VOCAB + 2
    mean = np.float16(np.float32(PREDICTOR[TABLE]).mean(axis=0))
    np.testing.assert_array_equal(table, np.vstack([PREDICTOR[TABLE], mean, mean]), strict=True)


def test_one_that_cannot_be_decoded_is_refused_on_import(tmp_path):
    with pytest.raises(jengine.ConfigError, match=f"'{PROJECTION}': expected floats or integers, got F8_E4M3"):
        jengine.load_model(write_base(tmp_path, quantization_config=None))
