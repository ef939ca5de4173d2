"""The training loop and the command line, as a user runs them."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import jengine
from jengine.cli.commands import parse
from jengine.cli.main import main
from jengine.cli.workloads import QWEN3_1_7B
from support import CHATML, TINY, WITHOUT_PYTORCH, chat, write_config, write_rows, write_tokenizer

ROOT = Path(__file__).parent.parent
ONE_LAYER = TINY | {"num_hidden_layers": 1}  # Each layer is compiled apart.
ROWS = [chat("n" * n, "yes " * (1 + n % 3)) for n in range(1, 12)]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = write_tokenizer(write_config(tmp_path_factory.mktemp("base"), ONE_LAYER))
    rows = write_rows(folder / "rows.jsonl", ROWS)
    return {
        "model.name": folder,
        "model.pretrained": False,
        "data.train": rows,
        "data.eval": rows,
        "train.epochs": 3,
        "train.batch_size": 4,
        "optimizer.learning_rate": 0.02,
        "optimizer.warmup_steps": 6,
        "checkpoint.every": 4,
    }


def arguments(settings):
    return ["train", *(f"{key}={value}" for key, value in settings.items())]


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert main(arguments(settings | {"output_dir": folder})) == 0
    return folder


@pytest.mark.quick
def test_a_run_writes_metrics_checkpoints_and_a_model_that_loads(finished):
    lines = metrics(finished)
    assert [line["step"] for line in lines] == list(range(1, 10))
    assert all(
        line["grad_norm"] > 0 and line["tokens_per_second"] > 0 and line["total_loss"] == line["loss"] for line in lines
    )
    assert lines[-1]["eval_loss"] < 0.5 * lines[0]["initial_eval_loss"]
    assert [lines[index]["learning_rate"] for index in (0, 5, 8)] == pytest.approx([0.02 / 6, 0.02, 0.002])
    tokens_an_epoch = sum(20 + len(row["messages"][0]["content"]) + len(row["messages"][1]["content"]) for row in ROWS)
    assert sum(line["step_consumed_tokens"] for line in lines) == 3 * tokens_an_epoch
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["step-4", "step-8", "step-9"]
    assert jengine.load_model(finished / "model").source is not None


def test_dpo_with_lora_starts_at_log_2_learns_and_resumes_against_the_same_reference(settings, finished, tmp_path):
    rows = [{"prompt": "n" * n, "chosen": "no", "rejected": "yes yes"} for n in range(1, 7)]
    pairs = write_rows(tmp_path / "pairs.jsonl", rows)
    base = shutil.copytree(finished / "model", tmp_path / "base")
    settings = settings | {"model.name": base, "model.pretrained": True, "model.lora.rank": 2}
    settings |= {"data.train": pairs, "data.eval": pairs, "output_dir": tmp_path, "optimizer.warmup_steps": 1}
    assert main(arguments(settings)) == 0
    lines, adapter = metrics(tmp_path), load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert [lines[0]["loss"], lines[0]["initial_eval_loss"]] == pytest.approx([0.693147] * 2, abs=1e-6)
    assert lines[-1]["eval_loss"] < 0.3 and lines[-1]["reward_accuracy"] == 1 and lines[-1]["reward_margin"] > 1

    shutil.rmtree(tmp_path / "checkpoints/step-6")
    jengine.train(settings)
    assert [x["loss"] for x in metrics(tmp_path)] == [x["loss"] for x in lines]
    np.testing.assert_equal(load_file(tmp_path / "adapter/adapter_model.safetensors"), adapter)

    with pytest.raises(jengine.ConfigError, match="a finished run .train.dpo_beta was 0.1"):
        jengine.train(settings | {"train.dpo_beta": 0.5})
    save_file({name: 2 * x for name, x in load_file(base / "model.safetensors").items()}, base / "model.safetensors")
    with pytest.raises(jengine.ConfigError, match="a different run .the checksum of the model's weights was"):
        jengine.train(settings)


def test_a_run_goes_on_with_the_same_losses_on_another_mesh(settings, finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("step-[89]"))
    changes = {"output_dir": tmp_path, "mesh.data": 2, "mesh.replica": 4, "train.packing": False, "data.eval": None}
    steps = []
    jengine.train(settings | changes, hooks=[lambda info: steps.append(info.step)])
    assert steps == [5, 6, 7, 8, 9]
    for key in ("loss", "grad_norm", "step_consumed_tokens"):
        assert [x[key] for x in metrics(tmp_path)] == pytest.approx([x[key] for x in metrics(finished)], rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.seed": 1}, "holds a different run .train.seed was 0 and is now 1"),
        ({"data.max_length": 30}, "holds a different run .the tokens and weights of data.train"),
        ({"train.steps": 2}, "a run of 9 steps, past the 2"),
        ({"optimizer.learning_rate": 1}, "a finished run .optimizer.learning_rate was 0.02 and is now 1"),
        ({"train.batchsize": 2}, "did you mean 'train.batch_size'"),
        ({"data.train": "absent.jsonl"}, "absent.jsonl: no such file"),
        ({"mesh.data": 3}, "does not fit 8 device"),
        (
            {"train.microbatch_tokens": 30},
            "rows.jsonl, line 2: expected at most train.microbatch_tokens=30 tokens, got 34",
        ),
        ({"data.max_length": 4}, "no usable row"),
        ({"model.overrides.vocab_size": 100}, "line 1: the tokenizer gives id 257"),
        ({"output_dir": __file__}, "cannot write to"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_mistake_exits_with_status_2_and_leaves_the_run_alone(settings, finished, capsys, changes, message):
    before = metrics(finished)
    assert main(arguments(settings | {"output_dir": finished} | changes)) == 2
    assert re.match(f"jengine: error: .*{message}", capsys.readouterr().err.splitlines()[-1])
    assert metrics(finished) == before


def test_a_model_whose_checkpoints_were_deleted_is_not_overwritten(settings, finished, tmp_path):
    shutil.copytree(finished / "model", tmp_path / "model")
    with pytest.raises(jengine.ConfigError, match="holds a model and no checkpoint"):
        jengine.train(settings | {"output_dir": tmp_path})


def test_a_base_model_takes_a_template_and_is_warned_of_an_untrained_end_token(engine, state, tmp_path, caplog):
    base, weights = write_tokenizer(write_config(tmp_path / "base", TINY), None, eos="<|eos|>"), engine.weights(state)
    weights["model.embed_tokens.weight"][257] = 0
    save_file(weights, base / "model.safetensors")
    (tmp_path / "chat.jinja").write_text(CHATML)
    data = {"train": write_rows(tmp_path / "rows.jsonl", ROWS[:2]), "chat_template": tmp_path / "chat.jinja"}
    jengine.train({"model": {"name": base}, "data": data, "output_dir": tmp_path})
    assert "end-of-turn token '<|end|>' is untrained" in caplog.text
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == CHATML
    assert 257 in transformers.GenerationConfig.from_pretrained(tmp_path / "model").eos_token_id


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"jengine {version}\n"


def test_a_flag_refuses_a_number_that_no_float_holds(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["chat", "unread", "--max-tokens", "9" * 400])
    assert "--max-tokens: invalid integer value" in capsys.readouterr().err


def test_inspect_tells_overrides_from_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("split=a").mkdir()
    Path("split=a/rows.jsonl").touch()
    args = parse(["inspect", "split=a/*.jsonl", "data.max_length=9", "--limit", "2", "model.name=a/b/"])
    assert (args.files, args.assignments) == ([Path("split=a/*.jsonl")], ["data.max_length=9", "model.name=a/b/"])


def test_output_that_cannot_be_written_leaves_the_exit_status_alone():
    with open("/dev/full", "w") as full:
        run = subprocess.run([sys.executable, "-m", "jengine", "train"], stdout=full, stderr=full, timeout=120)
    assert run.returncode == 2


def test_inspect_marks_trained_text_and_escapes_control_characters(tiny_folder, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [chat("\x1b[2J⟦", "ok")])
    assert main(["inspect", str(rows), "--model", str(tiny_folder)]) == 0
    assert "user\n\\x1b[2J\\u27e6<|end|>\n<|start|>assistant\n⟦ok<|end|>⟧\n" in capsys.readouterr().out


def test_the_json_of_pairs_is_not_taken_for_samples_to_train_on(tiny_folder, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    command = ["inspect", str(rows), "--model", str(tiny_folder), "--json"]
    assert main(command) == 0
    rows.write_text(capsys.readouterr().out)
    assert main(command) == 2 and "line 2: these ids are the rejected side" in capsys.readouterr().err


def test_inspect_json_prints_only_datums_and_needs_no_jax(tiny_folder, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [*ROWS, chat("no answer")])
    python = [sys.executable, "-X", "importtime", "-c", WITHOUT_PYTORCH]
    command = [*python, "inspect", rows, "--model", tiny_folder, "--json"]
    run = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    datums = [json.loads(line) for line in run.stdout.splitlines()]
    assert len(datums) == len(ROWS) and "line 12: skipped" in run.stderr and "jengine.engine" not in run.stderr
    assert datums[0].keys() == {"input_ids", "target_tokens", "weights"}
    assert datums[0]["input_ids"][1:] == datums[0]["target_tokens"][:-1]
    assert datums[0]["weights"] == [0] * 19 + [1] * 9 + [0]


@pytest.mark.parametrize(("workload", "flags"), [("dense-fp8", []), ("chat", ["--own-jit"])])
def test_bench_prints_its_figures_and_what_was_changed(capsys, workload, flags):
    sizes = [f"{key}={value}" for key, value in ONE_LAYER.items() if key != "model_type"]
    flags = [*flags, "--steps", "3", "--max-length", "16", "--microbatch-tokens", "256"]
    assert main(["bench", workload, *flags, *sizes]) == 0
    figures = json.loads(capsys.readouterr().out)
    tokens = 8 * {"dense-fp8": 16, "chat": 80}[workload] * 16
    assert figures["tokens_per_second"] == pytest.approx(tokens / figures["step_seconds"][-1], rel=0.1)
    assert (
        figures["tflops_per_second"] > 0 and figures["compile_seconds"] > 0 and figures["changes"]["max_length"] == 16
    )


def test_a_full_device_gives_advice(capsys):
    sizes = [f"{key}={value}" for key, value in (TINY | {"intermediate_size": 2**44}).items() if key != "model_type"]
    assert main(["bench", "dense", *sizes]) == 2
    assert "ran out of memory. Lower microbatch_tokens" in capsys.readouterr().err


def test_the_dense_workload_has_the_size_and_cost_of_qwen3_1_7b(tmp_path):
    architecture = jengine.load_model(write_config(tmp_path, QWEN3_1_7B), pretrained=False).architecture
    assert sum(np.prod(spec.shape) for spec in architecture.tensors.values()) == pytest.approx(1.72e9, rel=0.005)
    assert architecture.flops_per_token(4096 / 2) == pytest.approx(11.7e9, rel=0.005)


@pytest.mark.slow
def test_the_quickstart_learns_and_its_export_agrees_with_transformers(tmp_path):
    from data_support import load
    from jengine.data.chat import Renderer
    from transformers_reference import score

    command = [sys.executable, "-c", WITHOUT_PYTORCH, "train", "configs/quickstart.yaml"]
    command += ["train.steps=3", f"output_dir={tmp_path}"]
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    run = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=1200)
    assert run.returncode == 0 and "no effect" not in run.stderr, run.stderr
    lines = metrics(tmp_path)
    assert lines[-1]["eval_loss"] < 0.5 * lines[0]["initial_eval_loss"]
    render = Renderer(transformers.AutoTokenizer.from_pretrained(tmp_path / "model"))
    datums = [x for [x] in load(ROOT / "jengine/cli/starter/eval.jsonl", render, max_length=2048).values()]
    logprobs = np.concatenate(list(score(tmp_path / "model", datums, backward=False)[0].values()))
    weights = np.concatenate([datum.loss_fn_inputs["weights"] for datum in datums])
    assert -np.average(logprobs, weights=weights) == pytest.approx(lines[-1]["eval_loss"], rel=1e-4)
