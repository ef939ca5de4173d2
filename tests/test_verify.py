"""`jengine verify` on sound layouts, and against planted faults."""

import dataclasses
import math
import re
import types

import jax
import numpy as np
import pytest
from jax import lax

import jengine
from jengine.cli.commands import parse, run_config
from jengine.cli.main import main
from jengine.cli.verdict import compare, judge, verdict_text
from jengine.cli.verify import _comparable, _Trial, verify
from jengine.parallel import fsdp
from jengine.parallel.context import ContextSplit
from jengine.parallel.group import Group
from jengine.parallel.mesh import mesh_shape
from jengine.recipes.config.load import load_config
from jengine.recipes.open_model import open_model
from jengine.step.stage import Stage
from support import EXPERTS, LLAMA3_8B, TINY, chat, random_datums, write_config, write_rows


@pytest.fixture(scope="module")
def verify_words(engine, state, tmp_path_factory):
    jengine.export_model(folder := tmp_path_factory.mktemp("verify"), engine, state)
    rows = write_rows(folder / "rows.jsonl", [chat("n" * n, "yes " * n) for n in range(1, 12)])
    return ["verify", f"model.name={folder}", f"data.train={rows}", "mesh.pipeline=2", "mesh.context=2"]


def differences(text):
    return {name: float(size) for name, size in re.findall(r"^  (\w+) +(\S+)", text, re.MULTILINE)}


def test_verify_passes_a_sound_layout(verify_words, capsys):
    assert main(verify_words) == 0
    text = capsys.readouterr().out
    assert "8 sample(s) on pipeline=2 x data=2 x context=2, against one at a time on data=1" in text
    assert differences(text).keys() == {"loss", "outputs", "gradients"} and max(differences(text).values()) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.meshes)])
def test_verify_fails_a_layout_that_loses_a_sum_and_names_a_tensor(verify_words, capsys, monkeypatch, dtype):
    monkeypatch.setattr(fsdp, "close_sum", lambda gradient, *_: gradient)
    assert main([*verify_words, f"model.dtype={dtype}", "--tolerance", "0.2"]) == 1
    text = capsys.readouterr().out
    assert differences(text)["loss"] < 0.01 < 0.25 < differences(text)["gradients"]
    assert re.search(r"gradients .* 2.0e-01  model\..*\nFAILED", text) and text.count("Relative difference") == 1


@pytest.fixture
def in_bfloat16(verify_words, monkeypatch, references):
    """Gives the verdict and its two checks. No planted fault touches one device, so the references run once."""
    run = _Trial.on_reference

    def once(trial, reference, calls):
        if (dtype := reference.model.dtype) not in references:
            references[dtype] = run(trial, reference, calls)
        return references[dtype]

    monkeypatch.setattr(_Trial, "on_reference", once)

    def judged(*words):
        verdict = verify(run_config(parse([*verify_words[:3], "model.dtype=bfloat16", *words])))
        print(verdict_text(verdict))
        assert [check.precision for check in verdict.checks] == ["bfloat16", "float32"]
        return verdict, *verdict.checks

    return judged


@pytest.fixture(scope="module")
def references():
    return {}


def test_a_sound_layout_in_bfloat16_is_far_within_both_limits(in_bfloat16):
    verdict, first, second = in_bfloat16("mesh.tensor=4", "train.offload=optimizer")
    assert verdict.passed and verdict.layouts == ("data=2 x tensor=4", "data=1")
    assert 0 < first.share < 0.25 and second.share < 0.01


def scale_sent_gradients(monkeypatch, factor, dtypes):
    send = Stage.send

    def faulty(stage, activations, step):
        return jax.tree.map(
            lambda x: x * factor if step < 0 and x.dtype in dtypes else x, send(stage, activations, step)
        )

    monkeypatch.setattr(Stage, "send", faulty)


def weaken_a_stages_gradient(monkeypatch):
    scale_sent_gradients(monkeypatch, 0.95, ("bfloat16", "float32"))


def shift_positions(monkeypatch):
    """By one, on the second shard. No sample is long enough to reach that by itself."""
    own_tokens = ContextSplit.own_tokens

    def faulty(split, tokens):
        own = own_tokens(split, tokens)
        return dataclasses.replace(own, positions=own.positions + lax.axis_index("context"))

    monkeypatch.setattr(ContextSplit, "own_tokens", faulty)


@pytest.mark.meshes
@pytest.mark.parametrize(("plant", "axis"), [(weaken_a_stages_gradient, "pipeline"), (shift_positions, "context")])
def test_a_fault_that_hides_in_bfloat16s_rounding_fails_by_far_in_float32(in_bfloat16, monkeypatch, plant, axis):
    plant(monkeypatch)
    verdict, first, second = in_bfloat16(f"mesh.{axis}=2")
    assert first.passed and second.share > 10 and not verdict.passed


@pytest.mark.meshes
def test_a_fault_that_only_bfloat16_has_fails_too(in_bfloat16, monkeypatch):
    scale_sent_gradients(monkeypatch, 2, ("bfloat16",))
    verdict, first, second = in_bfloat16("mesh.pipeline=2")
    assert first.share > 3 and second.passed and not verdict.passed


def trial_on_h100s(monkeypatch, folder, sizes, **train):
    monkeypatch.setattr("jengine.cli.verify.memory_limit", lambda _: 74 * 2**30)
    section = {"name": folder, "pretrained": False, "dtype": "bfloat16"}
    config = load_config({"model": section, "data.train": "unread", "train": train})
    mesh = types.SimpleNamespace(shape=mesh_shape(sizes), size=math.prod(sizes.values()))
    trial = _Trial(config, mesh, Group((0,), 0), random_datums(0, [2048] * 8), watchdog=None)
    return trial, open_model(config.model, pretrained=False)


def test_with_the_optimizer_on_the_host_the_first_gradient_waits_there_too(tmp_path, monkeypatch, caplog):
    """Llama-3-8B's weights and two gradients take 75 GiB in bfloat16, or 45 with one of those on the host."""
    trial, model = trial_on_h100s(monkeypatch, write_config(tmp_path, LLAMA3_8B), {}, offload="optimizer")
    assert trial.plainest(model, held_on={}).offload == {"optimizer"}
    trial, model = trial_on_h100s(monkeypatch, tmp_path, {})
    assert trial.plainest(model, held_on={}) is None
    assert trial.in_float32(2048, held_on={}) is None and "only large faults will show" in caplog.text


def test_the_run_in_float32_takes_cheaper_settings_if_it_must(tmp_path, monkeypatch):
    sizes = {"data": 8}
    trial, _ = trial_on_h100s(monkeypatch, write_config(tmp_path, LLAMA3_8B), sizes, recompute="none")
    settings, reference = trial.in_float32(16384, held_on=sizes)
    assert (settings.train.microbatch_tokens, settings.train.recompute) == (2048, "none")
    assert reference.model.dtype == "float32" and math.prod(reference.sizes.values()) == 8


def test_verify_compares_router_losses_per_datum_and_an_adapter_that_has_begun(tmp_path):
    folder = write_config(tmp_path, TINY | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4})
    section = {"name": folder, "pretrained": False, "lora": {}, "overrides": {"router_loss_scope": "microbatch"}}
    config = load_config({"model": section, "data.train": "unread"})
    model = _comparable(open_model(config.model, pretrained=False), config.model)
    assert model.config["router_loss_scope"] == "datum"
    assert [x.all() and "lora_B" in name for name, x in model.preset.items()] == [True] * 2 * 4


def pairs(*values):
    return {"gradients": [compare(name, *np.array(pair, float)) for name, pair in zip("ab", values, strict=False)]}


def test_a_difference_is_relative_to_its_tensor_or_a_hundredth_of_the_largest_and_nan_fails():
    def worst(*values):
        return judge("float32", pairs(*values)).differences["gradients"]

    assert worst([[3, 6], [3, 4]]) == (0.5, pytest.approx(2 / 5), 1e-4, "a")
    assert worst([[101], [100]], [[0.501], [0.001]]) == pytest.approx((0.5, 0.5, 1e-4, "b"))
    assert worst([[101], [100]], [[math.nan], [1]]) == (math.inf, math.inf, 1e-4, "b")
    assert worst([[0], [0]]) == (0, 0, 1e-4, "a")


@pytest.mark.parametrize(("rounded", "limit"), [(1.01, 0.25), (1.04, 0.4), (1.3, 0.75), (math.nan, 0.75)])
def test_rounding_raises_the_limit_of_its_own_tensor_and_never_to_that_of_a_lost_gradient(rounded, limit):
    same, lost, rounding = [[1], [1]], [[0], [1]], pairs([[rounded], [1]], [[1], [1]])
    check = judge("bfloat16", pairs(lost, same), rounding)
    assert check.differences["gradients"] == pytest.approx((1, 1, limit, "a")) and not check.passed
    assert judge("bfloat16", pairs(same, lost), rounding).differences["gradients"] == (1, 1, 0.25, "b")
