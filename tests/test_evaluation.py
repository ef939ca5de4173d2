"""Held-out figures, from `jengine eval` and in a run, against `jengine.apply` on ids that are written out here."""

import json
import shutil

import jax
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import jengine
from jengine.cli.main import main
from jengine.recipes import setup
from resharding import write_model
from support import TINY, chat, make_engine, make_mesh, write_rows, write_tokenizer

TRAINED = [("n" * n, "yes " * (1 + n % 3)) for n in range(1, 9)]
HELD_OUT = {"near": [("nn", "yes yes "), ("nnnn", "yes ")], "far": [("who", "nobody at all\nsays yes")]}
PAIRS = [("n", "yes yes ", "no"), ("nnn", "no", "yes "), ("nn", "yes ", "maybe")]
LENGTH = 64


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluation")
    write_tokenizer(write_model(folder / "base", TINY | {"num_hidden_layers": 1}))
    for name, rows in (HELD_OUT | {"train": TRAINED}).items():
        write_rows(folder / f"{name}.jsonl", [chat(*row) for row in rows])
    write_rows(folder / "pairs.jsonl", [dict(zip(("prompt", "chosen", "rejected"), x, strict=True)) for x in PAIRS])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(setup, "make_mesh", lambda **_: make_mesh())
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        patch.chdir(folder)
        yield folder


@pytest.fixture(scope="module")
def run(files):
    """A config, and what its run wrote."""
    config = {"model": {"name": "base", "lora": {"rank": 8}}, "output_dir": "run", "log": {"samples": 2}}
    config |= {"data": {"train": "train.jsonl", "eval": ["near.jsonl", "far.jsonl"]}}
    config |= {"train": {"steps": 12, "eval_every": 6}, "optimizer": {"learning_rate": 0.03}}
    (files / "run.yaml").write_text(json.dumps(config))
    assert main(["train", "run.yaml"]) == 0
    return files / "run"


@pytest.fixture(scope="module")
def plain(files):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained("base"), jengine.load_model("base")
    logits_of = jax.jit(lambda weights, ids: jengine.apply(model, weights, ids))

    def plain(folder, question, reply):
        """For each token of the reply and its end: its log-probability, and whether it is the likeliest."""
        prompt = tokenizer.encode(f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n")
        targets = np.array(tokenizer.encode(f"{reply}<|end|>"))
        ids = np.concatenate([prompt, targets, np.zeros(LENGTH - len(prompt) - len(targets), int)])
        logits = logits_of(load_file(f"{folder}/model.safetensors"), ids)
        logits = np.asarray(logits, np.float64)[len(prompt) - 1 :][: len(targets)]
        logprobs = logits[range(len(targets)), targets] - np.log(np.exp(logits).sum(axis=1))
        return logprobs, logits.argmax(axis=1) == targets

    return plain


def expected(plain, folder, rows):
    logprobs, hits = map(np.concatenate, zip(*(plain(folder, *row) for row in rows), strict=True))
    return pytest.approx({"loss": -logprobs.mean(), "token_accuracy": hits.mean()}, rel=1e-4)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def scored(capsys, *words):
    capsys.readouterr()
    assert main(["eval", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_run_gives_loss_and_token_accuracy_pooled_and_for_each_file(run, plain):
    first, *_, last = metrics = lines(run / "metrics.jsonl")
    assert [line["step"] for line in metrics if "eval_token_accuracy" in line] == [6, 12]
    parts = {f"/{name}.jsonl": rows for name, rows in HELD_OUT.items()} | {"": HELD_OUT["near"] + HELD_OUT["far"]}
    for line, prefix, folder in ((first, "initial_eval_", "base"), (last, "eval_", "run/model")):
        for suffix, rows in parts.items():
            found = {name: line[f"{prefix}{name}{suffix}"] for name in ("loss", "token_accuracy")}
            assert found == expected(plain, folder, rows)
    assert last["eval_token_accuracy/near.jsonl"] > last["eval_token_accuracy/far.jsonl"]


@pytest.mark.parametrize(
    ("words", "folder"),
    [
        ("model.name=base", "base"),
        ("model.name=run/model", "run/model"),
        ("model.name=base model.adapter=run/adapter", "run/model"),
        ("model.name=run/adapter", "run/model"),
        ("run.yaml model.adapter=run/adapter", "run/model"),
        ("run.yaml checkpoint.weights_from=run", "run/model"),
        ("checkpoint.weights_from=run/checkpoints/step-12", "run/model"),
    ],
)
def test_eval_scores_a_model_an_adapter_or_a_checkpoint_and_writes_nothing(files, run, plain, capsys, words, folder):
    def listing():
        return {x: x.stat().st_mtime_ns for x in files.rglob("*") if not x.is_relative_to(files / "cache")}

    before = listing()
    found = scored(capsys, *words.split(), "data.eval=[near.jsonl, far.jsonl]")
    assert found.pop("files") == {f"{name}.jsonl": expected(plain, folder, rows) for name, rows in HELD_OUT.items()}
    assert found == expected(plain, folder, HELD_OUT["near"] + HELD_OUT["far"])
    assert listing() == before


def test_eval_reads_rows_as_the_checkpoints_run_did(files, plain, capsys):
    rows = write_rows(files / "swapped.jsonl", [{"completion": "nn", "prompt": "yes"}])
    settings = {"model.name": "base", "model.lora.rank": 8, "data.train": rows, "output_dir": "swapped"}
    jengine.train(settings | {"data.columns": {"prompt": "completion", "completion": "prompt"}})
    found = scored(capsys, "checkpoint.weights_from=swapped", "data.eval=swapped.jsonl")
    assert found["files"]["swapped.jsonl"] == expected(plain, "swapped/model", [("nn", "yes")])


def test_eval_takes_the_trained_rows_of_a_checkpoint_from_python(files, plain, capsys):
    engine = make_engine(jengine.load_model("base", lora=jengine.Lora(2, tokens=["<|end|>"])))
    jengine.save_checkpoint("saved", engine, engine.init())
    found = scored(capsys, "checkpoint.weights_from=saved", "data.eval=far.jsonl")
    assert found["files"]["far.jsonl"] == expected(plain, "base", HELD_OUT["far"])


def test_a_model_that_trains_nothing_is_planned_for_a_cards_memory(files, plain, capsys, monkeypatch):
    monkeypatch.setattr("jengine.step.platform.memory_limit", lambda mesh: 2**34)
    found = scored(capsys, "model.name=base", "data.eval=far.jsonl")
    assert found["files"]["far.jsonl"] == expected(plain, "base", HELD_OUT["far"])


def test_eval_prints_a_line_for_each_file(run, capsys):
    last = lines(run / "metrics.jsonl")[-1]
    assert main(["eval", "run.yaml", "checkpoint.weights_from=run"]) == 0
    names, figures = zip(*(line.split(": ") for line in capsys.readouterr().out.splitlines()), strict=True)
    assert names == ("near.jsonl", "far.jsonl", "all files")
    assert figures[-1] == f"loss {last['eval_loss']:.4f}, token accuracy {last['eval_token_accuracy']:.1%}"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval model.name=base", "nothing to evaluate on; set data.eval"),
        ("eval data.eval=near.jsonl", "model.name is required"),
        ("eval model=3 data.eval=near.jsonl", "model: expected a section"),
        ("eval model.name=base data.eval=absent.jsonl", "absent.jsonl: no such file"),
        ("eval checkpoint.weights_from=base data.eval=near.jsonl", "is not a finished checkpoint"),
        ("train model.name=base data.train=train.jsonl log.samples=1", "log.samples takes its prompts from held-out"),
    ],
)
def test_a_mistake_is_named(files, capsys, words, message):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


def expected_for_pairs(plain, folder, beta):
    def rewards(side):
        return np.array(
            [beta * (plain(folder, x[0], x[side])[0] - plain("base", x[0], x[side])[0]).sum() for x in PAIRS]
        )

    chosen, rejected = rewards(1), rewards(2)
    return {
        "loss": np.log1p(np.exp(rejected - chosen)).mean(),
        "token_accuracy": np.concatenate([plain(folder, *pair[:2])[1] for pair in PAIRS]).mean(),
        "reward_accuracy": (chosen > rejected).mean(),
        "reward_margin": (chosen - rejected).mean(),
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
    }


@pytest.mark.parametrize("trained", ["model.adapter=run/adapter", "checkpoint.weights_from=run"])
def test_eval_gives_the_rewards_of_pairs_against_the_untrained_model(run, plain, capsys, trained):
    found = scored(capsys, trained, "data.eval=pairs.jsonl", "train.dpo_beta=0.3")
    assert found.pop("files") == {"pairs.jsonl": found} and 0 < found["reward_accuracy"] < 1
    assert found == pytest.approx(expected_for_pairs(plain, "run/model", 0.3), rel=1e-4)


def test_a_dpo_run_gives_held_out_accuracy_and_rewards(run, plain):
    words = ["data.train=pairs.jsonl", "data.eval=pairs.jsonl", "train.steps=2", "log.samples=0", "output_dir=dpo"]
    assert main(["train", "run.yaml", *words]) == 0
    first, last = lines(run.parent / "dpo/metrics.jsonl")
    for line, prefix, folder in ((first, "initial_eval_", "base"), (last, "eval_", "dpo/model")):
        figures = expected_for_pairs(plain, folder, 0.1)
        assert {name: line[prefix + name] for name in figures} == pytest.approx(figures, rel=1e-4)


def test_samples_are_the_models_greedy_replies_and_stay_text_in_the_log(run, tmp_path, capsys):
    samples = lines(run / "samples.jsonl")
    prompts = [f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n" for question, _ in HELD_OUT["near"]]
    assert [(x["step"], x["prompt"]) for x in samples] == [(step, x) for step in (0, 6, 12) for x in prompts]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    ids = tokenizer(prompts[1], return_tensors="pt").input_ids
    written = theirs.generate(ids, max_new_tokens=128, do_sample=False)[0, ids.shape[1] :]
    assert samples[-1]["completion"] + "<|end|>" * samples[-1]["stopped"] == tokenizer.decode(written)

    # A run that starts again takes its samples again.
    again = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "model", "adapter"))
    assert main(["train", "run.yaml", f"output_dir={again}"]) == 0
    assert lines(again / "samples.jsonl") == samples
    logged = [line for line in capsys.readouterr().err.split("\n") if line.startswith("sample ")]
    assert [line.partition(": ")[2] for line in logged] == [f"{x['prompt']!r} -> {x['completion']!r}" for x in samples]
