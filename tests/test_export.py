"""Exports, from an engine and from a checkpoint."""

import dataclasses
import json
import shutil
import tracemalloc

import chex
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file

import jengine
from jengine import CheckpointError
from jengine.cli.main import main
from resharding import write_model
from support import CHATML, DEEPSEEK, TINY, make_engine, write_config, write_tokenizer


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_export_has_the_type_asked_for_one_tied_tensor_and_no_stale_files(engine, state, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jengine.io.export.FILE_BYTES", 10_000)
        jengine.export_model(tmp_path, engine, state)
    (tmp_path / "added_tokens.json").write_text('{"<of another model>": 260}')
    jengine.export_model(tmp_path, engine, state, dtype="bfloat16")
    assert not (tmp_path / "added_tokens.json").exists()
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]
    expected = {name: x.astype(jnp.bfloat16) for name, x in engine.weights(state).items()}
    chex.assert_trees_all_equal(load_file(tmp_path / "model.safetensors"), expected, strict=True)
    assert "lm_head.weight" not in expected
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == CHATML


def test_an_export_deletes_only_what_an_export_wrote(engine, state, tmp_path, caplog):
    jengine.export_model(tmp_path, engine, state)
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "model-my-best.safetensors")
    own = {"notes.txt": b"a", "model-00001-of-00002.safetensors": b"b", "vocab.json": b"c", "vocab.json.old": b"d"}
    for name, content in own.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / ".partial-k1lled_0").mkdir()
    (tmp_path / ".partial-k1lled_0/model.safetensors").write_bytes(b"half")
    (tmp_path / ".partial-notes").mkdir()
    before = files(tmp_path)
    jengine.export_model(tmp_path, engine, state)
    del before[".partial-k1lled_0/model.safetensors"]
    before["vocab.json.old.old"] = before.pop("vocab.json")
    before["model-00001-of-00002.safetensors.old"] = before.pop("model-00001-of-00002.safetensors")
    assert files(tmp_path) == before and [x.name for x in tmp_path.glob(".partial-*")] == [".partial-notes"]
    assert "vocab.json would be read as a part of the export, so it is now vocab.json.old.old" in caplog.text


def test_the_shards_of_an_export_that_lists_no_files_are_replaced(engine, state, tmp_path):
    write_config(tmp_path, TINY | {"dtype": "float32", "torch_dtype": "float32"})
    save_file(engine.weights(state), tmp_path / "model-00001-of-00001.safetensors")
    jengine.export_model(tmp_path, engine, state)
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]


def test_an_adapter_and_its_checkpoint_are_whole_after_the_base_has_moved(tmp_path, monkeypatch):
    base = write_tokenizer(write_model(tmp_path / "base", TINY | {"num_hidden_layers": 1}))
    monkeypatch.chdir(tmp_path)
    engine = make_engine(jengine.load_model("base", lora=jengine.Lora(1, targets="q_proj")))
    tokenizer, state = transformers.AutoTokenizer.from_pretrained(base), engine.init()
    moved, tokenizer.chat_template = base.rename(tmp_path / "moved"), "Own. " + CHATML
    jengine.export_adapter("adapter", engine, state, tokenizer=tokenizer)
    jengine.save_checkpoint("saved", engine, state)
    assert main(["export", "saved", "merged", "--base", str(moved)]) == 0
    assert json.loads(files(tmp_path / "adapter")["adapter_config.json"])["base_model_name_or_path"] == str(base)
    for folder, template in ("adapter", "Own. " + CHATML), ("merged", CHATML):
        found = transformers.AutoTokenizer.from_pretrained(tmp_path / folder)
        assert found.chat_template == template and found.encode("<|end|>") == [257]


def test_an_export_holds_only_the_chat_template_that_is_in_force(engine, state, tmp_path):
    source = write_tokenizer(write_config(tmp_path / "source", TINY), template="the base's")
    (source / "chat_template.jinja").write_text(CHATML)
    retemplated = make_engine(dataclasses.replace(engine.model, folder=source))
    jengine.export_model(tmp_path / "tuned", retemplated, state)
    assert "chat_template" not in json.loads((tmp_path / "tuned/tokenizer_config.json").read_text())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned").chat_template == CHATML


def test_an_export_stops_at_the_token_that_closes_a_turn(tmp_path):
    base = write_tokenizer(write_config(tmp_path / "base", TINY | {"eos_token_id": 258}), eos="<|eos|>")
    engine = make_engine(jengine.load_model(base, pretrained=False))
    jengine.export_model(tmp_path / "tuned", engine, engine.init())
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "tuned").eos_token_id == [258, 257]


def test_an_export_never_overwrites_the_source_weights(engine, state, tmp_path):
    jengine.export_model(tmp_path, engine, state)
    reloaded = make_engine(jengine.load_model(tmp_path))
    with pytest.raises(CheckpointError, match="another folder"):
        jengine.export_model(tmp_path, reloaded, reloaded.init())


@pytest.mark.parametrize("spelling", [0, -1], ids=["by-expert", "fused"])
def test_a_checkpoint_exports_as_its_engine_does_without_the_mesh_or_the_model(tmp_path, capsys, spelling):
    base = write_tokenizer(write_model(tmp_path / "base", TINY | DEEPSEEK | {"model_type": "deepseek_v3"}, spelling))
    engine = make_engine(jengine.load_model(base, rope_theta=5e5), mesh={"pipeline": 2, "expert": 2})
    jengine.save_checkpoint(tmp_path / "saved", engine, state := engine.init())
    jengine.export_model(tmp_path / "expected", engine, state, dtype="bfloat16")
    source = load_file(base / "model.safetensors")
    shutil.rmtree(base)

    command = ["export", str(tmp_path / "saved"), str(tmp_path / "found")]
    assert main([*command, "--dtype", "bfloat16"]) == 0
    assert files(tmp_path / "found") == files(tmp_path / "expected")
    assert main(command) == 0
    chex.assert_trees_all_equal(load_file(tmp_path / "found/model.safetensors"), source, strict=True)
    for words, message in (
        ([*command, "--adapter"], "holds no adapter"),
        ([*command, "--base", "x"], "needs no base"),
        ([*command[:2], command[1]], "is part of the checkpoint"),
        (["export", command[2], command[2]], "not a finished checkpoint"),
    ):
        assert main(words) == 2 and message in capsys.readouterr().err


def test_an_adapters_checkpoint_exports_merged_or_alone_and_only_on_its_own_base(tmp_path, capsys):
    base = write_model(tmp_path / "base", TINY | DEEPSEEK | {"model_type": "deepseek_v3"})
    settings = {
        "lora": jengine.Lora(2, 6, ["o_proj"], experts=True),
        "heads": {"v": nnx.Linear(32, 1, rngs=nnx.Rngs(0))},
    }
    engine = make_engine(jengine.load_model(base, dtype="bfloat16", **settings))
    state = engine.init()
    state.params.update({name: x + 0.1 for name, x in state.params.items() if "lora_B" in name})
    jengine.save_checkpoint(tmp_path / "saved", engine, state)
    jengine.export_model(tmp_path / "merged", engine, state)
    jengine.export_adapter(tmp_path / "adapter", engine, state)

    command = ["export", str(tmp_path / "saved")]
    assert main([*command, str(base)]) == 2 and "export to another folder" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "beside"), "--adapter"]) == 0
    moved = base.rename(tmp_path / "moved")
    assert main([*command, str(tmp_path / "alone"), "--adapter"]) == 0
    assert files(tmp_path / "beside") == files(tmp_path / "alone") == files(tmp_path / "adapter")
    assert json.loads(files(tmp_path / "beside")["adapter_config.json"])["base_model_name_or_path"] == str(base)
    command.append(str(tmp_path / "found"))
    assert main(command) == 2 and "--base" in capsys.readouterr().err
    assert (
        main([*command, "--base", str(tmp_path / "merged")]) == 2
        and "not the adapter's base" in capsys.readouterr().err
    )
    assert main([*command, "--base", str(moved)]) == 0
    assert files(tmp_path / "found") == files(tmp_path / "merged")


def extra_bytes(function):
    """The most that NumPy and Python held, beyond what they still hold."""
    tracemalloc.start()
    try:
        result = function()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak - kept, result


def test_import_and_export_of_sixteen_shards_hold_about_one_in_host_memory(tmp_path):
    config = TINY | {"num_hidden_layers": 5, "hidden_size": 256, "intermediate_size": 4096}
    whole = write_model(tmp_path / "base", config) / "model.safetensors"
    tensors = load_file(whole)
    homes = {name: f"model-{name if 'mlp' in name else 'rest'}.safetensors" for name in tensors}
    for file in set(homes.values()):
        save_file({name: x for name, x in tensors.items() if homes[name] == file}, whole.with_name(file))
    whole.with_name("model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    whole.unlink()
    shard = max(file.stat().st_size for file in whole.parent.glob("*.safetensors"))
    assert len(set(homes.values())) == 16

    engine = make_engine(jengine.load_model(whole.parent))
    jengine.save_checkpoint(tmp_path / "saved", engine, engine.init())  # It also does the compiling.
    importing, state = extra_bytes(engine.init)
    exporting, _ = extra_bytes(lambda: jengine.export_model(tmp_path / "model", engine, state))
    converting, status = extra_bytes(lambda: main(["export", str(tmp_path / "saved"), str(tmp_path / "again")]))
    # The tensor in hand and the one before it, which JAX frees a call later.
    assert status == 0 and max(importing, exporting, converting) < 2.5 * shard
    np.testing.assert_equal(load_file(tmp_path / "again/model.safetensors"), tensors)
